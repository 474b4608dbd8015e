// A matrix of F32, F16 or BF16 times tokens, read where it lies. Activations are not rounded.
//
//   a row      | kLanes columns | kLanes columns | ... | the rest, padded with zeros |
//
// Each lane sums its own columns in order, and the lanes are then added in a fixed order. So a result does not depend
// on which rows and tokens are computed beside it.
#pragma once

namespace edgespec {
namespace {

template <Type T>
inline Floats from_floats(const uint8_t* from) {
    return T == Type::F32 ? load<Floats>(from) : T == Type::F16 ? from_halves(from) : from_bfloats(from);
}

// Four rows times N tokens. It prefetches the bytes that lie `ahead` of each row.
template <Type T, int N>
EDGESPEC_LOOP void multiply_four_rows(const uint8_t* const (&rows)[4], size_t ahead, int64_t columns,
                                      const float* const* inputs, const Output& out) {
    constexpr int bytes = T == Type::F32 ? 4 : 2;
    Floats sums[N][4] = {};
    const auto add = [&](auto weights_of, auto input_of) {
        Floats input[N];
        repeat<N>([&](int t) { input[t] = input_of(t); });
        repeat<4>([&](int r) {
            const Floats weights = weights_of(r);
            repeat<N>([&](int t) { sums[t][r] = fma(weights, input[t], sums[t][r]); });
        });
    };
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
        if (i * bytes % 64 == 0) repeat<4>([&](int r) { prefetch<2>(rows[r], i * bytes + ahead); });
        add([&](int r) { return from_floats<T>(rows[r] + i * bytes); },
            [&](int t) { return load<Floats>(inputs[t] + i); });
    }
    if (i < columns) {
        Floats weights[4] = {}, input[N] = {};
        for (int r = 0; r < 4; r++) __builtin_memcpy(weights + r, rows[r] + i * bytes, (columns - i) * bytes);
        for (int t = 0; t < N; t++) __builtin_memcpy(input + t, inputs[t] + i, (columns - i) * 4);
        add([&](int r) { return from_floats<T>(reinterpret_cast<uint8_t*>(weights + r)); },
            [&](int t) { return input[t]; });
    }
    repeat<N>([&](int t) {
        const Floats quads = sum_quads(sums[t]);
        for (int r = 0; r < out.rows; r++) {
            float total = quads[r];
            for (int quad = 1; quad < kQuads; quad++) total += quads[4 * quad + r];
            out.tokens[t][out.first_row + r] = total;
        }
    });
}

template <Type T>
__attribute__((flatten)) void multiply_floats_of(const FloatMatrix& matrix, const float* const* inputs, int tokens,
                                                 const Output& out) {
    for (int64_t row = out.first_row, end = row + out.rows; row < end; row += 4) {
        const int count = end - row < 4 ? int(end - row) : 4;
        const uint8_t* rows[4];
        for (int r = 0; r < 4; r++) rows[r] = matrix.data + (row + (r < count ? r : 0)) * matrix.row_stride;
        in_even_runs<kFloatRows>(tokens, [&](int first, auto n) {
            multiply_four_rows<T, n>(rows, 4 * matrix.row_stride, matrix.columns, inputs + first,
                                     {out.tokens + first, row, count});
        });
    }
}

void multiply_floats(const FloatMatrix& matrix, const float* const* inputs, int tokens, const Output& out) {
    (matrix.type == Type::F32   ? multiply_floats_of<Type::F32>
     : matrix.type == Type::F16 ? multiply_floats_of<Type::F16>
                                : multiply_floats_of<Type::BF16>)(matrix, inputs, tokens, out);
}

}  // namespace
}  // namespace edgespec

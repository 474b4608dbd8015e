// A matrix of F32, F16, BF16 or F8_E4M3 times tokens, read where it lies. Activations are not rounded.
//
//   a row      | kLanes columns | kLanes columns | ... | the rest, padded with zeros |
//
// Each lane sums its own columns in order, and the lanes are then added in a fixed order. So a result does not depend
// on which rows and tokens are computed beside it.
//
// A matrix of any other type becomes F32 first, a few rows and a span of columns at a time, once for all tokens.
#pragma once

namespace edgespec {
namespace {

// Floats of one byte, times a power of two. One place lower in a half's bits, each stands for a 256th of itself.
inline Floats from_e4m3(const uint8_t* from, float factor) {
    const auto halves = widen_bytes(from) << 7 & 0xbf80;
    return from_halves(&halves) * (256 * factor);
}

template <Type T>
inline Floats from_floats(const uint8_t* from) {
    if constexpr (T == Type::F8_E4M3) return from_e4m3(from, 1);
    return T == Type::F32 ? load<Floats>(from) : T == Type::F16 ? from_halves(from) : from_bfloats(from);
}

// Four rows times N tokens. It prefetches the bytes that lie `ahead` of each row.
template <Type T, int N>
EDGESPEC_LOOP void multiply_four_rows(const uint8_t* const (&rows)[4], size_t ahead, int64_t columns,
                                      const float* const* inputs, const Output& out) {
    constexpr int bytes = T == Type::F32 ? 4 : T == Type::F8_E4M3 ? 1 : 2;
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
EDGESPEC_LOOP void multiply_floats_of(const FloatMatrix& matrix, const float* const* inputs, int tokens,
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

// Adds the share of four rows' span of columns from `first` on to totals[token][row].
inline void add_span(const FloatMatrix& matrix, int64_t row, int rows, int64_t first, const float* const* inputs,
                     int tokens, float (*totals)[4]) {
    const int64_t columns = matrix.columns - first < kDequantizedColumns ? matrix.columns - first : kDequantizedColumns;
    const uint8_t* blocks = matrix.data + row * matrix.row_stride + first / kDequantizedColumns * matrix.span_bytes;
    alignas(64) float weights[4][kDequantizedColumns];
    for (int r = 0; r < rows; r++) matrix.dequantize(blocks + r * matrix.row_stride, weights[r], columns);

    float shares[kMaxTokens][4], *outputs[kMaxTokens];
    const float* spans[kMaxTokens];
    for (int t = 0; t < tokens; t++) spans[t] = inputs[t] + first, outputs[t] = shares[t];
    const FloatMatrix span = {Type::F32, rows, columns, reinterpret_cast<uint8_t*>(weights), sizeof weights[0]};
    multiply_floats_of<Type::F32>(span, spans, tokens, {outputs, 0, rows});
    for (int t = 0; t < tokens; t++) {
        for (int r = 0; r < rows; r++) totals[t][r] += shares[t][r];
    }
}

void multiply_dequantized(const FloatMatrix& matrix, const float* const* inputs, int tokens, const Output& out) {
    for (int64_t row = out.first_row, end = row + out.rows; row < end; row += 4) {
        const int rows = end - row < 4 ? int(end - row) : 4;
        float totals[kMaxTokens][4] = {};
        for (int64_t first = 0; first < matrix.columns; first += kDequantizedColumns)
            add_span(matrix, row, rows, first, inputs, tokens, totals);
        for (int t = 0; t < tokens; t++) __builtin_memcpy(out.tokens[t] + row, totals[t], 4 * rows);
    }
}

void multiply_floats(const FloatMatrix& matrix, const float* const* inputs, int tokens, const Output& out) {
    switch (matrix.type) {
        case Type::F32: return multiply_floats_of<Type::F32>(matrix, inputs, tokens, out);
        case Type::F16: return multiply_floats_of<Type::F16>(matrix, inputs, tokens, out);
        case Type::BF16: return multiply_floats_of<Type::BF16>(matrix, inputs, tokens, out);
        case Type::F8_E4M3: return multiply_floats_of<Type::F8_E4M3>(matrix, inputs, tokens, out);
        default: return multiply_dequantized(matrix, inputs, tokens, out);
    }
}

}  // namespace
}  // namespace edgespec

// Rounds rows of floats to the terms of compute/attention_terms.h, and multiplies them.
//
// On x86 a row becomes 16-bit integers, and its scale gives them a length of kRoundedLength as a vector. A dot product
// is at most the product of two lengths, so it fits in 32 bits. A number moves by a 65,000th of the length at most,
// which among 128 similar numbers is less than F16 would move it. On ARM the terms are the floats themselves.
#pragma once

#include "compute/attention_terms.h"
#include "compute/matmul_floats.h"
#include "encoder/kernels.h"

namespace edgespec {
namespace {

constexpr float kRoundedLength = 32700;
constexpr float kShortestRow = 1e-12f;  // that is scaled for, so that products of scales stay normal

// Calls body(the type, as a constant).
template <class Body>
inline void with_type(Type type, Body body) {
    if (type == Type::F16) return body(std::integral_constant<Type, Type::F16>());
    if (type == Type::BF16) return body(std::integral_constant<Type, Type::BF16>());
    if (type == Type::Q8_0) return body(std::integral_constant<Type, Type::Q8_0>());
    body(std::integral_constant<Type, Type::F32>());
}

// Of so many numbers, which are whole blocks.
constexpr int64_t bytes_of(Type type, int64_t count) {
    return type == Type::Q8_0 ? count / kBlock * (2 + kBlock) : count * (type == Type::F32 ? 4 : 2);
}

// kLanes numbers of a row from the i-th on. Those past its size are zeros.
template <Type T>
inline Floats read_floats(const uint8_t* row, int64_t i, int64_t size) {
    if constexpr (T == Type::Q8_0) {  // whose rows are whole steps
        return from_bytes(block_of(row, i) + 2 + size_t(i) % kBlock) * from_half(load<uint16_t>(block_of(row, i)));
    } else {
        if (__builtin_expect(i + kLanes <= size, true)) return from_floats<T>(row + bytes_of(T, i));
        uint8_t padded[4 * kLanes] = {};
        if (i < size) __builtin_memcpy(padded, row + bytes_of(T, i), bytes_of(T, size - i));
        return from_floats<T>(padded);
    }
}

// Rounds `size` numbers, from the first-th on, of up to kLanes rows. Returns their scales. The terms are padded with
// zeros to a multiple of kStep numbers, and to kLanes rows.
template <Type T, class Size>
EDGESPEC_LOOP Floats round_rows_of(const uint8_t* const* rows, int count, int64_t first, Size size, uint32_t* terms,
                                   size_t stride) {
    Floats scales = splat(1.0f);
    if constexpr (kRoundsTerms) {
        Floats squares[kLanes];
        for (int r = 0; r < kLanes; r++) {
            Floats sum = {};
            for (int i = 0; i < size && r < count; i += kLanes) {
                const Floats numbers = read_floats<T>(rows[r] + bytes_of(T, first), i, size);
                sum = fma(numbers, numbers, sum);
            }
            squares[r] = sum;
        }
        const Floats lengths = square_root(fold(squares, [](Floats a, Floats b) { return a + b; }));
        scales = (lengths + kShortestRow) * (1 / kRoundedLength);
    }
    float factors[kLanes];
    store(factors, 1 / scales);
    for (int r = 0; r < count; r++) {
        const uint8_t* const row = rows[r] + bytes_of(T, first);
        write_terms([&](int i) { return read_floats<T>(row, i, size); }, size, factors[r], terms + r * stride);
    }
    for (int r = count; r < kLanes; r++)
        __builtin_memset(terms + r * stride, 0, 4 * round_up(size, kStep) / kTermDepth);
    return scales;
}

inline Floats round_rows(Type type, const uint8_t* const* rows, int count, int64_t first, int size, uint32_t* terms,
                         size_t stride) {
    Floats scales;
    with_type(type, [&](auto t) {
        constexpr std::integral_constant<int, kSpanColumns> usual;  // for which the loops are unrolled
        scales = size == usual ? round_rows_of<t>(rows, count, first, usual, terms, stride)
                               : round_rows_of<t>(rows, count, first, size, terms, stride);
    });
    return scales;
}

// Points at up to kLanes rows, from the first-th of `total` on. Returns how many.
inline int point_at(const uint8_t* data, size_t stride, int64_t first, int64_t total, const uint8_t* (&rows)[kLanes]) {
    const int count = total - first < kLanes ? int(total - first) : kLanes;
    for (int r = 0; r < count; r++) rows[r] = data + (first + r) * stride;
    return count < 0 ? 0 : count;
}

// From kLanes rows [row][term] to columns [term][row]. Terms go kLanes at a time.
inline void transpose_terms(const uint32_t* rows, size_t row_stride, int terms, uint32_t* out, size_t term_stride) {
    for (int first = 0; first < terms; first += kLanes) {
        Floats square[kLanes];
        repeat<kLanes>([&](int r) { square[r] = load<Floats>(rows + r * row_stride + first); });
        transpose(square);
        repeat<kLanes>([&](int term) { store(out + (first + term) * term_stride, square[term]); });
    }
}

// The left side of a product, whose terms are read one by one.
struct LeftTerms {
    const uint32_t* data;
    size_t row_stride, term_stride;
};

// N rows of `left` times right[term][Width vectors]. Calls finish(row, vector, the sums as floats) for each.
template <int N, int Width, class Finish>
inline void multiply_rows(LeftTerms left, const uint32_t* right, int terms, Finish finish) {
    TermSums sums[N][Width] = {};
    const uint32_t* const end = right + terms * Width * kLanes;
#pragma GCC unroll 1
    do {
        Words columns[Width];
        unroll<Width>([&](auto w) { columns[w] = Words(in_register(load<Floats>(right + w * kLanes))); });
        unroll<N>([&](auto r) {
            const Words one = Words(splat(load<int32_t>(left.data + r * left.row_stride)));
            unroll<Width>([&](auto w) { sums[r][w] = add_terms(sums[r][w], one, columns[w]); });
        });
        left.data += left.term_stride, right += Width * kLanes;
    } while (right != end);
    unroll<N>(
        [&](auto r) { unroll<Width>([&](auto w) { finish(r, w, __builtin_convertvector(sums[r][w], Floats)); }); });
}

}  // namespace
}  // namespace edgespec

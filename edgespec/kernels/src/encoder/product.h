// A matrix of floats or Q8_0 times many tokens. Both sides are rounded to terms, a span of kSpanColumns at a time:
//
//   tokens    | span | span | ...     span: | token 0: terms | token 1: terms | ... | a scale for each token |
//   weights   | tile | tile | ...     tile: | span | span | ...
//                                     span: | term 0 of kWideRows rows | term 1 | ... | a scale for each row |
//
// A result adds its spans in order, so it does not depend on the rows and tokens that are computed beside it.
#pragma once

#include "encoder/terms.h"

namespace edgespec {
namespace {

constexpr int kWideRows = kTermVectors * kLanes, kSpanTerms = kSpanColumns / kTermDepth;
constexpr size_t kTokenSpanWords = kGroupTokens * (kSpanTerms + 1), kWeightSpanWords = kWideRows * (kSpanTerms + 1);
static_assert(kPanelRows % kWideRows == 0 && kGroupTokens % kLanes == 0);

inline int span_size(int64_t first, int64_t columns) {
    return columns - first < kSpanColumns ? int(columns - first) : kSpanColumns;
}

// The hardware does not follow so many rows at once.
inline void prefetch_span(Type type, const uint8_t* const* rows, int count, int64_t first) {
    for (int r = 0; r < count; r++) {
        for (int i = 0; i < bytes_of(type, kSpanColumns); i += 64) prefetch<2>(rows[r], bytes_of(type, first) + i);
    }
}

void round_tokens(Type type, const uint8_t* const* rows, int count, int64_t columns, uint32_t* rounded) {
    for (int t = 0; t < count; t += kLanes) {
        const int some = count - t < kLanes ? count - t : kLanes;
        uint32_t* span = rounded;
        for (int64_t first = 0; first < columns; first += kSpanColumns, span += kTokenSpanWords) {
            prefetch_span(type, rows + t, some, first + kSpanColumns);
            const Floats scales =
                round_rows(type, rows + t, some, first, span_size(first, columns), span + t * kSpanTerms, kSpanTerms);
            store(span + kGroupTokens * kSpanTerms + t, scales);
        }
    }
}

void round_weights(const FloatMatrix& matrix, int64_t first_row, int rows, uint32_t* rounded) {
    const size_t tile_words = (matrix.columns + kSpanColumns - 1) / kSpanColumns * kWeightSpanWords;
    for (int row = 0; row < round_up(rows, kWideRows); row += kLanes) {
        const uint8_t* pointers[kLanes];
        const int count = point_at(matrix.data, matrix.row_stride, first_row + row, first_row + rows, pointers);
        uint32_t* span = rounded + row / kWideRows * tile_words + row % kWideRows;
        for (int64_t first = 0; first < matrix.columns; first += kSpanColumns, span += kWeightSpanWords) {
            alignas(64) uint32_t terms[kLanes * kSpanTerms];
            const int size = span_size(first, matrix.columns);
            prefetch_span(matrix.type, pointers, count, first + kSpanColumns);
            store(span + kWideRows * kSpanTerms,
                  round_rows(matrix.type, pointers, count, first, size, terms, kSpanTerms));
            transpose_terms(terms, kSpanTerms, round_up(size, kStep) / kTermDepth, span, kWideRows);
        }
    }
}

// Adds the share of one span to the totals of N tokens from `token` on.
template <int N>
EDGESPEC_LOOP void add_rounded_span(const uint32_t* weights, const uint32_t* tokens, int token, int terms,
                                    float* __restrict totals) {
    const uint32_t *const weight_scales = weights + kWideRows * kSpanTerms, *const own = tokens + token * kSpanTerms;
    const uint32_t* const token_scales = tokens + kGroupTokens * kSpanTerms + token;
    multiply_rows<N, kTermVectors>({own, kSpanTerms, 1}, weights, terms, [&](int t, int w, Floats dots) {
        float* const total = totals + (token + t) * kWideRows + w * kLanes;
        const Floats scaled = dots * load<Floats>(weight_scales + w * kLanes);
        store(total, fma(scaled, splat(load<float>(token_scales + t)), load<Floats>(total)));
        prefetch<2>(own + kTokenSpanWords, 4 * (t * kSpanTerms + w * kSpanTerms / kTermVectors));
    });
}

void multiply_rounded(const uint32_t* weights, int rows, const uint32_t* tokens, int count, int64_t columns, float* out,
                      size_t stride) {
    for (int row = 0; row < rows; row += kWideRows) {
        alignas(64) float totals[kGroupTokens * kWideRows];
        __builtin_memset(totals, 0, 4 * count * kWideRows);
        const uint32_t* span = tokens;
        for (int64_t first = 0; first < columns; first += kSpanColumns) {
            const int terms = (span_size(first, columns) + kTermDepth - 1) / kTermDepth;
            in_even_runs<kTermRows>(count, [&](int token, auto n) {
                for (int i = 0; first == 0 && i < n * kWideRows; i += 16)
                    prefetch<2>(out + (token + i / kWideRows) * stride + row, 4 * (i % kWideRows));
                add_rounded_span<n>(weights, span, token, terms, totals);
            });
            weights += kWeightSpanWords, span += kTokenSpanWords;
        }
        for (int t = 0; t < count; t++) {
            if (rows - row >= kWideRows)
                __builtin_memcpy(out + t * stride + row, totals + t * kWideRows, 4 * kWideRows);
            else
                __builtin_memcpy(out + t * stride + row, totals + t * kWideRows, 4 * (rows - row));
        }
    }
}

}  // namespace
}  // namespace edgespec

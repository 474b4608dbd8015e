// Attention's two products, queries times keys and weights times values, on the terms of attention_terms.h.
//
//   many rows    a span of one head is arranged in memory, and each block of rows reads it from there
//   a few rows   the terms are arranged in registers, and used once
//
// Both add the same products in the same order.
#pragma once

#include "compute/attention_prefetch.h"
#include "compute/attention_terms.h"

namespace edgespec {
namespace {

constexpr int kFewRows = 4;
constexpr int kValueColumns = 16;  // that a few rows add at a time

template <Form F>
EDGESPEC_LOOP void arrange_keys(HeadCells<F> keys, int columns, uint32_t* terms, CellPrefetcher& prefetcher) {
    for (int first = 0; first < columns; first += kLanes) {
        uint32_t* to = terms + first;
        for (int i = 0; i < keys.size; i += kStep) {
            prefetcher.advance(kLanes * kReadingWork);
            Floats square[kLanes];
            keys.read_keys(first, i, square);
            repeat<kLanes>([&](int term) { store(to, square[term]), to += columns; });
        }
    }
}

template <Form F>
EDGESPEC_LOOP void arrange_values(HeadCells<F> values, int columns, uint32_t* terms, CellPrefetcher& prefetcher) {
    for (int first = 0; first < columns; first += kTermDepth) {
        if (first % 4 == 0) prefetcher.advance(4 * values.size / kStep * kReadingWork);
        for (int i = 0; i < values.size; i += kStep, terms += kStep) {
            Floats vectors[kTermDepth];
            values.read_values(first, i, vectors);
            repeat<kTermDepth>([&](int v) { store(terms + v * kLanes, vectors[v]); });
        }
    }
}

// A product of terms: left[row][term] times right[term][column].
struct TermProduct {
    const uint32_t *left, *right;
    int terms, columns;
};

// Of N rows and Width vectors of columns. Calls finish(row, column, the sums as floats) for each vector.
template <int N, int Width, class Finish>
EDGESPEC_LOOP void multiply_block(TermProduct product, int row, int column, CellPrefetcher& prefetcher, Finish finish) {
    const uint32_t *left = product.left + row * product.terms, *right = product.right + column;
    TermSums sums[N][Width] = {};
    const uint32_t* const end = left + product.terms;
    const size_t stride = product.terms;
    do {
        prefetcher.advance(kLanes * N * Width);
#pragma GCC unroll 1
        for (int term = 0; term < kLanes; term++, left++, right += product.columns) {
            Words columns[Width];
            unroll<Width>([&](auto w) { columns[w] = Words(in_register(load<Floats>(right + w * kLanes))); });
            unroll<N>([&](auto r) {
                const Words one = Words(splat(load<int32_t>(left + r * stride)));
                unroll<Width>([&](auto w) { sums[r][w] = add_terms(sums[r][w], one, columns[w]); });
            });
        }
    } while (left != end);
    unroll<N>([&](auto r) {
        unroll<Width>(
            [&](auto w) { finish(row + r, column + w * kLanes, __builtin_convertvector(sums[r][w], Floats)); });
    });
}

template <class Finish>
inline void multiply_terms(const TermProduct& product, int rows, CellPrefetcher& prefetcher, Finish finish) {
    constexpr int wide = kTermVectors * kLanes;
    in_even_runs<kTermRows>(rows, [&](int row, auto n) {
        int column = 0;
        for (; column + wide <= product.columns; column += wide)
            multiply_block<n, kTermVectors>(product, row, column, prefetcher, finish);
        for (; column < product.columns; column += kStep)
            multiply_block<n, kTermDepth>(product, row, column, prefetcher, finish);
    });
}

// N rows times kLanes keys, into dots[row][column].
template <int N, Form F>
inline void multiply_keys(const uint32_t* queries, const HeadCells<F>& keys, float* dots, int columns,
                          CellPrefetcher& prefetcher) {
    const size_t stride = keys.size / kTermDepth;
    TermSums sums[N] = {};
    for (int i = 0; i < keys.size; i += kStep, queries += kLanes) {
        prefetcher.advance(kLanes * (kReadingWork + N));
        Floats square[kLanes];
        keys.read_keys(0, i, square);
        repeat<kLanes>([&](int term) {
            unroll<N>([&](auto r) {
                const Words one = Words(splat(load<int32_t>(queries + r * stride + term)));
                sums[r] = add_terms(sums[r], one, Words(square[term]));
            });
        });
    }
    const Floats scales = load<Floats>(keys.scales);
    unroll<N>([&](auto r) { store(dots + r * columns, __builtin_convertvector(sums[r], Floats) * scales); });
}

// N rows' weights times kValueColumns values, added to totals[row][dimension], in Steps * kStep dimensions from i.
template <int N, int Steps, Form F>
inline void multiply_values(const uint32_t* weights, int columns, const HeadCells<F>& values, int i, float* totals,
                            CellPrefetcher& prefetcher) {
    TermSums sums[N][Steps * kTermDepth];
    const auto each = [&](auto body) {
        unroll<N>([&](auto r) {
            unroll<Steps * kTermDepth>([&](auto w) { body(sums[r][w], totals + r * values.size + i + w * kLanes); });
        });
    };
    prefetcher.advance(kValueColumns * Steps * (kReadingWork + N));
    each([](TermSums& sum, float* total) { sum = load<TermSums>(total); });
    const size_t stride = columns / kTermDepth;
#pragma GCC unroll 1
    for (int first = 0; first < kValueColumns; first += kTermDepth, weights++) {
        unroll<Steps>([&](auto step) {
            Floats vectors[kTermDepth];
            values.read_values(first, size_t(i) + step * kStep, vectors);
            unroll<N>([&](auto r) {
                const Words one = Words(splat(load<int32_t>(weights + r * stride)));
                unroll<kTermDepth>([&](auto v) {
                    TermSums& sum = sums[r][step * kTermDepth + v];
                    sum = add_terms(sum, one, Words(vectors[v]));
                });
            });
        });
    }
    each([](TermSums& sum, float* total) { store(total, sum); });
}

}  // namespace
}  // namespace edgespec

// Attention for up to kMaxAttentionRows rows (a row is one query of one head), in two sweeps over spans of 16 columns.
// A few rows at a time work through a span. The first few of a head convert it to floats as they go, for the others:
//
//   keys     scores[span][row][column] = query . key * scale + mask * slope,   and each row's largest score
//   values   weight = exp(score - largest),   out[row] += weight * value,   total[row] += weight
//
// A vector of converted keys holds the same four dimensions of several keys, and meets those four of a query in every
// quad. So a score is the sum of only four partial sums, and nearly every instruction is a multiply-add.
//
//   keys     | dimensions 0-3: 4 vectors | dimensions 4-7: 4 vectors | ...      for each kLanes columns
//   vector c | column c: 4 floats | column 4 + c | column 8 + c | ...
//
// Heads whose size is no multiple of 16, and transposed values, are first staged: a span of one head is copied to
// [column][size], and padded with zeros.
//
// A maximum has no order, the total is an integer, values are added one column after the other, and a hidden column
// adds an exact zero. So a row's result depends only on the cells that it sees and their order: not on other rows,
// padding, or a tree's hidden siblings.
#pragma once

#include "compute/exponential.h"

namespace edgespec {
namespace {

constexpr int kSpan = kAttentionSpan;
constexpr float kWeightUnits = 1 << 30;  // that a weight of 1 adds to a total

typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));

inline Floats soft_cap(Floats x, float cap) {
    const Words sign = Words(x) & 0x80000000;
    const Floats e = exp_negative(Floats(Words(x) ^ sign) * (-2.0f / cap));
    return Floats(Words((1.0f - e) / (1.0f + e) * cap) ^ sign);
}

inline int padded(int size) { return (size + 15) / 16 * 16; }

struct Columns {
    int begin, end;  // multiples of kSpan, outside which a row sees nothing
};

inline Columns visible_columns(const uint16_t* mask, int columns) {
    const auto hidden = [&](int first) {
        uint64_t differs = 0;
        for (int i = 0; i < kSpan; i += 4)
            differs |= load<uint64_t>(mask + first + i) ^ kHiddenHalf * 0x0001000100010001u;
        return differs == 0;
    };
    Columns visible = {0, columns};
    while (visible.end > 0 && hidden(visible.end - kSpan)) visible.end -= kSpan;
    while (visible.begin < visible.end && hidden(visible.begin)) visible.begin += kSpan;
    return visible;
}

// One head's span of keys or values, as a few rows read it.
struct Span {
    const uint8_t* cells[kSpan];  // in the cache
    const uint8_t* ahead[kSpan];  // the cells of the next span
    size_t head;                  // its offset in a cell
    int size;                     // padded
    float* floats;
    bool is_shared;  // whether later rows will read `floats`
};
constexpr Type kConverted = Type::F32;  // as the type of a span, it says that `floats` is ready

// kLanes floats of a column, from dimension i. It prefetches the same of the next span: in a burst, that would stall.
template <Type T>
inline Floats read_cell(const Span& span, int column, int i) {
    const size_t at = span.head + (T == Type::F16 ? 2 * size_t(i) : size_t(i) / kBlock * (2 + kBlock));
    const uint8_t* from = span.cells[column] + at;
    prefetch<2>(span.ahead[column], at);
    if constexpr (T == Type::F16) return from_halves(from);
    return from_bytes(from + 2 + i % kBlock) * splat(from_half(load<uint16_t>(from)));
}

// Scores N rows against a span of keys that begins at column `first`, into scores[row][column], and raises their peaks.
template <Type T, int N>
EDGESPEC_LOOP void score_rows(const Attention& attention, const AttentionRow* rows, const Span& span, int first,
                              float* scores, Floats* peaks) {
    const int size = span.size;
    const bool is_shared = span.is_shared;
    const float* queries[N];
    repeat<N>([&](int r) { queries[r] = rows[r].query; });
    float* keys = span.floats;
    for (int column = 0; column < kSpan; column += kLanes) {
        Floats sums[N][4] = {};
        if constexpr (T == kConverted) {
            for (int i = 0; i < size; i += 4, keys += 4 * kLanes) {
                Floats quads[N];
                repeat<N>([&](int r) { quads[r] = splat_quad(queries[r] + i); });
                repeat<4>([&](int c) {
                    const Floats key = in_register(load<Floats>(keys + c * kLanes));
                    repeat<N>([&](int r) { sums[r][c] = fma(quads[r], key, sums[r][c]); });
                });
            }
        } else {
            for (int i = 0; i < size; i += kLanes, keys += kLanes * kLanes) {
                repeat<4>([&](int c) {
                    Floats quads[kQuads];
                    repeat<kQuads>([&](int k) { quads[k] = read_cell<T>(span, column + 4 * k + c, i); });
                    transpose_quads(quads);
                    if (is_shared) repeat<kQuads>([&](int j) { store(keys + (4 * j + c) * kLanes, quads[j]); });
                    repeat<kQuads>([&](int j) {
                        repeat<N>(
                            [&](int r) { sums[r][c] = fma(splat_quad(queries[r] + i + 4 * j), quads[j], sums[r][c]); });
                    });
                });
            }
        }
        repeat<N>([&](int r) {
            Floats score = sum_quads(sums[r]) * attention.scale;
            if (attention.softcap != 0) score = soft_cap(score, attention.softcap);
            score = fma(from_halves(rows[r].mask + first + column), splat(rows[r].slope), score);
            store(scores + r * kSpan + column, score);
            peaks[r] = max(peaks[r], score);
        });
    }
}

// Turns the rows' scores in one span into weights, and adds them to their totals.
EDGESPEC_LOOP void weigh(float* scores, int count, const Floats* peaks, Longs* totals) {
    for (int r = 0; r < count; r++) {
        prefetch<3>(scores, 4 * kSpan * count);
        for (int column = 0; column < kSpan; column += kLanes, scores += kLanes) {
            const Floats weights = exp_negative(load<Floats>(scores) - peaks[r]);
            store(scores, weights);
            const Longs units = Longs(__builtin_convertvector(fma(weights, splat(kWeightUnits), splat(0.5f)), Ints));
            totals[r] += (units & 0xffffffff) + (units >> 32);
        }
    }
}

// Adds Width vectors of a span's values, from dimension i, to the sums of N rows. Its floats are [column][size].
template <Type T, int N, int Width>
EDGESPEC_LOOP void add_values(const Span& span, int i, const float* weights, float* sums) {
    const int size = span.size;
    const bool is_shared = span.is_shared;
    Floats parts[N][Width];
    const auto each = [&](auto body) {
        repeat<N>([&](int r) { repeat<Width>([&](int w) { body(parts[r][w], sums + r * size + i + w * kLanes); }); });
    };
    each([](Floats& part, float* sum) { part = load<Floats>(sum); });
    float* values = span.floats + i;
    for (int column = 0; column < kSpan; column++, values += size) {
        Floats weight[N];
        repeat<N>([&](int r) { weight[r] = splat(weights[r * kSpan + column]); });
        repeat<Width>([&](int w) {
            const Floats value = T == kConverted ? in_register(load<Floats>(values + w * kLanes))
                                                 : read_cell<T>(span, column, i + w * kLanes);
            if (T != kConverted && is_shared) store(values + w * kLanes, value);
            repeat<N>([&](int r) { parts[r][w] = fma(weight[r], value, parts[r][w]); });
        });
    }
    each([](Floats& part, float* sum) { store(sum, part); });
}

// Makes `span` read a copy of one head of these cells, which are F16. The copy lies after its floats.
EDGESPEC_LOOP void stage(const CacheView& cache, const int32_t* cells, int head, Span& span) {
    uint16_t* to = reinterpret_cast<uint16_t*>(span.floats + kSpan * span.size);
    for (int column = 0; column < kSpan; column++, to += span.size) {
        const uint8_t* from = cache.data + size_t(cells[column]) * cache.cell_stride + head * cache.head_stride;
        __builtin_memset(to + span.size - 16, 0, 32);
        if (cache.dimension_stride) {
            for (int i = 0; i < cache.size; i++) store(to + i, load<uint16_t>(from + i * cache.dimension_stride));
        } else {
            __builtin_memcpy(to, from, 2 * cache.size);
        }
        span.cells[column] = span.ahead[column] = reinterpret_cast<const uint8_t*>(to);
    }
    span.head = 0;
}

// For each span, calls prepare(its first column). Then it calls visit(the span's type, the span, first column, first
// row, how many rows) for a few rows of one head at a time.
template <class Prepare, class Visit>
inline void sweep(const CacheView& cache, const int32_t* cells, Columns columns, const AttentionRow* rows, int count,
                  float* floats, Prepare prepare, Visit visit) {
    Span span = {{}, {}, 0, padded(cache.size), floats, false};
    const bool is_staged = cache.dimension_stride || span.size != cache.size;
    for (int first = columns.begin; first < columns.end; first += kSpan) {
        prepare(first);
        const int next = first + kSpan < columns.end ? first + kSpan : first;
        for (int column = 0; column < kSpan; column++) {
            span.cells[column] = cache.data + size_t(cells[first + column]) * cache.cell_stride;
            span.ahead[column] = cache.data + size_t(cells[next + column]) * cache.cell_stride;
        }
        for (int row = 0, sharing; row < count; row += sharing) {
            for (sharing = 1; row + sharing < count && rows[row + sharing].kv_head == rows[row].kv_head;) sharing++;
            span.head = rows[row].kv_head * cache.head_stride;
            span.is_shared = sharing > kFloatRows;
            if (is_staged) stage(cache, cells + first, rows[row].kv_head, span);
            in_even_runs<kFloatRows>(sharing, [&](int r, auto n) {
                if (r > 0) return visit(std::integral_constant<Type, kConverted>(), span, first, row + r, n);
                if (cache.type == Type::F16)
                    return visit(std::integral_constant<Type, Type::F16>(), span, first, row, n);
                visit(std::integral_constant<Type, Type::Q8_0>(), span, first, row, n);
            });
        }
    }
}

Columns visible_to_any(const AttentionRow* rows, int count, int columns) {
    Columns all = {columns, 0};
    for (int r = 0; r < count; r++) {
        if (r > 0 && rows[r].mask == rows[r - 1].mask) continue;
        const Columns visible = visible_columns(rows[r].mask, columns);
        if (visible.begin == visible.end) continue;
        all = {visible.begin < all.begin ? visible.begin : all.begin, visible.end > all.end ? visible.end : all.end};
    }
    return all;
}

// Copies of the rows, whose queries are padded as the keys will be.
void pad_queries(const AttentionRow* rows, int count, int size, AttentionRow* copies, float* queries) {
    for (int r = 0; r < count; r++, queries += padded(size)) {
        __builtin_memset(queries + padded(size) - 16, 0, 64);
        __builtin_memcpy(queries, rows[r].query, 4 * size);
        copies[r] = rows[r], copies[r].query = queries;
    }
}

// For attention without keys: the rows' weights in the span that begins at column `first`.
EDGESPEC_LOOP void gather_weights(const AttentionRow* rows, int count, const int32_t* cells, int first, float* to) {
    for (int r = 0; r < count; r++) {
        for (int column = first; column < first + kSpan; column++)
            *to++ = rows[r].mask[column] == kHiddenHalf ? 0 : rows[r].query[cells[column]];
    }
}

__attribute__((flatten)) void attend(const Attention& attention, const AttentionRow* rows, int count, float* scratch) {
    const CacheView &keys = attention.keys, &values = attention.values;
    const Columns columns = visible_to_any(rows, count, attention.columns);
    const int key_size = padded(keys.size), size = padded(values.size);
    float* const queries = scratch + 2 * kSpan * (key_size > size ? key_size : size);
    float* const sums = queries + count * key_size;
    const auto scores = [&](int first, int r) { return sums + count * size + size_t(first) * count + r * kSpan; };
    AttentionRow copies[kMaxAttentionRows];
    if (key_size != keys.size) pad_queries(rows, count, keys.size, copies, queries), rows = copies;

    Floats peaks[kMaxAttentionRows];
    for (int r = 0; r < count; r++) peaks[r] = max(splat(rows[r].sink), splat(-__FLT_MAX__));
    sweep(
        keys, attention.cells, keys.data ? columns : Columns{}, rows, count, scratch,
        [&](int first) {
            for (int r = 0; r < count; r++) {
                prefetch<3>(rows[r].mask + first, 4 * kSpan);
                prefetch<3>(scores(first + kSpan, r), 0);
            }
        },
        [&](auto type, const Span& span, int first, int r, auto n) {
            score_rows<type, n>(attention, rows + r, span, first, scores(first, r), peaks + r);
        });

    Longs totals[kMaxAttentionRows];
    for (int r = 0; r < count; r++) {
        float peak = peaks[r][0];
        for (int lane = 1; lane < kLanes; lane++) peak = peaks[r][lane] > peak ? peaks[r][lane] : peak;
        peaks[r] = splat(peak), totals[r] = Longs{};
    }
    for (int i = 0; i < count * size; i += kLanes) store(sums + i, Floats{});
    sweep(
        values, attention.cells, columns, rows, count, scratch,
        [&](int first) {
            if (!keys.data) return gather_weights(rows, count, attention.cells, first, scores(first, 0));
            weigh(scores(first, 0), count, peaks, totals);
        },
        [&](auto type, const Span& span, int first, int r, auto n) {
            float *const weights = scores(first, r), *const sum = sums + r * size;
            int i = 0;
            for (; i + 4 * kLanes <= size; i += 4 * kLanes) add_values<type, n, 4>(span, i, weights, sum);
            for (; i < size; i += kLanes) add_values<type, n, 1>(span, i, weights, sum);
        });

    for (int r = 0; r < count; r++) {
        uint64_t units = 0;
        for (int lane = 0; lane < kLanes / 2; lane++) units += totals[r][lane];
        const float total = float(units) / kWeightUnits + exp_negative(rows[r].sink - peaks[r])[0];
        const float inverse = !keys.data ? 1 : total == 0 ? 0 : 1 / total;
        const float* sum = sums + r * size;
        int i = 0;
        for (; i + kLanes <= values.size; i += kLanes) store(rows[r].out + i, load<Floats>(sum + i) * inverse);
        for (; i < values.size; i++) rows[r].out[i] = sum[i] * inverse;
    }
}

}  // namespace
}  // namespace edgespec

// Attention for up to kMaxAttentionRows rows (a row is one query of one head), in two sweeps over spans of 16 columns.
// A span becomes floats once for all rows that share its head, and a few rows at a time then work through it:
//
//   keys     scores[span][row][column] = query . key * scale + mask,   and each row's largest score
//   values   weight = exp(score - largest),   out[row] += weight * value,   total[row] += weight
//
// A vector of converted keys holds the same four dimensions of several keys, and meets those four of a query in every
// quad. So a score is the sum of only four partial sums, and nearly every instruction is a multiply-add.
//
//   keys     | dimensions 0-3: 4 vectors | dimensions 4-7: 4 vectors | ...      for each kLanes columns
//   vector c | column c: 4 floats | column 4 + c | column 8 + c | ...
//
// A maximum has no order, the total is an integer, values are added one column after the other, and a hidden column adds
// an exact zero. So a row's result depends only on the cells that it sees and their order: not on other rows, padding,
// or a tree's hidden siblings.
#pragma once

namespace edgespec {
namespace {

constexpr int kSpan = kAttentionSpan;
constexpr float kWeightUnits = 1 << 30;  // that a weight of 1 adds to a total

typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));

// e^x for x <= 0, to about 2 units in the last place; exactly 0 below e^-60, which keeps subnormals away.
inline Floats exp_negative(Floats x) {
    const Ints counts = ~(x < splat(-60.0f));
    x = Floats(Ints(x) & counts);
    const Floats shifted = fma(x, splat(1.44269504f), splat(12582912.0f));  // 1.5 * 2^23 rounds to an integer
    const Floats power = shifted - 12582912.0f;
    const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    constexpr float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    unroll<6>([&](auto i) { series = fma(series, rest, splat(terms[i])); });
    return Floats(Ints(Words(series) + (Words(shifted) << 23)) & counts);
}

inline Floats soft_cap(Floats x, float cap) {
    const Words sign = Words(x) & 0x80000000;
    const Floats e = exp_negative(Floats(Words(x) ^ sign) * (-2.0f / cap));
    return Floats(Words((1.0f - e) / (1.0f + e) * cap) ^ sign);
}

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

inline const uint8_t* head_at(const CacheView& cache, const int32_t* cells, int column, int head) {
    return cache.data + size_t(cells[column]) * cache.cell_stride + head * cache.head_stride;
}

// kLanes floats of a head in the cache, from dimension i.
template <Type T>
inline Floats read_head(const uint8_t* head, int i) {
    if constexpr (T == Type::F16) return from_halves(head + 2 * i);
    const uint8_t* block = head + i / kBlock * (2 + kBlock);
    return from_bytes(block + 2 + i % kBlock) * splat(from_half(load<uint16_t>(block)));
}

template <Type T>
inline void convert_keys(const CacheView& cache, const int32_t* cells, int head, float* span) {
    for (int vector = 0; vector < kSpan / kQuads; vector++) {
        const int first = vector / 4 * kLanes, c = vector % 4;
        const uint8_t* from[kQuads];
        unroll<kQuads>([&](auto k) { from[k] = head_at(cache, cells, first + 4 * k + c, head); });
        float* to = span + first * cache.size + c * kLanes;
        for (int i = 0, size = cache.size; i < size; i += kLanes) {
            Floats quads[kQuads];
            unroll<kQuads>([&](auto k) { quads[k] = read_head<T>(from[k], i); });
            transpose_quads(quads);
            unroll<kQuads>([&](auto j) { store(to + (i + 4 * j) * kLanes, quads[j]); });
        }
    }
}

// Into span[column][size].
template <Type T>
inline void convert_values(const CacheView& cache, const int32_t* cells, int head, float* span) {
    for (int column = 0, size = cache.size; column < kSpan; column++, span += size) {
        const uint8_t* from = head_at(cache, cells, column, head);
        for (int i = 0; i < size; i += kLanes) store(span + i, read_head<T>(from, i));
    }
}

// Scores N rows against a span of keys that begins at column `first`, into scores[row][column], and raises their peaks.
template <int N>
inline void score_rows(const Attention& attention, const AttentionRow* rows, const float* keys, int first,
                       float* scores, Floats* peaks) {
    const int size = attention.keys.size;
    for (int column = 0; column < kSpan; column += kLanes) {
        Floats sums[N][4] = {};
        for (int i = 0; i < size; i += 4, keys += 4 * kLanes) {
            Floats queries[N];
            unroll<N>([&](auto r) { queries[r] = splat_quad(rows[r].query + i); });
            unroll<4>([&](auto c) {
                const Floats key = in_register(load<Floats>(keys + c * kLanes));
                unroll<N>([&](auto r) { sums[r][c] = fma(queries[r], key, sums[r][c]); });
            });
        }
        unroll<N>([&](auto r) {
            Floats score = sum_quads(sums[r]) * attention.scale;
            if (attention.softcap != 0) score = soft_cap(score, attention.softcap);
            score += from_halves(rows[r].mask + first + column);
            store(scores + r * kSpan + column, score);
            peaks[r] = max(peaks[r], score);
        });
    }
}

// Turns a row's scores in one span into weights, and adds them to its total.
inline void weigh(float* scores, Floats peak, Longs& total) {
    for (int column = 0; column < kSpan; column += kLanes) {
        const Floats weights = exp_negative(load<Floats>(scores + column) - peak);
        store(scores + column, weights);
        const Longs units = Longs(__builtin_convertvector(fma(weights, splat(kWeightUnits), splat(0.5f)), Ints));
        total += (units & 0xffffffff) + (units >> 32);
    }
}

// Adds a span's values to Width vectors of the sums of N rows.
template <int N, int Width>
inline void add_values(const float* values, int size, const float* weights, float* sums) {
    Floats parts[N][Width];
    const auto each = [&](auto body) {
        unroll<N * Width>([&](auto i) { body(parts[i / Width][i % Width], sums + i / Width * size + i % Width * kLanes); });
    };
    each([](Floats& part, float* sum) { part = load<Floats>(sum); });
    for (int column = 0; column < kSpan; column++, values += size) {
        Floats weight[N];
        unroll<N>([&](auto r) { weight[r] = splat(weights[r * kSpan + column]); });
        unroll<Width>([&](auto w) {
            const Floats value = in_register(load<Floats>(values + w * kLanes));
            unroll<N>([&](auto r) { parts[r][w] = fma(weight[r], value, parts[r][w]); });
        });
    }
    each([](Floats& part, float* sum) { store(sum, part); });
}

// For each span and each head, calls convert(its cells, the head), and then visit(first column, first row, how many)
// for a few of the head's rows at a time.
template <class Convert, class Visit>
inline void sweep(const CacheView& cache, const int32_t* cells, Columns columns, const AttentionRow* rows, int count,
                  Convert convert, Visit visit) {
    const int head_bytes = cache.type == Type::F16 ? 2 * cache.size : cache.size / kBlock * (2 + kBlock);
    for (int first = columns.begin; first < columns.end; first += kSpan) {
        const int next = first + kSpan < columns.end ? first + kSpan : first;
        for (int row = 0, sharing; row < count; row += sharing) {
            const int head = rows[row].kv_head;
            for (sharing = 1; row + sharing < count && rows[row + sharing].kv_head == head;) sharing++;
            convert(cells + first, head);
            int fetched = 0;
            in_even_runs<kFloatRows>(sharing, [&](int r, auto n) {
                // The next span is fetched bit by bit: a burst of misses would stall the core.
                for (; fetched * sharing < (r + n) * kSpan; fetched++) {
                    const uint8_t* ahead = head_at(cache, cells, next + fetched, head);
                    for (int i = 0; i < head_bytes; i += 64) prefetch<2>(ahead, i);
                }
                visit(first, row + r, n);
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

__attribute__((flatten)) void attend(const Attention& attention, const AttentionRow* rows, int count, float* scratch) {
    const CacheView &keys = attention.keys, &values = attention.values;
    const Columns columns = visible_to_any(rows, count, attention.columns);
    const int size = values.size;
    float* const span = scratch;
    float* const sums = span + kSpan * kMaxHeadSize;
    const auto scores = [&](int first, int r) { return sums + count * size + size_t(first) * count + r * kSpan; };

    Floats peaks[kMaxAttentionRows];
    for (int r = 0; r < count; r++) peaks[r] = max(splat(rows[r].sink), splat(-__FLT_MAX__));
    sweep(
        keys, attention.cells, columns, rows, count,
        [&](const int32_t* cells, int head) {
            if (keys.type == Type::F16) return convert_keys<Type::F16>(keys, cells, head, span);
            convert_keys<Type::Q8_0>(keys, cells, head, span);
        },
        [&](int first, int r, auto n) { score_rows<n>(attention, rows + r, span, first, scores(first, r), peaks + r); });

    Longs totals[kMaxAttentionRows];
    for (int r = 0; r < count; r++) {
        float peak = peaks[r][0];
        for (int lane = 1; lane < kLanes; lane++) peak = peaks[r][lane] > peak ? peaks[r][lane] : peak;
        peaks[r] = splat(peak), totals[r] = Longs{};
    }
    for (int i = 0; i < count * size; i += kLanes) store(sums + i, Floats{});
    sweep(
        values, attention.cells, columns, rows, count,
        [&](const int32_t* cells, int head) {
            if (values.type == Type::F16) return convert_values<Type::F16>(values, cells, head, span);
            convert_values<Type::Q8_0>(values, cells, head, span);
        },
        [&](int first, int r, auto n) {
            float *const weights = scores(first, r), *const sum = sums + r * size;
            unroll<n>([&](auto i) { weigh(weights + i * kSpan, peaks[r + i], totals[r + i]); });
            int i = 0;
            for (; i + 4 * kLanes <= size; i += 4 * kLanes) add_values<n, 4>(span + i, size, weights, sum + i);
            for (; i < size; i += kLanes) add_values<n, 1>(span + i, size, weights, sum + i);
        });

    for (int r = 0; r < count; r++) {
        uint64_t units = 0;
        for (int lane = 0; lane < kLanes / 2; lane++) units += totals[r][lane];
        const float total = float(units) / kWeightUnits + exp_negative(rows[r].sink - peaks[r])[0];
        const float inverse = total == 0 ? 0 : 1 / total;
        for (int i = 0; i < size; i += kLanes) store(rows[r].out + i, load<Floats>(sums + r * size + i) * inverse);
    }
}

}  // namespace
}  // namespace edgespec

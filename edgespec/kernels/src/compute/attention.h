// Attention for up to kMaxAttentionRows rows (a row is one query of one head), in three sweeps:
//
//   keys     16 columns at a time become floats, once for all rows that share the head
//            scores[row][column] = query . key * scale + mask
//   softmax  scores[row][column] = exp(score - the row's largest score)
//   values   16 columns at a time become floats
//            out[row] += score * value,  total[row] += score        one column after the other
//
// A maximum has no order, and a hidden column adds an exact zero. So a row's result depends only on
// the cells that it sees and their order: not on other rows, padding, or a tree's hidden siblings.
#pragma once

namespace edgespec {
namespace {

constexpr int kSpan = kAttentionSpan;
constexpr float kHidden = -__builtin_inff();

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

// Converts a head's span of columns into span[column][size], and prefetches the same head's span at `next`.
template <int Size>
inline void convert_span(const CacheView& cache, const int32_t* cells, int first, int head, int next, float* span) {
    const int size = Size ? Size : cache.size;
    for (int column = 0; column < kSpan; column++, span += size) {
        const uint8_t* from = head_at(cache, cells, first + column, head);
        const uint8_t* ahead = head_at(cache, cells, next + column, head);
        if (cache.type == Type::F16) {
            for (int i = 0; i < 2 * size; i += 64) prefetch<2>(ahead, i);
            for (int i = 0; i < size; i += kLanes) store(span + i, from_halves(from + 2 * i));
        } else {
            for (int i = 0; i < size + size / 16; i += 64) prefetch<2>(ahead, i);
            for (int block = 0; block < size; block += kBlock, from += 2 + kBlock) {
                const Floats scale = splat(from_half(load<uint16_t>(from)));
                for (int i = 0; i < kBlock; i += kLanes) store(span + block + i, from_bytes(from + 2 + i) * scale);
            }
        }
    }
}

template <int Size>
inline void score_span(const Attention& attention, const AttentionRow& row, const float* keys, int first,
                       float* scores) {
    const int size = Size ? Size : attention.keys.size;
    for (int column = 0; column < kSpan; column += kLanes, keys += kLanes * size) {
        Floats products[kLanes];
        const Floats start = load<Floats>(row.query);
        unroll<kLanes>([&](auto c) { products[c] = start * load<Floats>(keys + c * size); });
        for (int i = kLanes; i < size; i += kLanes) {
            const Floats query = load<Floats>(row.query + i);
            unroll<kLanes>([&](auto c) { products[c] = fma(query, load<Floats>(keys + c * size + i), products[c]); });
        }
        Floats score = sum_each(products) * attention.scale;
        if (attention.softcap != 0) score = soft_cap(score, attention.softcap);
        store(scores + first + column, score + from_halves(row.mask + first + column));
    }
}

// Turns a row's scores into weights, and returns the sink's.
inline float softmax(float* scores, Columns visible, float sink) {
    Floats peaks = splat(sink);
    for (int i = visible.begin; i < visible.end; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
    float peak = -__FLT_MAX__;
    for (int lane = 0; lane < kLanes; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int i = visible.begin; i < visible.end; i += kLanes)
        store(scores + i, exp_negative(load<Floats>(scores + i) - peak));
    return exp_negative(splat(sink - peak))[0];
}

// Adds a span's values to Width vectors of the sums of Rows rows, and its weights to their totals if asked.
template <int Rows, int Width, bool Totals>
inline void weigh_part(const float* values, int size, const float* weights, size_t stride, float* sums, float* totals) {
    Floats parts[Rows][Width];
    float total[Rows];
    unroll<Rows * Width>(
        [&](auto i) { parts[i / Width][i % Width] = load<Floats>(sums + i / Width * size + i % Width * kLanes); });
    unroll<Rows>([&](auto r) { total[r] = totals[r]; });
    for (int column = 0; column < kSpan; column++, values += size) {
        unroll<Rows>([&](auto r) {
            const Floats weight = splat(weights[r * stride + column]);
            if constexpr (Totals) total[r] += weight[0];
            unroll<Width>([&](auto w) { parts[r][w] = fma(weight, load<Floats>(values + w * kLanes), parts[r][w]); });
        });
    }
    unroll<Rows * Width>(
        [&](auto i) { store(sums + i / Width * size + i % Width * kLanes, parts[i / Width][i % Width]); });
    if constexpr (Totals) unroll<Rows>([&](auto r) { totals[r] = total[r]; });
}

template <int Size, int Rows>
inline void weigh_span(const float* values, int size, const float* weights, size_t stride, float* sums, float* totals) {
    constexpr int width = Size ? (kLanes == 8 && Rows == 1 ? 8 : kLanes == 4 ? 8 : 4) : 16 / kLanes;
    weigh_part<Rows, width, true>(values, size, weights, stride, sums, totals);
    for (int i = width * kLanes; i < size; i += width * kLanes) {
        weigh_part<Rows, width, false>(values + i, size, weights, stride, sums + i, totals);
    }
}

// Size is the size of a key and of a value, or 0 where that is only known at run time.
template <int Size>
__attribute__((flatten)) void attend_sized(const Attention& attention, const AttentionRow* rows, int count,
                                           float* scratch) {
    const int size = Size ? Size : attention.values.size;
    Columns all = {attention.columns, 0};
    for (int r = 0; r < count; r++) {
        const Columns visible = visible_columns(rows[r].mask, attention.columns);
        if (visible.begin == visible.end) continue;
        all = {visible.begin < all.begin ? visible.begin : all.begin, visible.end > all.end ? visible.end : all.end};
    }
    const size_t stride = all.end | kSpan;  // an odd number of cache lines spreads the rows over the cache's sets
    float* span = scratch;
    float* sums = span + kSpan * kMaxHeadSize;
    float* scores = sums + count * size;
    float totals[kMaxAttentionRows];

    // Calls visit(row, rows of that head, first column) for each head and span, with the span converted.
    const auto sweep = [&](const CacheView& cache, auto visit) {
        for (int first = all.begin; first < all.end; first += kSpan) {
            const int next = first + kSpan < all.end ? first + kSpan : first;
            for (int r = 0, sharing; r < count; r += sharing) {
                for (sharing = 1; r + sharing < count && rows[r + sharing].kv_head == rows[r].kv_head;) sharing++;
                convert_span<Size>(cache, attention.cells, first, rows[r].kv_head, next, span);
                visit(r, r + sharing, first);
            }
        }
    };
    sweep(attention.keys, [&](int r, int end, int first) {
        for (; r < end; r++) score_span<Size>(attention, rows[r], span, first, scores + r * stride);
    });
    for (int r = 0; r < count; r++) totals[r] = softmax(scores + r * stride, all, rows[r].sink);
    for (int i = 0; i < count * size; i += kLanes) store(sums + i, Floats{});
    sweep(attention.values, [&](int r, int end, int first) {
        for (; r + 1 < end; r += 2)
            weigh_span<Size, 2>(span, size, scores + r * stride + first, stride, sums + r * size, totals + r);
        if (r < end) weigh_span<Size, 1>(span, size, scores + r * stride + first, stride, sums + r * size, totals + r);
    });
    for (int r = 0; r < count; r++) {
        const float inverse = totals[r] == 0 ? 0 : 1 / totals[r];
        for (int i = 0; i < size; i += kLanes) store(rows[r].out + i, load<Floats>(sums + r * size + i) * inverse);
    }
}

void attend(const Attention& attention, const AttentionRow* rows, int count, float* scratch) {
    const int size = attention.keys.size == attention.values.size ? attention.keys.size : 0;
    (size == 64    ? attend_sized<64>
     : size == 128 ? attend_sized<128>
                   : attend_sized<0>)(attention, rows, count, scratch);
}

}  // namespace
}  // namespace edgespec

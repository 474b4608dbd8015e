// Attention for up to kMaxAttentionRows rows (a row is one query of one head), in one sweep over the cells.
//
//   positions   | span | span | span | span | span | span | ...      each has the cells of kSpanPositions positions
//               |         segment           |      segment   ...
//
// Each span adds to its segment's tally. The two products are of terms, which attention_terms.h describes:
//
//   scores = query . keys * scale + mask * slope
//   peak = the largest score so far,   and shrink = exp(the last peak - peak)
//   weights = exp(scores - peak),   rounded to terms with a scale of their own
//   sum = sum * shrink + weights . values,   total = total * shrink + the sum of the weights
//
// The segments' tallies are then joined in order, so different threads can make them.
//
// Within a span a maximum has no order, and neither has a sum of integers. Terms that are floats are added one column
// after the other. A hidden column adds an exact zero, and a hidden span changes nothing. So a row's result depends
// only on the cells that it sees and their positions: not on other rows, padding, or a tree's hidden siblings.
#pragma once

#include "compute/attention_products.h"
#include "compute/attention_weights.h"

namespace edgespec {
namespace {

constexpr int kScoredRows = 48;  // of many, that work through a span together
constexpr int kRowsInPlace = 8;  // of each head, at most, for which arranging a span in memory does not pay

// Calls body(the form, as a constant).
template <class Body>
inline void with_form(Form form, Body body) {
    if (form == Form::Bytes) return body(std::integral_constant<Form, Form::Bytes>());
    if (form == kUsualForm) return body(std::integral_constant<Form, kUsualForm>());
    body(std::integral_constant<Form, Form::Halves>());
}

// One call's memory, and how far each row has come.
class Sweep {
  public:
    Sweep(const Attention& attention, const AttentionRow* rows, int count, float* scratch)
        : attention_(attention),
          rows_(rows),
          count_(count),
          heads_(rows[count - 1].kv_head - rows[0].kv_head + 1),
          rows_per_head_(count / heads_),
          key_size_(round_up(attention.keys.size, kStep)),
          value_size_(round_up(attention.values.size, kStep)),
          weigher_(attention, rows),
          prefetcher_(attention, rows[0].kv_head, heads_, reinterpret_cast<uintptr_t*>(scratch)),
          span_{0, 0, 0, 0, {attention, count, scratch}} {
        const auto take = [&](size_t floats) { return (scratch += floats) - floats; };
        const auto take_terms = [&](size_t numbers) { return reinterpret_cast<uint32_t*>(take(numbers / kTermDepth)); };
        const size_t widest = round_up(attention.widest_span + 1, kColumnPadding), sizes = key_size_ + value_size_;
        const size_t scored = is_in_place() || count < kScoredRows ? count : kScoredRows;
        take(2 * kSpanPositions * (2 * heads_ * sizes / CellPrefetcher::kPieceBytes + 2));
        queries_ = take_terms(count * key_size_);
        cells_ = reinterpret_cast<const uint8_t**>(take(2 * widest));
        key_scales_ = take(widest), value_scales_ = take(heads_ * widest);
        weights_ = take_terms(scored * widest), scores_ = take(scored * widest);
        keys_ = take_terms(widest * key_size_), values_ = take_terms(widest * value_size_), room_ = scratch;

        for (int r = 0; r < count && attention.keys.data; r++) {
            const float scale = round_query(rows[r].query, attention.keys.size, room_, query_of(r));
            weigher_.query_scales[r] = attention.scale * scale;
        }
    }

    // Segments come in order, without a gap.
    void tally_segment(int segment, const Tally& tally) {
        tally.clear();
        for (int index = attention_.segment_starts[segment]; index < attention_.segment_starts[segment + 1]; index++) {
            const int first = attention_.span_starts[index], own = attention_.span_starts[index + 1] - first;
            span_ = {index, first, own, round_up(own, kStep > kValueColumns ? kStep : kValueColumns), tally};
            if (!is_in_place())
                add_head_by_head();
            else if (attention_.keys.type == Type::Q8_0)
                add_in_place<Form::Bytes>();
            else
                add_in_place<kUsualForm>();
            is_cold_ = false;
        }
    }

  private:
    static bool needs_copy(const CacheView& cache) { return cache.dimension_stride || cache.size % kStep != 0; }

    bool is_in_place() const {
        const CacheView &keys = attention_.keys, &values = attention_.values;
        const bool is_usual = form_of(keys) == kUsualForm || form_of(keys) == Form::Bytes;
        return rows_per_head_ <= kRowsInPlace && keys.data && is_usual && form_of(keys) == form_of(values) &&
               !needs_copy(keys) && !needs_copy(values);
    }

    uint32_t* query_of(int row) const { return queries_ + row * key_size_ / kTermDepth; }
    int work_on(int size) const { return span_.columns * size / kStep * (heads_ * kReadingWork + count_); }

    // Of a row's sums: adds the span's products in kLanes dimensions from i.
    auto adder(int first) const {
        return [sums = span_.tally.sums + first * value_size_, size = value_size_, shrinks = weigher_.shrinks + first,
                scales = weigher_.weight_scales + first](int r, int i, Floats dots) {
            float* const sum = sums + r * size + i;
            store(sum, fma(dots, splat(scales[r]), load<Floats>(sum) * shrinks[r]));
        };
    }

    void find_cells(const CacheView& cache, int head) {
        const uint8_t *const first = cache.data + head * cache.head_stride, **const to = cells_;
        const int32_t* const cells = attention_.cells + span_.first;
        const size_t stride = cache.cell_stride;
        for (int c = 0, columns = span_.columns; c < columns; c++) to[c] = first + size_t(cells[c]) * stride;
    }

    // Points at copies of the heads, which are padded with zeros and not transposed.
    EDGESPEC_LOOP void copy_heads(const CacheView& cache, int size) {
        uint8_t* room = reinterpret_cast<uint8_t*>(room_);
        for (int c = 0; c < span_.columns; cells_[c++] = room, room += 2 * size) {
            __builtin_memset(room + 2 * (size - kStep), 0, 2 * kStep);
            if (!cache.dimension_stride) __builtin_memcpy(room, cells_[c], 2 * cache.size);
            for (int i = 0; cache.dimension_stride && i < cache.size; i++)
                store(room + 2 * i, load<uint16_t>(cells_[c] + i * cache.dimension_stride));
        }
    }

    template <Form F>
    HeadCells<F> head_of(const CacheView& cache, int head, float* scales) {
        const int size = round_up(cache.size, kStep);
        find_cells(cache, head);
        if (needs_copy(cache)) copy_heads(cache, size);
        for (int c = 0, columns = span_.columns; c < columns; c++) scales[c] = scale_of_head<F>(cells_[c], size);
        return {cells_, 0, scales, size};
    }

    void add_head_by_head() {
        const CacheView &keys = attention_.keys, &values = attention_.values;
        for (int span = span_.index + !is_cold_; span <= span_.index + 1; span++) {
            prefetcher_.clear(), prefetcher_.add(keys, span), prefetcher_.add(values, span);
            prefetcher_.spread_over(span == span_.index ? 0 : work_on(key_size_ + value_size_));
        }
        const int columns = span_.columns;
        for (int row = 0; row < count_; row += rows_per_head_) {
            int begin = row, end = row + rows_per_head_;
            while (begin < end && rows_[begin].sights[span_.index] == Sight::None) begin++;
            while (begin < end && rows_[end - 1].sights[span_.index] == Sight::None) end--;
            if (begin == end) continue;
            const int head = rows_[row].kv_head;
            with_form(form_of(keys), [&](auto form) {
                if (keys.data) arrange_keys(head_of<form>(keys, head, key_scales_), columns, keys_, prefetcher_);
            });
            with_form(form_of(values), [&](auto form) {
                arrange_values(head_of<form>(values, head, value_scales_), columns, values_, prefetcher_);
            });
            for (; begin < end; begin += kScoredRows)
                add_rows(begin, end - begin < kScoredRows ? end - begin : kScoredRows);
        }
    }

    void add_rows(int first, int count) {
        const int columns = span_.columns;
        const auto keep = [scores = scores_, scales = key_scales_, columns](int r, int column, Floats dots) {
            store(scores + r * columns + column, dots * load<Floats>(scales + column));
        };
        if (attention_.keys.data)
            multiply_terms({query_of(first), keys_, key_size_ / kTermDepth, columns}, count, prefetcher_, keep);
        weigher_.weigh(span_, {first, count, scores_, weights_, value_scales_, count});
        multiply_terms({weights_, values_, columns / kTermDepth, value_size_}, count, prefetcher_, adder(first));
    }

    // A few cells at a time, for all heads, which is the order of the memory.
    template <Form F>
    void add_in_place() {
        const CacheView &keys = attention_.keys, &values = attention_.values;
        const auto fetch = [&](const CacheView& cache, int span, int work) {
            prefetcher_.clear(), prefetcher_.add(cache, span), prefetcher_.spread_over(work);
        };
        if (is_cold_) fetch(keys, span_.index, 0);
        fetch(values, span_.index, work_on(key_size_));
        find_cells(keys, rows_[0].kv_head);
        for (int column = 0; column < span_.columns; column += kLanes)
            in_even_runs<kFewRows>(rows_per_head_, [&](int row, auto n) { score_in_place<n, F>(column, row); });

        fetch(keys, span_.index + 1, work_on(value_size_) + heads_ * span_.columns * kReadingWork);
        find_cells(values, rows_[0].kv_head);
        find_value_scales<F>();
        weigher_.weigh(span_, {0, count_, scores_, weights_, value_scales_, rows_per_head_});
        __builtin_memset(room_, 0, 4 * count_ * value_size_);
        for (int column = 0; column < span_.columns; column += kValueColumns)
            in_even_runs<kFewRows>(rows_per_head_, [&](int row, auto n) { add_values_in_place<n, F>(column, row); });
        const auto add = adder(0);
        for (int r = 0, size = value_size_; r < count_; r++) {
            for (int i = 0; i < size; i += kLanes)
                add(r, i, __builtin_convertvector(load<TermSums>(room_ + r * size + i), Floats));
        }
    }

    // Of N rows of each head, from `row` on.
    template <int N, Form F>
    EDGESPEC_LOOP void score_in_place(int column, int row) {
        float scales[kLanes];
        HeadCells<F> keys = {cells_ + column, 0, scales, key_size_};
        for (; row < count_; row += rows_per_head_, keys.head += attention_.keys.head_stride) {
            repeat<kLanes>([&](int c) { scales[c] = scale_of_head<F>(keys.cells[c] + keys.head, keys.size); });
            multiply_keys<N>(query_of(row), keys, scores_ + row * span_.columns + column, span_.columns, prefetcher_);
        }
    }

    template <Form F>
    EDGESPEC_LOOP void find_value_scales() {
        const int columns = span_.columns, heads = heads_, size = value_size_;
        const size_t stride = attention_.values.head_stride;
        for (int first = 0; first < columns && kRoundsTerms; first += 8) {
            float* scales = value_scales_ + first;
            const uint8_t* const* cells = cells_ + first;
            for (int head = 0; head < heads; head++, scales += columns) {
                prefetcher_.advance(8 * kReadingWork);
                repeat<8>([&](int c) { scales[c] = scale_of_head<F>(cells[c] + head * stride, size); });
            }
        }
    }

    template <int N, Form F>
    EDGESPEC_LOOP void add_values_in_place(int column, int row) {
        constexpr int steps = kTermVectors / kTermDepth;
        const int columns = span_.columns;
        HeadCells<F> values = {cells_ + column, 0, value_scales_ + column, value_size_};
        for (; row < count_; row += rows_per_head_) {
            const uint32_t* weights = weights_ + (row * columns + column) / kTermDepth;
            float* const totals = room_ + row * values.size;
            int i = 0;
            for (; i + steps * kStep <= values.size; i += steps * kStep)
                multiply_values<N, steps>(weights, columns, values, i, totals, prefetcher_);
            for (; steps > 1 && i < values.size; i += kStep)
                multiply_values<N, 1>(weights, columns, values, i, totals, prefetcher_);
            values.head += attention_.values.head_stride, values.scales += columns;
        }
    }

    const Attention& attention_;
    const AttentionRow* const rows_;
    const int count_, heads_, rows_per_head_, key_size_, value_size_;  // the sizes are padded
    Weigher weigher_;
    CellPrefetcher prefetcher_;
    uint32_t* queries_;
    float* room_;
    bool is_cold_ = true;  // whether nothing has been prefetched yet

    // Of the span in hand.
    Span span_;
    const uint8_t** cells_;
    uint32_t *keys_, *values_, *weights_;
    float *key_scales_, *value_scales_, *scores_;
};

__attribute__((flatten)) void attend(const Attention& attention, const AttentionRow* rows, int count,
                                     const SegmentRange& range, float* scratch) {
    const size_t floats = tally_floats(count, attention.values.size);
    const Tally whole(attention, count, scratch), next(attention, count, scratch + floats);
    Sweep sweep(attention, rows, count, scratch + 2 * floats);
    if (attention.segments == 0) whole.clear();
    for (int segment = range.begin; segment < range.end; segment++) {
        const Tally own = segment == 0 ? whole : next;
        sweep.tally_segment(segment, range.tallies ? Tally(attention, count, range.tallies + segment * floats) : own);
        if (!range.tallies && segment > 0) whole.add(next);
    }
    if (!range.tallies) whole.write_out(attention, rows);
}

}  // namespace
}  // namespace edgespec

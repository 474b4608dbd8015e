// Attention's softmax, one span at a time. It turns the rows' dot products into weights, and those into terms.
//
// What each row has once, such as its peak, is kept in vectors of kLanes rows.
#pragma once

#include "compute/attention_tally.h"

namespace edgespec {
namespace {

constexpr float kWeightUnits = 1 << 24;  // that a weight of 1 adds to a span's total
constexpr float kSmallestWeight = 1e-30f;

// Its columns are padded with those that follow, and the padding is hidden.
struct Span {
    int index, first, own_columns, columns;
    Tally tally;  // that it adds to
};

// Some neighbouring rows in one span.
struct Scored {
    int first, count;
    float* scores;              // [row][column]
    uint32_t* weights;          // [row][term of columns]
    const float* value_scales;  // [head][column]
    int rows_per_head;
};

class Weigher {
  public:
    float query_scales[kMaxAttentionRows];  // by which each row's dot products are multiplied
    // For each row in the last span: the factors on its old sums, and on the products of its weights.
    float shrinks[kMaxAttentionRows + kLanes], weight_scales[kMaxAttentionRows + kLanes];

    Weigher(const Attention& attention, const AttentionRow* rows) : attention_(attention), rows_(rows) {}

    void weigh(const Span& span, const Scored& rows) {
        for (int r = 0; r < rows.count; r += kLanes) {
            const int first = rows.first + r, count = rows.count - r < kLanes ? rows.count - r : kLanes;
            float* const scores = rows.scores + r * span.columns;
            if (!attention_.keys.data) gather_weights(span, first, count, scores);
            store(shrinks + first, attention_.keys.data ? soft_max(span, first, count, scores) : splat(1.0f));
            store(weight_scales + first, round_weights(span.columns, rows, r, count));
        }
    }

  private:
    // Turns one row's dot products into scores, and returns the largest in each lane.
    Floats score(const Span& span, int r, float* scores) const {
        const AttentionRow& row = rows_[r];
        const Floats scale = splat(query_scales[r]);
        Floats peaks = splat(-__FLT_MAX__);
        const auto keep = [&](int column, Floats score) { store(scores + column, score), peaks = max(peaks, score); };
        if (row.sights[span.index] == Sight::All && attention_.softcap == 0) {
            repeat<kSpanPositions / kLanes>(
                [&](int v) { keep(v * kLanes, load<Floats>(scores + v * kLanes) * scale); });
            return peaks;
        }
        Ints lanes;
        repeat<kLanes>([&](int lane) { lanes[lane] = lane; });
        for (int column = 0; column < span.columns; column += kLanes) {
            Floats score = load<Floats>(scores + column) * scale;
            if (attention_.softcap != 0) score = soft_cap(score, attention_.softcap);
            score = fma(from_halves(row.mask + span.first + column), splat(row.slope), score);
            keep(column, lanes < span.own_columns - column ? score : splat(-__builtin_inff()));
        }
        return peaks;
    }

    // Of up to kLanes rows. Returns their shrinks.
    EDGESPEC_LOOP Floats soft_max(Span span, int first, int count, float* scores) {
        Floats lanes[kLanes];
        repeat<kLanes>([&](int r) { lanes[r] = splat(-__FLT_MAX__); });
        for (int r = 0; r < count; r++) lanes[r] = score(span, first + r, scores + r * span.columns);
        const Floats last = load<Floats>(span.tally.peaks + first), peaks = max(last, peaks_of(lanes));
        store(span.tally.peaks + first, peaks);

        repeat<kLanes>([&](int r) { lanes[r] = Floats{}; });
        for (int r = 0; r < count; r++) {
            const Floats peak = splat(span.tally.peaks[first + r]);
            Words units = {};
            for (int column = 0; column < span.columns; column += kLanes, scores += kLanes) {
                const Floats weights = rough_exp_negative(load<Floats>(scores) - peak);
                store(scores, weights);
                units += Words(__builtin_convertvector(fma(weights, splat(kWeightUnits), splat(0.5f)), Ints));
            }
            lanes[r] = Floats(units);
        }
        const Ints units = Ints(fold(lanes, [](Floats a, Floats b) { return Floats(Words(a) + Words(b)); }));
        const Floats shrink = exp_negative(last - peaks);
        float* const totals = span.tally.totals + first;
        store(totals, fma(to_floats(units), splat(1 / kWeightUnits), load<Floats>(totals) * shrink));
        return shrink;
    }

    // For attention without keys.
    EDGESPEC_LOOP void gather_weights(Span span, int first, int count, float* to) const {
        for (const AttentionRow* row = rows_ + first; row < rows_ + first + count; row++) {
            for (int column = span.first; column < span.first + span.columns; column++) {
                const bool is_seen = column < span.first + span.own_columns && row->mask[column] != kHiddenHalf;
                *to++ = is_seen ? row->query[attention_.cells[column]] : 0;
            }
        }
    }

    // The weights of up to kLanes rows take on their values' scales, and become terms. Returns each row's scale.
    EDGESPEC_LOOP static Floats round_weights(int columns, Scored rows, int first, int count) {
        float* const weights = rows.scores + first * columns;
        Floats lanes[kLanes];
        repeat<kLanes>([&](int r) { lanes[r] = splat(kSmallestWeight); });
        const float* value_scales = rows.value_scales + first / rows.rows_per_head * columns;
        for (int r = 0, in_head = first % rows.rows_per_head; r < count && kRoundsTerms; r++) {
            Floats peaks = lanes[r];
            for (int column = 0; column < columns; column += kLanes) {
                float* const at = weights + r * columns + column;
                const Floats scaled = load<Floats>(at) * load<Floats>(value_scales + column);
                store(at, scaled);
                peaks = max(peaks, scaled);
            }
            lanes[r] = peaks;
            if (++in_head == rows.rows_per_head) in_head = 0, value_scales += columns;
        }
        const Floats scales = kRoundsTerms ? peaks_of(lanes) * (1 / kWeightPeak) : splat(1.0f);
        float factors[kLanes];
        store(factors, 1 / scales);
        for (int r = 0; r < count; r++) {
            const auto number = [&](int column) { return load<Floats>(weights + r * columns + column); };
            write_terms(number, columns, factors[r], rows.weights + (first + r) * columns / kTermDepth);
        }
        return scales;
    }

    const Attention& attention_;
    const AttentionRow* const rows_;
};

}  // namespace
}  // namespace edgespec

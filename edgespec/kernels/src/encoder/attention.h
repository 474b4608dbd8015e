// Attention within one text, whose queries are as many as its keys. Each lane of a vector belongs to one query, so no
// sum or maximum crosses lanes, and keys need no padding.
//
//   keys     [span][key][term of dimensions]     a scale for each key
//   values   [span][term of keys][dimension]     a scale for each dimension of a span
//   queries  [term of dimensions][query]         a scale for each query
//
// A block of queries works through the spans of kSpanKeys keys that any of them sees. Scores are powers of two:
//
//   scores = keys . query * scale + mask * slope
//   weights = 2^(scores - their peak),   rounded to terms
//   sums = sums * shrink + values . weights * share,   total = total * shrink + the sum of the weights * share
//
// Shrink and share bring the earlier spans and this one to their common peak. Spans are counted from the text's first
// key, so a query's result does not depend on where its text lies in the pass.
#pragma once

#include "compute/exponential.h"
#include "encoder/terms.h"

namespace edgespec {
namespace {

// The largest weight is 2^kWeightBits, and the magnitudes in one dimension of a span's values add up to kValueSum at
// most. Rounding may add a half to each.
constexpr int kWeightBits = 14;
constexpr float kValueSum = (1 << (31 - kWeightBits)) - kSpanKeys;
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23. Added to a float, it leaves the nearest integer in the low bits
static_assert(kBlockQueries % (kTermVectors * kLanes) == 0 && kSpanKeys % kLanes == 0);

// A term of each lane's numbers.
inline Words to_lane_terms(const Floats (&numbers)[kTermDepth]) {
    if constexpr (!kRoundsTerms) return Words(numbers[0]);
    return (Words(numbers[0] + kRounder) & 0xffff) | Words(numbers[kTermDepth - 1] + kRounder) << 16;
}

// 2^(x + kWeightBits) for x <= 0, to about one part in 200,000. Far below 0, it leaves a term of exactly 0.
inline Floats weight_of(Floats x) {
    constexpr float least = -40, rounder = kRounder + kWeightBits;
    const Floats bounded = max(splat(least), x), shifted = bounded + rounder, rest = bounded - (shifted - rounder);
    Floats series = splat(0.0095828535f);
    constexpr float terms[] = {0.055906428f, 0.24024099f, 0.69312419f, 1.0f};
    repeat<4>([&](int i) { series = fma(series, rest, splat(terms[i])); });
    const Floats weight = Floats(Words(series) + (Words(shifted) << 23));
    return kRoundsTerms ? weight : x < least ? Floats{} : weight;
}

// Where a head lies in scratch memory. The sizes are padded.
struct RoundedHead {
    int key_terms, value_size;
    size_t span_words;
    uint32_t* data;
    float* room;  // what is left

    RoundedHead(const TextHead& head, float* scratch)
        : key_terms(round_up(head.keys.size, kStep) / kTermDepth),
          value_size(round_up(head.values.size, kLanes)),
          span_words(kSpanKeys * (key_terms + 1) + (kSpanKeys / kTermDepth + 1) * value_size),
          data(reinterpret_cast<uint32_t*>(scratch)),
          room(scratch + (head.key_count + kSpanKeys - 1) / kSpanKeys * span_words) {}

    uint32_t* keys(int span) const { return data + span * span_words; }
    uint32_t* key_scales(int span) const { return keys(span) + kSpanKeys * key_terms; }
    uint32_t* values(int span) const { return key_scales(span) + kSpanKeys; }
    uint32_t* value_scales(int span) const { return values(span) + kSpanKeys / kTermDepth * value_size; }
};

template <Type T>
EDGESPEC_LOOP void round_values(const FloatRows& values, int first, int count, uint32_t* terms, uint32_t* scales) {
    const int padded = round_up(values.size, kLanes);
    for (int i = 0; i < padded; i += kLanes) {
        Floats numbers[kSpanKeys + 1], peaks = splat(kShortestRow), sums = {};
        for (int key = 0; key < count; key++) {
            numbers[key] = read_floats<T>(values.data + (first + key) * values.stride, i, values.size);
            peaks = max(peaks, magnitude(numbers[key])), sums += magnitude(numbers[key]);
        }
        numbers[count] = Floats{};
        const Floats scale = kRoundsTerms ? max(peaks * (1 / kRoundedLength), sums * (1 / kValueSum)) : splat(1.0f);
        const Floats factor = 1 / scale;
        store(scales + i, scale);
        for (int key = 0; key < count; key += kTermDepth) {
            Floats scaled[kTermDepth];
            repeat<kTermDepth>([&](int k) { scaled[k] = numbers[key + k] * factor; });
            store(terms + key / kTermDepth * padded + i, to_lane_terms(scaled));
        }
    }
}

void round_head(const TextHead& head, float* scratch) {
    const RoundedHead rounded(head, scratch);
    for (int first = 0, span = 0; first < head.key_count; first += kSpanKeys, span++) {
        const int count = head.key_count - first < kSpanKeys ? head.key_count - first : kSpanKeys;
        for (int key = 0; key < count; key += kLanes) {
            const uint8_t* rows[kLanes];
            const int found = point_at(head.keys.data, head.keys.stride, first + key, head.key_count, rows);
            uint32_t* const terms = rounded.keys(span) + key * rounded.key_terms;
            store(rounded.key_scales(span) + key,
                  round_rows(head.keys.type, rows, found, 0, head.keys.size, terms, rounded.key_terms));
        }
        with_type(head.values.type, [&](auto type) {
            round_values<type>(head.values, first, count, rounded.values(span), rounded.value_scales(span));
        });
    }
}

// Up to Width vectors of queries.
template <int Width>
class QueryBlock {
  public:
    QueryBlock(const TextHead& head, const HeadQueries& queries, int first, float* scratch)
        : head_(head),
          queries_(queries),
          rounded_(head, scratch),
          first_(first),
          count_(queries.count - first < kQueries ? queries.count - first : kQueries),
          scores_(rounded_.room),
          sums_(scores_ + kSpanKeys * kQueries),
          terms_(reinterpret_cast<uint32_t*>(sums_ + rounded_.value_size * kQueries)) {}

    void attend() {
        round_queries();
        __builtin_memset(sums_, 0, 4 * rounded_.value_size * kQueries);
        const bool has_sink = queries_.sink > -__FLT_MAX__;
        repeat<Width>([&](int w) {
            peaks_[w] = splat(has_sink ? queries_.sink * kLog2E : -__FLT_MAX__);
            totals_[w] = splat(has_sink ? float(1 << kWeightBits) : 0.0f);
        });
        const auto [any, all] = ranges();
        for (int span = any.begin / kSpanKeys, first; (first = span * kSpanKeys) < any.end; span++) {
            const int keys = any.end - first < kSpanKeys ? any.end - first : kSpanKeys;
            in_even_runs<kTermRows>(keys, [&](int key, auto n) { score<n>(span, key); });
            if (head_.softcap != 0) cap(keys);
            if (!all.is_plain || first < all.begin || first + keys > all.end) add_mask(first, keys);
            weigh(keys);
            in_even_runs<kTermRows>(head_.values.size, [&](int i, auto n) { add_values<n>(span, keys, i); });
        }
        write_out();
    }

  private:
    static constexpr int kQueries = Width * kLanes;

    // The keys that any of the queries sees, and those that all see; counted from the text's first.
    struct Ranges {
        KeyRange any, all;
    };
    Ranges ranges() const {
        KeyRange all = {0, head_.key_count, true}, any = {head_.key_count, 0, false};
        if (!queries_.ranges) return {all, all};
        for (const KeyRange* range = queries_.ranges + first_; range < queries_.ranges + first_ + count_; range++) {
            const int begin = range->begin - head_.first_key, end = range->end - head_.first_key;
            all = {begin > all.begin ? begin : all.begin, end < all.end ? end : all.end,
                   all.is_plain && range->is_plain};
            if (begin < end) any = {begin < any.begin ? begin : any.begin, end > any.end ? end : any.end, false};
        }
        return {any, all};
    }

    void round_queries() {
        uint32_t* const unturned = terms_ + rounded_.key_terms * kQueries;
        for (int w = 0; w < Width; w++) {
            const uint8_t* rows[kLanes];
            const int count =
                point_at(queries_.rows.data, queries_.rows.stride, first_ + w * kLanes, queries_.count, rows);
            scales_[w] = round_rows(Type::F32, rows, count, 0, head_.keys.size, unturned, rounded_.key_terms) *
                         (head_.scale * kLog2E);
            transpose_terms(unturned, rounded_.key_terms, rounded_.key_terms, terms_ + w * kLanes, kQueries);
        }
    }

    template <int N>
    EDGESPEC_LOOP void score(int span, int key) const {
        const LeftTerms keys = {rounded_.keys(span) + key * rounded_.key_terms, size_t(rounded_.key_terms), 1};
        const uint32_t* const key_scales = rounded_.key_scales(span) + key;
        float* const scores = scores_ + key * kQueries;
        const int terms = (head_.keys.size + kTermDepth - 1) / kTermDepth;
        multiply_rows<N, Width>(keys, terms_, terms, [&](int k, int w, Floats dots) {
            store(scores + k * kQueries + w * kLanes, dots * load<float>(key_scales + k) * scales_[w]);
        });
    }

    EDGESPEC_LOOP void cap(int keys) const {
        for (float* score = scores_; score < scores_ + keys * kQueries; score += kLanes)
            store(score, soft_cap(load<Floats>(score), head_.softcap * kLog2E));
    }

    EDGESPEC_LOOP void add_mask(int first, int keys) const {
        const Floats slope = splat(queries_.slope * kLog2E);
        for (int query = 0; query < count_; query += kLanes) {
            const uint8_t* rows[kLanes];
            const int count = point_at(queries_.mask + 2 * (head_.first_key + first), queries_.mask_stride,
                                       first_ + query, queries_.count, rows);
            for (int key = 0; key < keys; key += kLanes) {
                Floats square[kLanes];
                for (int q = 0; q < kLanes; q++) square[q] = read_floats<Type::F16>(rows[q < count ? q : 0], key, keys);
                transpose(square);
                for (int k = 0; k < kLanes && key + k < keys; k++) {
                    float* const score = scores_ + (key + k) * kQueries + query;
                    store(score, fma(square[k], slope, load<Floats>(score)));
                }
            }
        }
    }

    // The weights' terms take the place of the scores.
    EDGESPEC_LOOP void weigh(int keys) {
        float* const scores = scores_;
        for (; keys % kTermDepth != 0; keys++)
            repeat<Width>([&](int w) { store(scores + keys * kQueries + w * kLanes, splat(-__builtin_inff())); });
        Floats peaks[Width];
        TermSums sums[Width] = {};
        repeat<Width>([&](int w) { peaks[w] = splat(-__FLT_MAX__); });
        for (const float* row = scores; row < scores + keys * kQueries; row += kQueries)
            repeat<Width>([&](int w) { peaks[w] = max(peaks[w], load<Floats>(row + w * kLanes)); });

        Floats ones[kTermDepth];
        repeat<kTermDepth>([&](int k) { ones[k] = splat(1.0f); });
        for (int term = 0; term < keys / kTermDepth; term++) {
            repeat<Width>([&](int w) {
                Floats weights[kTermDepth];
                repeat<kTermDepth>([&](int k) {
                    weights[k] =
                        weight_of(load<Floats>(scores + (term * kTermDepth + k) * kQueries + w * kLanes) - peaks[w]);
                });
                const Words terms = to_lane_terms(weights);
                sums[w] = add_terms(sums[w], terms, to_lane_terms(ones));
                store(scores + term * kQueries + w * kLanes, terms);
            });
        }
        repeat<Width>([&](int w) {
            const Floats peak = max(peaks_[w], peaks[w]);
            shrinks_[w] = exp_negative((peaks_[w] - peak) * kLn2), shares_[w] = exp_negative((peaks[w] - peak) * kLn2);
            totals_[w] = fma(__builtin_convertvector(sums[w], Floats), shares_[w], totals_[w] * shrinks_[w]);
            peaks_[w] = peak;
        });
    }

    // In N dimensions from the i-th on.
    template <int N>
    EDGESPEC_LOOP void add_values(int span, int keys, int i) const {
        const LeftTerms values = {rounded_.values(span) + i, 1, size_t(rounded_.value_size)};
        const uint32_t *const weights = reinterpret_cast<uint32_t*>(scores_), *const scales =
                                                                                  rounded_.value_scales(span) + i;
        float* const sums = sums_ + i * kQueries;
        multiply_rows<N, Width>(values, weights, (keys + kTermDepth - 1) / kTermDepth, [&](int d, int w, Floats dots) {
            float* const sum = sums + d * kQueries + w * kLanes;
            store(sum, fma(dots * load<float>(scales + d), shares_[w], load<Floats>(sum) * shrinks_[w]));
        });
    }

    EDGESPEC_LOOP void write_out() const {
        const int size = head_.values.size;
        for (int query = 0; query < count_; query += kLanes) {
            const Floats total = totals_[query / kLanes], inverse = total == 0 ? Floats{} : 1 / total;
            for (int i = 0; i < size; i += kLanes) {
                Floats square[kLanes];
                repeat<kLanes>([&](int d) { square[d] = load<Floats>(sums_ + (i + d) * kQueries + query) * inverse; });
                transpose(square);
                for (int q = 0; q < kLanes && query + q < count_; q++) {
                    float* const out = queries_.out + (first_ + query + q) * queries_.out_stride + i;
                    if (i + kLanes <= size)
                        store(out, square[q]);
                    else
                        __builtin_memcpy(out, square + q, 4 * (size - i));
                }
            }
        }
    }

    const TextHead& head_;
    const HeadQueries& queries_;
    const RoundedHead rounded_;
    const int first_, count_;
    float *const scores_, *const sums_;  // [key][query] and [dimension][query]
    uint32_t* const terms_;              // of the queries
    Floats scales_[Width], peaks_[Width], totals_[Width], shrinks_[Width], shares_[Width];
};

void attend_in_text(const TextHead& head, const HeadQueries& queries, float* scratch) {
    in_even_runs<kTermVectors>((queries.count + kLanes - 1) / kLanes, [&](int vector, auto width) {
        QueryBlock<width>(head, queries, vector * kLanes, scratch).attend();
    });
}

}  // namespace
}  // namespace edgespec

#include "compute/cell_jobs.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <functional>

#include "compute/attention_job.h"

namespace edgespec {
namespace {

constexpr float kWeightUnits = 1ull << 40;  // that a weight of 1 adds to a total

// A number that is larger for a better cell. Unlike floats, these have an order even among NaNs.
uint64_t rank_of(float score, int32_t position) {
    uint32_t bits;
    std::memcpy(&bits, &score, sizeof bits);
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position);
}

// A mask holds zero, a whole distance or -infinity, so there are no subnormal numbers to convert.
float from_mask(uint16_t half) {
    if (half == kHiddenHalf) return -INFINITY;
    const uint32_t bits = half & 0x7fff ? uint32_t(half >> 15) << 31 | ((half & 0x7fffu) + (112 << 10)) << 13 : 0;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace

TopCellsJob::TopCellsJob(Rows<const float> scores, int cells, const int32_t* positions, Rows<int32_t> out, int chosen,
                         int threads)
    : scores_(scores), positions_(positions), out_(out), cells_(cells), chosen_(chosen) {
    items = int(std::min<int64_t>(scores.size(), threads));
}

void TopCellsJob::run(int item, float* scratch) const {
    uint64_t* const ranks = reinterpret_cast<uint64_t*>(scratch);
    for (int64_t row = item; row < scores_.size(); row += items) {
        const auto rank = [&, scores = scores_.row(row)](int cell) { return rank_of(scores[cell], positions_[cell]); };
        for (int cell = 0; cell < cells_; cell++) ranks[cell] = rank(cell);
        std::nth_element(ranks, ranks + chosen_ - 1, ranks + cells_, std::greater<>());
        // Only cells that the query does not see can have the same rank.
        const uint64_t last = ranks[chosen_ - 1];
        int ties = int(std::count(ranks, ranks + chosen_, last));
        int32_t* out = out_.row(row);
        for (int cell = 0; cell < cells_; cell++) {
            if (rank(cell) > last || (rank(cell) == last && ties-- > 0)) *out++ = cell;
        }
    }
}

SoftMaxJob::SoftMaxJob(const SoftMax& soft_max, int threads) : soft_max_(soft_max) {
    items = int(std::min<int64_t>(soft_max.out.size(), threads));
}

void SoftMaxJob::run(int item, float*) const {
    const int64_t queries = soft_max_.out.counts[0];
    for (int64_t row = item; row < soft_max_.out.size(); row += items) run_row(int(row % queries), int(row / queries));
}

// The total is an integer, which has no order.
void SoftMaxJob::run_row(int query, int head) const {
    const auto& [all_scores, all_out, cells, masks, is_wide, scale, max_bias, sinks] = soft_max_;
    const float* const scores = all_scores.at(query, head, 0);
    const void* const mask = masks.at(query, 0, 0);
    float* const out = all_out.at(query, head, 0);
    const float slope = alibi_slope(max_bias, head, int(all_out.counts[1])), sink = sinks ? sinks[head] : -INFINITY;
    float peak = std::max(sink, -FLT_MAX);
    for (int cell = 0; cell < cells; cell++) {
        const float bias =
            is_wide ? static_cast<const float*>(mask)[cell] : from_mask(static_cast<const uint16_t*>(mask)[cell]);
        out[cell] = bias == -INFINITY ? bias : scores[cell] * scale + bias * slope;
        peak = std::max(peak, out[cell]);
    }
    const auto units_of = [](float weight) { return weight > 0 ? uint64_t(weight * kWeightUnits) : 0; };
    uint64_t units = units_of(std::exp(sink - peak));
    for (int cell = 0; cell < cells; cell++) {
        out[cell] = out[cell] < peak - 60 ? 0 : std::exp(out[cell] - peak);  // which keeps subnormals away
        units += units_of(out[cell]);
    }
    const float inverse = units ? kWeightUnits / float(units) : 0;
    for (int cell = 0; cell < cells; cell++) out[cell] *= inverse;
}

RoundCellsJob::RoundCellsJob(const Isa& isa, Rows<const float> rows, const int64_t* cells, Rows<int16_t> cache,
                             int width, int size, int threads)
    : isa_(isa), rows_(rows), cells_(cells), cache_(cache), width_(width), size_(size) {
    items = rows.size() == 1 || rows.size() * width <= kSoloFloats ? 1 : threads;
}

void RoundCellsJob::run(int item, float* scratch) const {
    for (int64_t token = rows_.size() * item / items; token < rows_.size() * (item + 1) / items; token++) {
        const float* row = rows_.at(token, 0, 0);
        int16_t* cell = cache_.at(cells_[token], 0, 0);
        for (int first = 0; first < width_; first += size_) isa_.round_cell(row + first, size_, cell + first, scratch);
    }
}

}  // namespace edgespec

#include "compute/norm_job.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace edgespec {
namespace {

typedef float Four __attribute__((vector_size(16)));
constexpr int kSums = 8;  // vectors, which hide the time that an addition takes

float sum_of_squares(const float* row, int64_t columns) {
    Four sums[kSums] = {};
    int64_t i = 0;
    for (; i + 4 * kSums <= columns; i += 4 * kSums) {
        for (int s = 0; s < kSums; s++) {
            Four four;
            std::memcpy(&four, row + i + 4 * s, sizeof four);
            sums[s] += four * four;
        }
    }
    const Four all = std::accumulate(sums, sums + kSums, Four{});
    return std::inner_product(row + i, row + columns, row + i, all[0] + all[1] + all[2] + all[3]);
}

}  // namespace

RmsNormJob::RmsNormJob(const RmsNorm& norm, int threads) : norm_(norm) {
    items = norm.out.size() == 1 || norm.out.size() * norm.columns <= kSoloFloats ? 1 : threads;
}

void RmsNormJob::run(int item, float*) const {
    const auto& [inputs, outs, columns, epsilon, weights] = norm_;
    for (int64_t row = outs.size() * item / items; row < outs.size() * (item + 1) / items; row++) {
        const float *input = inputs.row(row),
                    factor = 1 / std::sqrt(sum_of_squares(input, columns) / columns + epsilon);
        if (weights)
            std::transform(input, input + columns, weights, outs.row(row),
                           [=](float x, float w) { return x * factor * w; });
        else
            std::transform(input, input + columns, outs.row(row), [=](float x) { return x * factor; });
    }
}

}  // namespace edgespec

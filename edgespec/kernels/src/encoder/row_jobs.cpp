#include "encoder/row_jobs.h"

namespace edgespec {
namespace {

constexpr int kItemsPerThread = 4;

}  // namespace

RowStepsJob::RowStepsJob(const Isa& isa, std::vector<RowStep> steps, int threads)
    : isa_(isa), steps_(std::move(steps)) {
    const int64_t rows = steps_[0].out.size(),
                  pieces = std::min(rows, divide_up(rows * steps_[0].columns, kSoloFloats));
    items = int(std::min<int64_t>(pieces, kItemsPerThread * threads));
    // Keys and values come with their heads and tokens swapped. They are read in the order of their memory.
    if (steps_[0].input.strides[0] <= steps_[0].input.strides[1]) return;
    const auto turn = [](auto& rows) {
        std::swap(rows.counts[0], rows.counts[1]), std::swap(rows.strides[0], rows.strides[1]);
    };
    for (RowStep& step : steps_) turn(step.input), turn(step.other), turn(step.out);
}

void RowStepsJob::run(int item, float*) const {
    const int64_t *const counts = steps_[0].out.counts, rows = steps_[0].out.size(), first = rows * item / items;
    int64_t i = first % counts[0], j = first / counts[0] % counts[1], k = first / counts[0] / counts[1];
    for (int64_t left = rows * (item + 1) / items - first; left > 0; left--) {
        for (const auto& [operation, input, other, out, columns, epsilon] : steps_) {
            isa_.encoder->row_functions[int(operation)](input.at(i, j, k), other.data ? other.at(i, j, k) : nullptr,
                                                        out.at(i, j, k), columns, epsilon);
        }
        if (++i == counts[0]) i = 0, j++;
        if (j == counts[1]) j = 0, k++;
    }
}

PadJob::PadJob(Rows<const uint8_t> input, size_t size, void* out, int64_t count, int threads)
    : input_(input), size_(size), out_(static_cast<uint8_t*>(out)), count_(count) {
    items = threads;
}

void PadJob::run(int item, float*) const {
    for (int64_t row = count_ * item / items; row < count_ * (item + 1) / items; row++) {
        if (row < input_.size())
            std::copy_n(input_.row(row), size_, out_ + row * size_);
        else
            std::fill_n(out_ + row * size_, size_, 0);
    }
}

}  // namespace edgespec

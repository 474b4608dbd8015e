// Small operations on rows. A wide pass does not fit in the cache, so each row takes several steps while it is there.
#pragma once

#include "compute/jobs.h"
#include "encoder/kernels.h"

namespace edgespec {

// All have the counts of `out`. A row that serves many has strides of 0.
struct RowStep {
    RowOperation operation;
    Rows<const float> input, other;  // the other's data may be null
    Rows<uint8_t> out;
    int64_t columns;
    float epsilon;
};

class RowStepsJob : public Job {
  public:
    // The steps have equally many rows, and none touches what another writes, except in the same row.
    RowStepsJob(const Isa& isa, std::vector<RowStep> steps, int threads);
    void run(int item, float* scratch) const override;

  private:
    const Isa& isa_;
    std::vector<RowStep> steps_;
};

// Copies rows of `size` bytes one after the other, and then writes rows of zeros until there are `count`.
class PadJob : public Job {
  public:
    PadJob(Rows<const uint8_t> input, size_t size, void* out, int64_t count, int threads);
    void run(int item, float* scratch) const override;

  private:
    Rows<const uint8_t> input_;
    size_t size_;
    uint8_t* out_;
    int64_t count_;
};

}  // namespace edgespec

// Products with matrices of floats, cut into runs of rows.
#pragma once

#include "compute/experts.h"

namespace edgespec {

struct FloatProduct {
    FloatMatrix matrix;
    Rows<const uint8_t> slices;  // the rows of all matrices of that shape: [row][slice][slice]
    Rows<const float> input;
    Rows<float> out;
};

// Input and output are [token][slice][slice]. Neighbouring slices share a matrix if there are fewer of those.
class FloatJob : public Job {
  public:
    FloatJob(const Isa& isa, const FloatProduct& product, int threads);
    void run(int item, float* scratch) const override;
    bool has_weights() const override { return true; }
    Weights first_weights(int thread, int threads) const override;

  private:
    const Isa& isa_;
    FloatProduct product_;
    int64_t rows_per_item_, parts_;  // of one slice
};

// Each slice is an expert, and the output has a row for each choice.
class FloatExpertsJob : public Job {
  public:
    FloatExpertsJob(const Isa& isa, const FloatProduct& product, const RouteJob& routing, int threads);
    void run(int item, float* scratch) const override;
    int items_in_this_pass() const override { return int(routing_.routes().size() * parts_); }
    bool has_weights() const override { return true; }

  private:
    const Isa& isa_;
    FloatProduct product_;
    const RouteJob& routing_;
    int64_t rows_per_item_, parts_;  // of one expert
};

}  // namespace edgespec

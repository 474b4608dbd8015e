// A packed matrix with a slice for each head, as latent attention has. Slices are stored as experts are.
//
//   input     head 0: | token 0 | token 1 |    head 1: | token 0 | token 1 |
//   matrix    slice 0: | tile | tile | ...     slice 1: | tile | tile | ...
//
// A slice is small, and no other reads its input. So an item quantises its own, and no barrier comes in between.
#pragma once

#include "compute/jobs.h"

namespace edgespec {

// Input and output are [token][head][group of heads]. Neighbouring heads share a slice if there are fewer of those.
class SlicesJob : public Job {
  public:
    SlicesJob(const Isa& isa, const PackedMatrix& matrix, Rows<const float> input, Rows<float> out, int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override;
    bool has_weights() const override { return true; }
    Weights first_weights(int thread, int threads) const override;

  private:
    int64_t head_of(int item) const { return item / parts_ % input_.counts[1]; }
    // Of the slice that an item has a part of.
    int64_t first_tile(int item) const { return head_of(item) * matrix_.experts / input_.counts[1] * matrix_.tiles; }
    int64_t part_begin(int64_t part) const { return matrix_.tiles * part / parts_; }

    const Isa& isa_;
    PackedMatrix matrix_;
    Rows<const float> input_;
    Rows<float> out_;
    int64_t parts_;  // of each head's tiles
};

}  // namespace edgespec

// Operations on rows that have a score for each cell of the KV cache. Their results do not depend on where cells lie.
//
//   scores      | 0.5 | hidden | 0.9 | 0.5 |
//   positions   |  2  |        |  0  |  1  |        the best two are cells 2 and 3
#pragma once

#include "compute/jobs.h"

namespace edgespec {

// For sparse attention: the cells with the best scores, in no order. Of two that tie, the earlier in the text wins.
class TopCellsJob : public Job {
  public:
    TopCellsJob(Rows<const float> scores, int cells, const int32_t* positions, Rows<int32_t> out, int chosen,
                int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override { return 2 * size_t(cells_); }

  private:
    Rows<const float> scores_;
    const int32_t* positions_;
    Rows<int32_t> out_;
    int cells_, chosen_;
};

// The softmax of attention that llama.cpp builds from separate nodes. Scores and output are [query][head].
struct SoftMax {
    Rows<const float> scores;
    Rows<float> out;
    int cells;
    Rows<const uint8_t> mask;  // [query]
    bool has_wide_mask;        // of F32, and not F16
    float scale, max_bias;
    const float* sinks;  // one for each head, or null
};

class SoftMaxJob : public Job {
  public:
    SoftMaxJob(const SoftMax& soft_max, int threads);
    void run(int item, float* scratch) const override;

  private:
    void run_row(int query, int head) const;

    SoftMax soft_max_;
};

// Writes the keys or the values of a pass's tokens into their cells, with each head rounded.
class RoundCellsJob : public Job {
  public:
    // A row has `width` numbers, in heads of `size`.
    RoundCellsJob(const Isa& isa, Rows<const float> rows, const int64_t* cells, Rows<int16_t> cache, int width,
                  int size, int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override { return 2 * (size_ + kColumnPadding); }

  private:
    const Isa& isa_;
    Rows<const float> rows_;
    const int64_t* cells_;
    Rows<int16_t> cache_;
    int width_, size_;
};

}  // namespace edgespec

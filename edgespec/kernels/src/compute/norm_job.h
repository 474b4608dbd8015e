// The RMS norm of rows, times a weight for each column. ggml's own adds the squares one by one, as doubles.
#pragma once

#include "compute/jobs.h"

namespace edgespec {

struct RmsNorm {
    Rows<const float> input;
    Rows<float> out;
    int64_t columns;
    float epsilon;
    const float* weights;  // or null
};

class RmsNormJob : public Job {
  public:
    RmsNormJob(const RmsNorm& norm, int threads);
    void run(int item, float* scratch) const override;

  private:
    RmsNorm norm_;
};

}  // namespace edgespec

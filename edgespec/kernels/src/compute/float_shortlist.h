// A draft's output matrix, where that is not packed. As in ShortlistJob, only the wanted groups of rows are computed.
//
//     matrix   [group][kShortlistGroup rows][columns]
//     wanted   [group]
//     out      [token][group][kShortlistGroup rows], with -infinity in the other groups
#pragma once

#include "compute/float_jobs.h"

namespace edgespec {

class FloatShortlistJob : public Job {
  public:
    FloatShortlistJob(const Isa& isa, const FloatProduct& product, const uint8_t* wanted, int threads);
    void run(int item, float* scratch) const override;

  private:
    const Isa& isa_;
    FloatProduct product_;
    const uint8_t* wanted_;  // may change between passes
};

}  // namespace edgespec

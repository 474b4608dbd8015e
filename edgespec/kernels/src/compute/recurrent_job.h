// A recurrent layer's part of a pass, cut into one item for each head of each text.
#pragma once

#include "compute/jobs.h"

namespace edgespec {

// One text's part of a pass. Python mirrors it in recurrent.py.
struct StateRun {
    float* state;  // of all layers
    const StateStep* steps;
    int count;
};

// All that replaying a layer's log takes.
struct RecurrentLayer {
    Recurrence kind;
    int heads, keys, values, decays;
    const float* weights;
    size_t offset;  // of its part of a text's state
    float* log;     // [entry][head]

    size_t state_floats() const { return size_t(heads) * keys * values; }
    size_t entry_floats() const { return size_t(heads) * logged_floats(kind, keys, values, decays); }
    RecurrentHead head(int number, float* state) const;
};

// Where a pass has each head's vectors. Head h uses the vector h / repeat % count.
template <class T>
struct HeadVectors {
    T* first = nullptr;
    ptrdiff_t row_stride = 0, head_stride = 0;  // in floats
    int count = 1, repeat = 1;

    Series<T> of(int head) const { return {first + head / repeat % count * head_stride, row_stride}; }
};

struct RecurrentInputs {
    HeadVectors<const float> query, key, value, gate, rate, probe;
    HeadVectors<float> out;
};

// For a layer whose channels do not form heads: how many of them to treat as one.
int channels_per_head(int64_t channels);

class RecurrentJob : public Job {
  public:
    // `runs` may change between passes.
    RecurrentJob(const Isa& isa, const RecurrentLayer& layer, const RecurrentInputs& inputs,
                 const std::vector<StateRun>& runs, int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override { return recurrent_scratch(layer_.keys); }
    int items_in_this_pass() const override { return int(runs_.size()) * layer_.heads; }

  private:
    const Isa& isa_;
    RecurrentLayer layer_;
    RecurrentInputs inputs_;
    const std::vector<StateRun>& runs_;
};

// Runs steps that only replay, outside a pass.
void replay(const Isa& isa, const RecurrentLayer& layer, const StateRun& run);

}  // namespace edgespec

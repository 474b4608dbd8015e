// The recurrent layers of one context, when their states are ours and not llama.cpp's.
//
// llama.cpp builds its graph as if the pass were one text, with one state that it gathers, changes and writes back.
// The nodes that only move that state are dropped, and those that compute with it become jobs that follow `runs`.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "compute/recurrent_job.h"
#include "compute/schedule.h"
#include "ggml/ggml_abi.h"

namespace edgespec {

class States {
  public:
    States(const Isa& isa, abi::RecurrentMemory& stock);

    // Before a graph is given memory: has each convolution keep its tokens' inputs alive, to read them where they are.
    static void keep_inputs(abi::Graph& graph);

    // Whether a node reads or writes what llama.cpp takes for a state. ggml must not run such a node.
    static bool is_involved(const abi::Tensor* node);

    struct Work {
        std::unique_ptr<Job> job;  // null for a node that only moves a state, and for one that we do not know
        Access access;
    };
    Work translate(const abi::Tensor* node, int threads);

    // These are known once a graph has been translated.
    bool knows_all() const { return knows_all_; }
    size_t state_floats() const { return state_floats_; }
    size_t log_floats() const { return log_floats_; }

    void replay(const StateRun& run) const;

    std::vector<StateRun> runs;  // of the next pass. With none, its graph is only translated

  private:
    struct Layer : RecurrentLayer {
        std::unique_ptr<float[]> memory;  // of its log
    };

    const RecurrentLayer& place(RecurrentLayer layer, const abi::Tensor* state);

    const Isa& isa_;
    // By llama.cpp's tensor, the offset in it, and the kind and keys: several layers may read one of its states.
    std::map<std::tuple<const abi::Tensor*, size_t, Recurrence, int>, Layer> layers_;
    size_t state_floats_ = 0, log_floats_ = 0;
    bool knows_all_ = true;
};

}  // namespace edgespec

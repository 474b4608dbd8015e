#include "compute/recurrent_job.h"

namespace edgespec {
namespace {

constexpr int kLineFloats = 16;
constexpr int kNarrowRun = 16;  // steps

void fetch(const float* first, size_t count) {
    for (size_t i = 0; i < count; i += kLineFloats) __builtin_prefetch(first + i, 0, 2);
}

// What a head reads beside its state is too short for the CPU to foresee, and the weights have pushed it out of the
// caches since the last pass. A long run takes long enough not to notice.
void fetch_small_parts(const RecurrentLayer& layer, const RecurrentHead& head, const StateRun& run) {
    if (run.count > kNarrowRun) return;
    if (layer.kind == Recurrence::Convolution) {
        fetch(head.weights, head.values * (head.keys + 1));
        fetch(head.state, head.values * head.keys);
    }
    for (const StateStep* step = run.steps; step < run.steps + run.count; step++) {
        if (step->entry != kNone)
            fetch(head.log.first + step->entry * head.log.stride, layer.entry_floats() / layer.heads);
    }
}

}  // namespace

RecurrentHead RecurrentLayer::head(int number, float* state) const {
    RecurrentHead head = {};
    head.keys = keys;
    head.values = values;
    head.decays = decays;
    const int weights_per_head[kRecurrenceCount] = {values * (keys + 1), 0, decays, values * keys, 0, 0, keys, 0};
    head.weights = weights + size_t(number) * weights_per_head[int(kind)];
    head.log = {log + number * (entry_floats() / heads), ptrdiff_t(entry_floats())};
    head.state = state + offset + number * (state_floats() / heads);
    return head;
}

int channels_per_head(int64_t channels) {
    int count = 4 * kMaxStateColumns;
    while (channels % count != 0 && count > kStateMultiple) count -= kStateMultiple;
    return count;
}

RecurrentJob::RecurrentJob(const Isa& isa, const RecurrentLayer& layer, const RecurrentInputs& inputs,
                           const std::vector<StateRun>& runs, int threads)
    : isa_(isa), layer_(layer), inputs_(inputs), runs_(runs) {
    items = threads;
}

// The texts are interleaved, so that each thread starts with a like share of a long one.
void RecurrentJob::run(int item, float* scratch) const {
    const StateRun& run = runs_[item % runs_.size()];
    const int number = int(item / runs_.size());
    RecurrentHead head = layer_.head(number, run.state);
    head.query = inputs_.query.of(number);
    head.key = inputs_.key.of(number);
    head.value = inputs_.value.of(number);
    head.gate = inputs_.gate.of(number);
    head.rate = inputs_.rate.of(number);
    head.probe = inputs_.probe.of(number);
    head.out = inputs_.out.of(number);
    if (number + 1 < layer_.heads) fetch_small_parts(layer_, layer_.head(number + 1, run.state), run);
    isa_.recur[int(layer_.kind)](head, run.steps, run.count, scratch);
}

void replay(const Isa& isa, const RecurrentLayer& layer, const StateRun& run) {
    std::vector<float> scratch(recurrent_scratch(layer.keys));
    for (int number = 0; number < layer.heads; number++)
        isa.recur[int(layer.kind)](layer.head(number, run.state), run.steps, run.count, scratch.data());
}

}  // namespace edgespec

// What the recurrent kernels are given. Each kind of layer is cut into heads, and a head's state is a matrix of
// keys x values that each token changes by a small update:
//
//   Convolution   the rows are the last inputs, oldest first; a token pushes its own in
//   Delay         the same, but it answers with the oldest input, and has no weights
//   DeltaNet      state = decay * state + key x delta,   delta = rate * (value - key . (decay * state))
//   Mamba2        state = decay * state + key x delta,   delta = rate * value,   decay = exp(rate * weight)
//   Mamba         the same, but each column has a rate and weights of its own
//   GatedLinear   state = decay * state + key x value
//   Rwkv6         the same, but it answers from the state before the token, plus weight * key x value
//   Rwkv7         state = decay * state + key x value + rate x (probe . state)
//
// From DeltaNet on, they answer query . state. A state cannot be cut back, so a guess leaves it as it is and writes its
// update to a log. A later pass replays the updates of the guesses that were kept, with the same arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgespec {

enum class Recurrence { Convolution, DeltaNet, Mamba2, Mamba, Delay, GatedLinear, Rwkv6, Rwkv7 };
constexpr int kRecurrenceCount = 8;

constexpr int kLogEntries = 96;       // that all texts share
constexpr int kStateCopies = 8;       // that a tree needs at once: fewer than it takes halvings to reach a leaf
constexpr int kStateMultiple = 16;    // of values, and of keys in DeltaNet and Mamba2
constexpr int kMaxStateColumns = 64;  // that are worked on at a time
constexpr int kNone = -1;

// One token's effect. Copy 0 is the text's own state; the others last for one pass, and only a few columns at a time.
struct StateStep {
    int32_t row;    // of the pass, for a token that gets an output. kNone replays an update from the log
    int32_t entry;  // of the log: to replay, or to write; kNone for a token that will never be taken back
    int32_t from;
    int32_t to;  // kNone if no token follows this one
};

// A vector for each row of a pass, or for each entry of the log.
template <class T>
struct Series {
    T* first;
    ptrdiff_t stride;
};

struct RecurrentHead {
    int keys, values;
    int decays;  // that a token has: 1, or one for each key
    // DeltaNet's gate is the decay's logarithm; any other is the decay. The Mambas' rate is before its softplus.
    Series<const float> query, key, value, gate, rate, probe;
    const float* weights;  // Convolution: [value][keys + 1]; Mamba2: [decays]; Mamba: [value][keys]; Rwkv6: [keys]
    Series<float> out, log;
    float* state;  // [block of columns][key][column]
};

// Floats that one head writes to an entry of the log.
constexpr int logged_floats(Recurrence kind, int keys, int values, int decays) {
    if (kind == Recurrence::Convolution || kind == Recurrence::Delay) return values;
    if (kind == Recurrence::Rwkv7) return 2 * values + 3 * keys;
    return values + keys + (kind == Recurrence::Mamba ? values : decays);
}

// For the copies of a block, its weights, and three vectors of keys.
constexpr size_t recurrent_scratch(int keys) { return size_t(kStateCopies + 2) * (keys + 1) * kMaxStateColumns; }

using Recur = void (*)(const RecurrentHead& head, const StateStep* steps, int count, float* scratch);

}  // namespace edgespec

// The recurrent layers of recurrence.h. The columns of a state do not affect each other, so each block of up to four
// vectors goes through all of a pass's steps while it is in the first-level cache:
//
//   state   | block 0: key 0: 4 vectors | key 1: 4 vectors | ... | block 1: ...
//
// A step reads one copy of the block and writes another, so a branch of a tree costs no copying. Sums run down the keys
// within one lane. So a token's result depends on the tokens before it alone, and not on which pass they were in.
#pragma once

#include "compute/exponential.h"

namespace edgespec {
namespace {

constexpr int kBlockVectors = 4;
constexpr int kLineFloats = 16;

template <class T>
inline T* at(const Series<T>& series, int index) {
    return series.first + index * series.stride;
}

inline float softplus(float x) { return x > 20.0f ? x : __builtin_logf(1.0f + __builtin_expf(x)); }

inline void copy_floats(float* to, const float* from, int count) { __builtin_memcpy(to, from, count * sizeof(float)); }

// A pass's rows lie too far apart for the CPU to foresee them.
inline void prefetch_next(const Series<const float>& series, int row, int first, int count) {
    for (int i = first; i < first + count; i += kLineFloats)
        prefetch<3>(at(series, row), (series.stride + i) * sizeof(float));
}

// Some columns of a head.
struct Block {
    const RecurrentHead& head;
    int column;
    float* scratch;
};

// Fetches one step's share of the next block, so that the memory is busy through all the steps.
struct Ahead {
    const float* next;
    ptrdiff_t offset, pace;  // in bytes

    // For each vector that the step reads.
    void fetch(int vector) {
        if (vector * kLanes % kLineFloats != 0) return;
        prefetch<2>(next, offset);
        offset += pace;
    }
};

// What one step does to a block.
struct Move {
    int row;
    float* entry;  // null if there is none, and so is `to`
    const float* from;
    float* to;
    Ahead ahead;
};

// Lays the weights of a block's columns out as its state is.
template <int N>
inline void transpose_weights(const Block& block, int count) {
    const float* weights = block.head.weights + block.column * count;
    for (int i = 0; i < count; i++)
        repeat<N * kLanes>([&](int j) { block.scratch[i * N * kLanes + j] = weights[j * count + i]; });
}

// An entry of the log is | input |.
template <int N>
struct Convolution : Block {
    void begin() const { transpose_weights<N>(*this, head.keys + 1); }

    void step(const Move& move) const {
        const int keys = head.keys, width = N * kLanes;
        const float* input = (move.row == kNone ? move.entry : at(head.value, move.row)) + column;
        const float *const from = move.from, *const weights = scratch;
        float* const to = move.to;
        Floats sums[N] = {};
        for (int i = 0; i <= keys; i++) {
            const float* taps = i < keys ? from + i * width : input;
            repeat<N>([&](int n) {
                const Floats tap = load<Floats>(taps + n * kLanes);
                sums[n] = fma(tap, load<Floats>(weights + i * width + n * kLanes), sums[n]);
                if (to && i > 0) store(to + (i - 1) * width + n * kLanes, tap);
            });
        }
        if (move.row == kNone) return;
        prefetch_next(head.value, move.row + 3, column, width);
        float* const out = at(head.out, move.row) + column;
        repeat<N>([&](int n) { store(out + n * kLanes, sums[n]); });
        if (move.entry) copy_floats(move.entry + column, input, width);
    }
};

// An entry of the log is | input |. With no keys, it answers with the token's own input.
template <int N>
struct Delay : Block {
    void begin() const {}

    void step(const Move& move) const {
        const int keys = head.keys, width = N * kLanes;
        const float* input = (move.row == kNone ? move.entry : at(head.value, move.row)) + column;
        if (move.row != kNone) {
            copy_floats(at(head.out, move.row) + column, keys ? move.from : input, width);
            if (move.entry) copy_floats(move.entry + column, input, width);
        }
        if (!move.to || !keys) return;
        __builtin_memmove(move.to, move.from + width, (keys - 1) * width * sizeof(float));
        copy_floats(move.to + (keys - 1) * width, input, width);
    }
};

// The two layers whose decay belongs to a key. An entry of the log is | delta | key | logarithms of the decays |.
template <int N>
struct RankOne : Block {
    void begin() const {}

    // For each key.
    const float* decays_of(const float* logarithms, float factor) const {
        const Floats common = exp_negative(splat(logarithms[0] * factor));
        for (int i = 0; i < head.keys; i += kLanes)
            store(scratch + i, head.decays == 1 ? common : exp_negative(load<Floats>(logarithms + i) * factor));
        return scratch;
    }

    // Calls visit(key, vector, its new value) for the whole block.
    template <class Visit>
    void sweep(const Move& move, const float* decays, const float* key, const Floats (&delta)[N], Visit visit) const {
        const float* from = move.from;
        Ahead ahead = move.ahead;
        for (int i = 0, keys = head.keys; i < keys; i++) {
            const Floats decay = splat(decays[i]), factor = splat(key[i]);
            repeat<N>([&](int n) {
                const int index = (i * N + n) * kLanes;
                ahead.fetch(n);
                visit(i, n, fma(factor, delta[n], load<Floats>(from + index) * decay));
            });
        }
    }

    void update(const Move& move, const float* decays, const float* key, const Floats (&delta)[N]) const {
        float* const to = move.to;
        sweep(move, decays, key, delta, [&](int i, int n, Floats value) { store(to + (i * N + n) * kLanes, value); });
    }

    void replay(const Move& move) const {
        const float* key = move.entry + head.values;
        Floats delta[N];
        repeat<N>([&](int n) { delta[n] = load<Floats>(move.entry + column + n * kLanes); });
        update(move, decays_of(key + head.keys, 1.0f), key, delta);
    }

    void log(const Move& move, const Floats (&delta)[N], const float* logarithms, float factor) const {
        repeat<N>([&](int n) { store(move.entry + column + n * kLanes, delta[n]); });
        if (column > 0) return;
        copy_floats(move.entry + head.values, at(head.key, move.row), head.keys);
        for (int i = 0; i < head.decays; i++) move.entry[head.values + head.keys + i] = logarithms[i] * factor;
    }
};

// Its output is found without the new state, which a leaf of a tree therefore never needs.
template <int N>
struct DeltaNet : RankOne<N> {
    void step(const Move& move) const {
        if (move.row == kNone) return this->replay(move);
        const RecurrentHead& head = this->head;
        const int keys = head.keys, column = this->column;
        const float *key = at(head.key, move.row), *query = at(head.query, move.row);
        const float *gate = at(head.gate, move.row), *decays = this->decays_of(gate, 1.0f);
        prefetch_next(head.key, move.row, 0, keys);
        prefetch_next(head.query, move.row, 0, keys);
        prefetch_next(head.value, move.row, column, N * kLanes);

        float *decayed_key = this->scratch + keys, *decayed_query = decayed_key + keys;
        Floats products = {};
        for (int i = 0; i < keys; i += kLanes) {
            const Floats decay = load<Floats>(decays + i), k = load<Floats>(key + i), q = load<Floats>(query + i);
            store(decayed_key + i, k * decay);
            store(decayed_query + i, q * decay);
            products = fma(k, q, products);
        }
        float overlap = 0;
        repeat<kLanes>([&](int lane) { overlap += products[lane]; });

        Floats recalled[N] = {}, answer[N] = {}, delta[N];
        Ahead ahead = move.ahead;
        for (int i = 0; i < keys; i++) {
            const Floats k = splat(decayed_key[i]), q = splat(decayed_query[i]);
            repeat<N>([&](int n) {
                ahead.fetch(n);
                const Floats state = in_register(load<Floats>(move.from + (i * N + n) * kLanes));
                recalled[n] = fma(state, k, recalled[n]);
                answer[n] = fma(state, q, answer[n]);
            });
        }
        const float rate = *at(head.rate, move.row), scale = 1.0f / __builtin_sqrtf(float(head.values));
        repeat<N>([&](int n) {
            delta[n] = (load<Floats>(at(head.value, move.row) + column + n * kLanes) - recalled[n]) * rate;
            store(at(head.out, move.row) + column + n * kLanes, fma(delta[n], splat(overlap), answer[n]) * scale);
        });
        if (move.entry) this->log(move, delta, gate, 1.0f);
        if (move.to) this->update(move, decays, key, delta);
    }
};

template <int N>
struct Mamba2 : RankOne<N> {
    void step(const Move& move) const {
        if (move.row == kNone) return this->replay(move);
        const RecurrentHead& head = this->head;
        const int column = this->column;
        const float rate = softplus(*at(head.rate, move.row));
        const float *key = at(head.key, move.row), *query = at(head.query, move.row);
        const float* decays = this->decays_of(head.weights, rate);
        prefetch_next(head.key, move.row, 0, head.keys);
        prefetch_next(head.query, move.row, 0, head.keys);
        prefetch_next(head.value, move.row, column, N * kLanes);

        Floats answer[N] = {}, delta[N];
        repeat<N>([&](int n) { delta[n] = load<Floats>(at(head.value, move.row) + column + n * kLanes) * rate; });
        const auto add = [&](int i, int n, Floats value) { answer[n] = fma(value, splat(query[i]), answer[n]); };
        if (float* const to = move.to) {
            this->sweep(move, decays, key, delta, [&](int i, int n, Floats value) {
                add(i, n, value);
                store(to + (i * N + n) * kLanes, value);
            });
        } else {
            this->sweep(move, decays, key, delta, add);
        }
        repeat<N>([&](int n) { store(at(head.out, move.row) + column + n * kLanes, answer[n]); });
        if (move.entry) this->log(move, delta, head.weights, rate);
    }
};

// An entry of the log is | delta | rates | key |.
template <int N>
struct Mamba : Block {
    void begin() const { transpose_weights<N>(*this, head.keys); }

    void step(const Move& move) const {
        const bool is_new = move.row != kNone;
        const float* key = is_new ? at(head.key, move.row) : move.entry + 2 * head.values;
        if (is_new && move.entry && column == 0) copy_floats(move.entry + 2 * head.values, key, head.keys);
        for (int n = 0; n < N; n++) {
            const int first = column + n * kLanes;
            Floats rate, delta, answer = {};
            if (is_new) {
                for (int lane = 0; lane < kLanes; lane++) rate[lane] = softplus(at(head.rate, move.row)[first + lane]);
                delta = load<Floats>(at(head.value, move.row) + first) * rate;
            } else {
                rate = load<Floats>(move.entry + head.values + first);
                delta = load<Floats>(move.entry + first);
            }
            for (int i = 0; i < head.keys; i++) {
                const int index = (i * N + n) * kLanes;
                const Floats decay = exp_negative(load<Floats>(scratch + index) * rate);
                const Floats value = fma(splat(key[i]), delta, load<Floats>(move.from + index) * decay);
                if (is_new) answer = fma(value, splat(at(head.query, move.row)[i]), answer);
                if (move.to) store(move.to + index, value);
            }
            if (!is_new) continue;
            store(at(head.out, move.row) + first, answer);
            if (!move.entry) continue;
            store(move.entry + first, delta);
            store(move.entry + head.values + first, rate);
        }
    }
};

// The layers of RWKV. An entry of the log is | value | key | decay |, and for Rwkv7 also | rate | probe . state |.
template <Recurrence Kind, int N>
struct Receptance : Block {
    static constexpr bool kRecalls = Kind == Recurrence::Rwkv7;

    void begin() const {}

    void step(const Move& move) const {
        const int keys = head.keys, values = head.values;
        const bool is_new = move.row != kNone;
        const auto input = [&](const Series<const float>& series, int place) -> const float* {
            if (!is_new) return move.entry + values + place * keys;
            if (move.entry && column == 0) copy_floats(move.entry + values + place * keys, at(series, move.row), keys);
            return at(series, move.row);
        };
        const float *key = input(head.key, 0), *decay = input(head.gate, 1);
        const float* rate = kRecalls ? input(head.rate, 2) : nullptr;
        const float* own_value = (is_new ? at(head.value, move.row) : move.entry) + column;
        const int recalled_at = values + 3 * keys + column;

        Floats value[N], recalled[N] = {}, answer[N] = {};
        repeat<N>([&](int n) { value[n] = load<Floats>(own_value + n * kLanes); });
        if (kRecalls && !is_new)
            repeat<N>([&](int n) { recalled[n] = load<Floats>(move.entry + recalled_at + n * kLanes); });
        for (int i = 0; kRecalls && is_new && i < keys; i++) {
            const Floats probe = splat(at(head.probe, move.row)[i]);
            repeat<N>([&](int n) {
                recalled[n] = fma(probe, load<Floats>(move.from + (i * N + n) * kLanes), recalled[n]);
            });
        }
        for (int i = 0; i < keys; i++) {
            const Floats query = splat(is_new ? at(head.query, move.row)[i] : 0.0f);
            repeat<N>([&](int n) {
                const Floats before = load<Floats>(move.from + (i * N + n) * kLanes);
                Floats after = fma(splat(key[i]), value[n], before * decay[i]), read = after;
                if constexpr (kRecalls) read = after = fma(splat(rate[i]), recalled[n], after);
                if constexpr (Kind == Recurrence::Rwkv6) read = fma(splat(key[i] * head.weights[i]), value[n], before);
                answer[n] = fma(query, read, answer[n]);
                if (move.to) store(move.to + (i * N + n) * kLanes, after);
            });
        }
        if (!is_new) return;
        const float scale = Kind == Recurrence::GatedLinear ? 1.0f / __builtin_sqrtf(float(keys)) : 1.0f;
        repeat<N>([&](int n) {
            store(at(head.out, move.row) + column + n * kLanes, answer[n] * scale);
            if (move.entry) store(move.entry + column + n * kLanes, value[n]);
            if (move.entry && kRecalls) store(move.entry + recalled_at + n * kLanes, recalled[n]);
        });
    }
};

template <int N>
using GatedLinear = Receptance<Recurrence::GatedLinear, N>;
template <int N>
using Rwkv6 = Receptance<Recurrence::Rwkv6, N>;
template <int N>
using Rwkv7 = Receptance<Recurrence::Rwkv7, N>;

template <template <int> class Layer, int N>
EDGESPEC_LOOP void walk(const RecurrentHead& head, int column, const StateStep* steps, int count, float* scratch) {
    const size_t size = size_t(head.keys) * N * kLanes;
    float* const own = head.state + size_t(head.keys) * column;
    const auto copy = [&](int number) { return number == 0 ? own : scratch + (number - 1) * size; };
    const Layer<N> layer = {Block{head, column, scratch + kStateCopies * size}};
    layer.begin();
    const ptrdiff_t share = size * sizeof(float) / count, pace = (kLineFloats * sizeof(float) + count - 1) / count;
    for (int i = 0; i < count; i++) {
        const StateStep& step = steps[i];
        layer.step({step.row, step.entry == kNone ? nullptr : at(head.log, step.entry), copy(step.from),
                    step.to == kNone ? nullptr : copy(step.to), Ahead{own + size, i * share, pace}});
    }
}

template <template <int> class Layer>
void recur(const RecurrentHead& head, const StateStep* steps, int count, float* scratch) {
    in_even_runs<kBlockVectors>(head.values / kLanes, [&](int first, auto vectors) {
        walk<Layer, vectors>(head, first * kLanes, steps, count, scratch);
    });
}

}  // namespace
}  // namespace edgespec

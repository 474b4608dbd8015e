// What attention's rows have gathered from some of their cells, and how two such tallies become one.
//
//   tally   | sums: [row][dimension] | peaks: [row] | totals: [row] |
//
// A row's weights are relative to its peak score. Its total is their sum, and its sums are theirs times the values.
#pragma once

#include "compute/attention_terms.h"
#include "compute/exponential.h"

namespace edgespec {
namespace {

struct Tally {
    int rows, size;  // the size is padded
    float *sums, *peaks, *totals;

    Tally(const Attention& attention, int rows, float* memory)
        : rows(rows),
          size(round_up(attention.values.size, kStep)),
          sums(memory),
          peaks(sums + rows * size),
          totals(peaks + round_up(rows, kLanes) + kLanes) {}

    // A row's vectors may begin anywhere, and so reach past the last row.
    void clear() const {
        __builtin_memset(sums, 0, 4 * rows * size);
        for (int r = 0; r < rows + kLanes; r++) peaks[r] = -__FLT_MAX__, totals[r] = 0;
    }

    // A row that has seen nothing in one of the two keeps the other's bits.
    EDGESPEC_LOOP void add(Tally later) const {
        for (int first = 0; first < rows; first += kLanes) {
            const Floats own = load<Floats>(peaks + first), other = load<Floats>(later.peaks + first);
            const Floats peak = max(own, other), mine = exp_negative(own - peak), theirs = exp_negative(other - peak);
            store(peaks + first, peak);
            store(totals + first, fma(load<Floats>(later.totals + first), theirs, load<Floats>(totals + first) * mine));
            for (int r = first; r < rows && r < first + kLanes; r++) {
                const Floats a = splat(mine[r - first]), b = splat(theirs[r - first]);
                float* to = sums + r * size;
                for (const float *from = later.sums + r * size, *end = from + size; from != end; from += kLanes)
                    store(to, fma(load<Floats>(from), b, load<Floats>(to) * a)), to += kLanes;
            }
        }
    }

    EDGESPEC_LOOP void write_out(const Attention& attention, const AttentionRow* out) const {
        for (int r = 0, wanted = attention.values.size; r < rows; r++) {
            const float total = totals[r] + (out[r].sink > -__FLT_MAX__ ? __builtin_expf(out[r].sink - peaks[r]) : 0);
            const float inverse = !attention.keys.data ? 1 : total == 0 ? 0 : 1 / total, *const sum = sums + r * size;
            float* const to = out[r].out;
            int i = 0;
            for (; i + 4 <= wanted; i += 4) store(to + i, load<Quad>(sum + place_of(i)) * inverse);
            for (; i < wanted; i++) to[i] = sum[place_of(i)] * inverse;
        }
    }
};

void join_tallies(const Attention& attention, const AttentionRow* rows, int count, float* tallies) {
    const Tally first(attention, count, tallies);
    for (int segment = 1; segment < attention.segments; segment++)
        first.add({attention, count, tallies + segment * tally_floats(count, attention.values.size)});
    first.write_out(attention, rows);
}

}  // namespace
}  // namespace edgespec

// Builds an instruction set's functions from its primitives. Before including this, the set defines:
//
//   kVectors           vectors of rows in a tile
//   kTokensAtOnce      tokens whose dot products are interleaved
//   kUnsignedWeights   whether Dot needs 8-bit weights shifted by 128
//   Dot<Bits>          `sum`, and add<Group>(weights, activations), which adds four products to each lane.
//                      Groups come in order, and `sum` is complete after the eighth (for 6 bits, also the fourth).
//   fma, max, from_half, from_halves, from_bytes, Table, look_up, sum_each, quantize_block
#pragma once

#include "attention.h"
#include "matmul.h"
#include "probes.h"

namespace edgespec {
namespace {

template <int... F>
constexpr Isa make_isa(const char* name, std::integer_sequence<int, F...>) {
    return {name, kTileRows, {{quantize<F>, multiply<F>, read_row<F>}...}, attend, read_memory, multiply_add};
}

constexpr Isa make_isa(const char* name) { return make_isa(name, std::make_integer_sequence<int, kFormatCount>()); }

}  // namespace
}  // namespace edgespec

// Builds an instruction set's functions from its primitives. Before including this, the set defines:
//
//   kVectors           vectors of rows in a tile
//   kTokensAtOnce      tokens whose dot products are interleaved
//   kBlockFits         whether the registers hold a whole unpacked block beside those. If not, kVectors must be 1
//   kUnsignedWeights   whether Dot needs 8-bit weights shifted by 128
//   Dot<Bits>          `sum`, and add<Group>(weights, activations), which adds four products to each lane.
//                      Groups come in order, and `sum` is complete after the eighth (for 6 bits, also the fourth).
//   peak_of_block      the largest magnitude among 32 floats
//   round_block        32 floats times a factor, to the nearest int8, and the sum of each half
//   fma, max, from_half, from_halves, from_bytes, Table, look_up, sum_each
#pragma once

#include "compute/attention.h"
#include "compute/matmul.h"
#include "compute/matmul_in_registers.h"
#include "compute/probes.h"

namespace edgespec {
namespace {

template <int F>
constexpr MatrixKernels matrix_kernels() {
    if constexpr (kBlockFits)
        return {quantize<F>, multiply<F>, read_row<F>};
    else
        return {quantize<F>, multiply_in_registers<F>, read_row<F>};
}

template <int... F>
constexpr Isa make_isa(const char* name, std::integer_sequence<int, F...>) {
    return {name, kTileRows, {matrix_kernels<F>()...}, attend, read_memory, multiply_add};
}

constexpr Isa make_isa(const char* name) { return make_isa(name, std::make_integer_sequence<int, kFormatCount>()); }

}  // namespace
}  // namespace edgespec

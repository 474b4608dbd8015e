// Builds an instruction set's functions from its primitives. Before including this, the set defines:
//
//   kVectors           vectors of rows in a tile
//   kTokensAtOnce      tokens whose dot products are interleaved
//   kFloatRows         tokens whose float sums stay in registers, with four vectors each
//   kTermDepth         numbers in a lane of attention's terms: two 16-bit integers, or one float
//   add_terms          adds the products of two vectors of terms to TermSums, lane by lane
//   kTermRows          queries whose TermSums stay in registers, with kTermVectors vectors each
//   kUnsignedWeights   whether Dot needs 8-bit weights shifted by 128
//   kDotHasFactor      whether Dot multiplies its sum by *factor, an int16 given twice, at no cost
//   Dot<Bits, Groups>  `sum`, and add<Group>(weights, activations), which adds four products to each lane.
//                      Groups come in order, and `sum` is complete after each Groups of them.
//   to_terms           kTermDepth vectors of numbers as one of terms, in their order
//   interleave         from each of kTermDepth vectors of terms, one number goes into each new term; see place_of
//   low_bits           the lowest bit of each of eight 16-bit integers; only where terms are integers
//   peak_of_block      the largest magnitude among 32 floats
//   round_block        32 floats times a factor, to the nearest int8, and the sum of each half
//   transpose_in_quads in each quad, lane j of vector k changes places with lane k of vector j
//   transpose_quads    quad j of vector k changes places with quad k of vector j
//   sum_quads          lane i of each quad is the sum of that quad in vectors[i], in one order for all lanes
//   widen_bytes        kLanes signed bytes, as 16 bits each
//   fma, max, square_root, largest_lane, Table, look_up
//   to_halves, from_half, from_halves, from_bfloats, from_bytes, from_exponents
#pragma once

#include "compute/attention.h"
#include "compute/matmul_by_blocks.h"
#include "compute/matmul_floats.h"
#include "compute/probes.h"
#include "compute/recurrent.h"

namespace edgespec {
namespace {

template <template <int> class Loops, int... F>
constexpr Isa make_isa(const char* name, const EncoderKernels& encoder, Arrange arrange,
                       std::integer_sequence<int, F...>) {
    return {name,
            kTileRows,
            {{quantize<F>, Loops<F>::multiply, read_row<F>}...},
            arrange,
            multiply_floats,
            attend,
            join_tallies,
            kRoundsTerms ? round_cell : nullptr,
            {recur<Convolution>, recur<DeltaNet>, recur<Mamba2>, recur<Mamba>, recur<Delay>, recur<GatedLinear>,
             recur<Rwkv6>, recur<Rwkv7>},
            &encoder,
            read_memory,
            multiply_add};
}

template <int... F>
constexpr auto loops_of_each(std::integer_sequence<int, F...>) {
    return std::integer_sequence<int, loops_of(F)...>();
}

// Loops<format>::multiply is the packed product, from one of the matmul_*.h files or the set's own.
template <template <int> class Loops>
constexpr Isa make_isa(const char* name, const EncoderKernels& encoder, Arrange arrange = nullptr) {
    return make_isa<Loops>(name, encoder, arrange, loops_of_each(std::make_integer_sequence<int, kFormatCount>()));
}

}  // namespace
}  // namespace edgespec

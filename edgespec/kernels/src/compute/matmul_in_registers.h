// The product of matmul.h, with its loops the other way round, for a set that has too few registers for a block.
//
//   for each run of up to kTokensAtOnce tokens, whose totals stay in registers:
//       for each block of the tile:
//           for each group:      unpack it, and add it to each token's dot product
//           for each token:      total += dot * the token's scale * scale + sum * min
//
// A token's arithmetic is the same, so both give the same bits. Later runs find the tile in the CPU's cache.
#pragma once

#include "compute/matmul.h"

namespace edgespec {
namespace {

// `input` has `stride` tokens in each block.
template <int F, int N>
__attribute__((flatten, noinline)) void multiply_run(Tile tile, int64_t blocks, const Activation* __restrict input,
                                                     int stride, const Output& out) {
    static constexpr Format format = kFormats[F];
    constexpr int parts = format.factors == Factors::PerHalf ? 2 : 1, groups = kGroups / parts;
    constexpr bool has_start = zero_of(format) != 0 || format.binary_scales(), has_min = format.has_min;
    using Dots = Dot<format.signed_values() ? 8 : format.bits>[N];
    Floats totals[N] = {};
    for (; blocks > 0; blocks -= format.blocks(), tile = tile.advanced(format.packed_bytes() * kTileRows)) {
        for (int block = 0; block < format.blocks(); block++, input += stride) {
            prefetch_ahead<F>(tile.unit, block);
            const uint8_t* planes = tile.unit + format.block_at(block) * kTileRows;
            unroll<parts>([&](auto part) {
                Dots dots = {};
                unroll<groups>([&](auto step) {
                    constexpr int g = decltype(part)::value * groups + decltype(step)::value;
                    asm volatile("" : "+r"(planes));  // or the compiler unpacks all groups first, onto the stack
                    const Words group = unpack_group<F, g>(planes);
                    unroll<N>([&](auto t) { dots[t].template add<g>(group, input[t].values); });
                });
                const Unpacked weights = unpack<F>(tile.unit, block, 0);  // only its scales are used
                unroll<N>([&](auto t) {
                    const Ints dot = has_start ? dots[t].sum + splat(input[t].start[part]) : dots[t].sum;
                    totals[t] = fma(scaled<F>(dot, input[t]), weights.scale[part], totals[t]);
                    if constexpr (has_min) totals[t] = fma(weights.min, splat(input[t].sum), totals[t]);
                });
            });
        }
    }
    unroll<N>([&](auto t) {
        const Floats total = totals[t];
        write_rows(out, t, &total);
    });
}

template <int F>
void multiply_in_registers(Tile tile, int64_t blocks, const Activation* input, int tokens, const Output& out) {
    // Runs are as even as can be, because a short one unpacks the tile for few tokens.
    for (int first = 0, runs = (tokens + kTokensAtOnce - 1) / kTokensAtOnce; runs > 0; runs--) {
        const int count = (tokens - first + runs - 1) / runs;
        const Output part = {out.data + first * out.stride, out.stride, out.rows};
        unroll<kTokensAtOnce>([&](auto n) {
            if (count == n + 1) multiply_run<F, n + 1>(tile, blocks, input + first, tokens, part);
        });
        first += count;
    }
}

}  // namespace
}  // namespace edgespec

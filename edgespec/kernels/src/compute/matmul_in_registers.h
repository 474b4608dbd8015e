// The product of matmul.h, for a set that has too few registers for an unpacked block.
//
//   for each run of up to kTokensAtOnce tokens, whose dot products stay in registers:
//       for each block of the tile:
//           for each group:      unpack it, and add it to each token's dot product
//           for each token:      add the block's share to its total
//
// Later runs find the tile in the CPU's cache.
#pragma once

#include "compute/matmul.h"

namespace edgespec {
namespace {

// `input` has `stride` tokens in each block.
template <int F, int N>
EDGESPEC_LOOP void multiply_run(Tile tile, Tile ahead, int64_t blocks, const Activation* __restrict input, int stride,
                                const Output& out) {
    constexpr int parts = kFormats[F].parts(), groups = kGroups / parts;
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks();
    Floats totals[N][kVectors] = {};
    for (; blocks > 0; blocks -= unit_blocks, tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes)) {
        for (int block = 0; block < unit_blocks; block++, input += stride) {
            prefetch_block<F>(tile.unit, ahead.unit, block);
            const uint8_t* planes = tile.unit + kFormats[F].block_at(block) * kTileRows;
            unroll<parts>([&](auto part) {
                DotOf<F> dots[N][kVectors] = {};
                unroll<groups>([&](auto step) {
                    constexpr int g = decltype(part)::value * groups + decltype(step)::value;
                    asm volatile("" : "+r"(planes));  // or the compiler unpacks all groups first, onto the stack
                    Words group[kVectors];
                    repeat<kVectors>([&](int v) { group[v] = unpack_group<F, g>(planes + 4 * kLanes * v); });
                    repeat<N>([&](int t) {
                        repeat<kVectors>([&](int v) { dots[t][v].template add<g>(group[v], input[t].values); });
                    });
                });
                repeat<kVectors>([&](int v) {
                    const Unpacked weights = unpack<F>(tile.unit, block, v);  // only its scales are used
                    repeat<N>([&](int t) {
                        const Ints dot = dots[t][v].sum + start_of<F>(input[t], part);
                        totals[t][v] = add_part<F>(totals[t][v], dot, weights, input[t], part);
                    });
                });
            });
        }
    }
    repeat<N>([&](int t) { write_rows(out, t, totals[t]); });
}

template <int F>
struct InRegisters {
    static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                         const Output& out) {
        in_even_runs<kTokensAtOnce>(tokens, [&](int first, auto count) {
            multiply_run<F, count>(tile, ahead, blocks, input + first, tokens,
                                   {out.tokens + first, out.first_row, out.rows});
        });
    }
};

}  // namespace
}  // namespace edgespec

// The product of matmul.h, for a set that has too few registers for an unpacked block beside its dot products. Those of
// a run of up to kTokensAtOnce tokens stay in registers instead, and the groups of a block pass through one by one.
//
//   few tokens   each run unpacks each group as it needs it
//   more tokens  eight blocks at a time are unpacked into the first-level cache, and each run reads them from there
#pragma once

#include "compute/matmul.h"

namespace edgespec {
namespace {

constexpr int kBlocksAtOnce = 8;

// A block as the matrix has it.
template <int F>
struct PackedBlock {
    const uint8_t* planes;
    Words nudges[kVectors];

    template <int G>
    Group group() {
        Group group;
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; v++) {
            asm volatile("" : "+r"(planes));  // or the compiler unpacks all groups first, onto the stack
            group.vectors[v] = unpack_group<F, G>(planes + 4 * kLanes * v, nudges[v]);
        }
        return group;
    }
};

// A block in the first-level cache.
struct CachedBlock {
    const Unpacked* weights;

    template <int G>
    Group group() {
        Group group;
        repeat<kVectors>([&](int v) { group.vectors[v] = Words(in_register(Floats(weights[v].groups[G]))); });
        return group;
    }
};

// Adds the share of one part of a block to the totals of N tokens.
template <int F, int N, int Part, class Block, class AnyScales>
inline void add_one_part(Block& block, const AnyScales* scales, const Activation* input, Floats (*totals)[kVectors]) {
    DotOf<F> dots[N][kVectors] = {};
    if constexpr (kMantissaBits<F> != 0)
        repeat<N * kVectors>([&](int i) { dots[i / kVectors][i % kVectors].factor = &input[i / kVectors].mantissa; });
    add_groups(dots, block, input, kGroupsOf<kFormats[F].parts(), Part>);
#pragma GCC unroll 32
    for (int i = 0; i < N * kVectors; i++) {
        const int t = i / kVectors, v = i % kVectors;
        const Ints dot = dots[t][v].sum + start_of<F>(input[t], Part);
        totals[t][v] = add_part<F>(totals[t][v], dot, scales[v], input[t], Part);
        // Or the compiler keeps a second copy on the stack.
        if (std::is_same_v<Block, CachedBlock> && kLanes == 8) asm volatile("" : "+m"(totals[t][v]));
    }
}

template <int F, int N, class Block, class AnyScales>
inline void add_block(Block block, const AnyScales* scales, const Activation* input, Floats (*totals)[kVectors]) {
    add_one_part<F, N, 0>(block, scales, input, totals);
    if constexpr (kFormats[F].parts() == 2) add_one_part<F, N, 1>(block, scales, input, totals);
}

// Of a unit's blocks together, because they share much of that work.
template <int F>
inline void unpack_all_scales(const uint8_t* unit, Scales (*scales)[kVectors]) {
    repeat<kVectors>([&](int v) {
        repeat<kFormats[F].blocks>([&](int block) { unpack_scales<F>(unit, block, v, scales[block][v]); });
    });
}

template <int F>
inline PackedBlock<F> packed_block(const uint8_t* unit, int block) {
    PackedBlock<F> packed = {unit + kFormats[F].block_at(block) * kTileRows, {}};
    repeat<kVectors>([&](int v) { packed.nudges[v] = nudges_of<F>(unit, block, v); });
    return packed;
}

// `input` has `stride` tokens in each block.
template <int F, int N>
EDGESPEC_LOOP void multiply_run(Tile tile, Tile ahead, int64_t blocks, const Activation* __restrict input, int stride,
                                const Output& out) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks;
    Floats totals[N][kVectors] = {};
    for (; blocks > 0; blocks -= unit_blocks, tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes)) {
        Scales scales[unit_blocks][kVectors];
        unpack_all_scales<F>(tile.unit, scales);
        for (int block = 0; block < unit_blocks; block++, input += stride) {
            prefetch_block<F>(tile.unit, ahead.unit, block, stride);
            add_block<F, N>(packed_block<F>(tile.unit, block), scales[block], input, totals);
        }
    }
    repeat<N>([&](int t) { write_rows(out, t, totals[t]); });
}

// Unless `ahead` is null, it prefetches as many blocks from there.
template <int F, int N>
EDGESPEC_LOOP void add_unpacked(const Unpacked (*weights)[kVectors], int blocks, const Activation* input, int stride,
                                Floats (*__restrict totals)[kVectors], const uint8_t* const* ahead) {
    for (int block = 0; block < blocks; block++, weights++, input += stride) {
        if (ahead) prefetch_far<F>(ahead[block]);
        add_block<F, N>(CachedBlock{*weights}, *weights, input, totals);
    }
}

template <int F>
EDGESPEC_LOOP void multiply_runs(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                                 const Output& out) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks;
    Floats totals[kMaxTokens][kVectors];
    __builtin_memset(totals, 0, tokens * sizeof totals[0]);
    for (; blocks > 0; blocks -= kBlocksAtOnce, input += kBlocksAtOnce * tokens) {
        const int count = blocks < kBlocksAtOnce ? int(blocks) : kBlocksAtOnce;
        Unpacked weights[kBlocksAtOnce][kVectors];
        const uint8_t* blocks_ahead[kBlocksAtOnce];
        for (int first = 0; first < count; first += unit_blocks) {
            for (int block = 0; block < unit_blocks; block++) {
                repeat<kVectors>([&](int v) { unpack<F>(tile.unit, block, v, weights[first + block][v]); });
                blocks_ahead[first + block] = ahead.unit + block * kBlockBytes<F>;
            }
            tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes);
        }
        in_even_runs<kTokensAtOnce>(tokens, [&](int first, auto n) {
            add_unpacked<F, n>(weights, count, input + first, tokens, totals + first, first ? nullptr : blocks_ahead);
        });
    }
    for (int t = 0; t < tokens; t++) write_rows(out, t, totals[t]);
}

template <int F>
struct InRegisters {
    static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                         const Output& out) {
        constexpr int few = kTokensAtOnce * (kFormats[F].factors == Factors::None ? 2 : 1);  // those unpack quickly
        if (tokens > few) return multiply_runs<F>(tile, ahead, blocks, input, tokens, out);
        in_even_runs<kTokensAtOnce>(tokens, [&](int first, auto n) {
            multiply_run<F, n>(tile, ahead, blocks, input + first, tokens,
                               {out.tokens + first, out.first_row, out.rows});
        });
    }
};

}  // namespace
}  // namespace edgespec

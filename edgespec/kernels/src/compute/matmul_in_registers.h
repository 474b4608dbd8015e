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

// Adds one block's share to the totals of N tokens. group_of(group, vector) gives its weights.
template <int F, int N, class Block, class GroupOf>
inline void add_block(const Block (&scales)[kVectors], GroupOf group_of, const Activation* input,
                      Floats (*totals)[kVectors]) {
    constexpr int parts = kFormats[F].parts(), groups = kGroups / parts;
    unroll<parts>([&](auto part) {
        DotOf<F> dots[N][kVectors] = {};
        unroll<groups>([&](auto step) {
            constexpr int g = decltype(part)::value * groups + decltype(step)::value;
            Words group[kVectors];
            repeat<kVectors>([&](int v) { group[v] = group_of(std::integral_constant<int, g>(), v); });
            repeat<N>([&](int t) {
                repeat<kVectors>([&](int v) { dots[t][v].template add<g>(group[v], input[t].values); });
            });
        });
        repeat<N>([&](int t) {
            repeat<kVectors>([&](int v) {
                const Ints dot = dots[t][v].sum + start_of<F>(input[t], part);
                totals[t][v] = add_part<F>(totals[t][v], dot, scales[v], input[t], part);
            });
        });
    });
}

// `input` has `stride` tokens in each block.
template <int F, int N>
EDGESPEC_LOOP void multiply_run(Tile tile, Tile ahead, int64_t blocks, const Activation* __restrict input, int stride,
                                const Output& out) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks();
    Floats totals[N][kVectors] = {};
    for (; blocks > 0; blocks -= unit_blocks, tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes)) {
        Scales scales[unit_blocks][kVectors];  // together, because blocks share much of that work
        repeat<kVectors>([&](int v) {
            repeat<unit_blocks>([&](int block) { unpack_scales<F>(tile.unit, block, v, scales[block][v]); });
        });
        for (int block = 0; block < unit_blocks; block++, input += stride) {
            prefetch_block<F>(tile.unit, ahead.unit, block, stride);
            const uint8_t* planes = tile.unit + kFormats[F].block_at(block) * kTileRows;
            const auto group_of = [&](auto g, int v) {
                asm volatile("" : "+r"(planes));  // or the compiler unpacks all groups first, onto the stack
                return unpack_group<F, g>(planes + 4 * kLanes * v);
            };
            add_block<F, N>(scales[block], group_of, input, totals);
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
        const auto group_of = [&](int g, int v) { return Words(in_register(Floats((*weights)[v].groups[g]))); };
        add_block<F, N>(*weights, group_of, input, totals);
    }
}

template <int F>
EDGESPEC_LOOP void multiply_runs(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                                 const Output& out) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks();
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

// The product of matmul.h, for a set whose registers hold a whole unpacked block.
//
//   for each block of the tile:      unpack it once, into registers
//       for a few tokens at a time:  add its share to their totals, which lie in memory
#pragma once

#include "compute/matmul.h"

namespace edgespec {
namespace {

struct UnpackedBlock {
    const Unpacked* weights;

    template <int G>
    Group group() {
        Group group;
        repeat<kVectors>([&](int v) { group.vectors[v] = weights[v].groups[G]; });
        return group;
    }
};

// Adds one block's share to the totals of N tokens.
template <int F, int N>
inline void accumulate(const Unpacked (&weights)[kVectors], const Activation* input, float* totals) {
    constexpr int parts = kFormats[F].parts();
    UnpackedBlock block = {weights};
    Floats sums[N][kVectors];
    // Calls body(token, vector, its running total).
    const auto each = [&](auto body) {
        repeat<N * kVectors>([&](int i) { body(i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]); });
    };

    unroll<parts>([&](auto part) {
        DotOf<F> dots[N][kVectors];
        each([&](int t, int v, Floats&) { dots[t][v].sum = start_of<F>(input[t], part); });
        add_groups(dots, block, input, kGroupsOf<parts, decltype(part)::value>);
        each([&](int t, int v, Floats& sum) {
            if (part == 0) sum = load<Floats>(totals + kTileRows * t + kLanes * v);
            sum = add_part<F>(sum, dots[t][v].sum, weights[v], input[t], part);
        });
    });
    each([&](int t, int v, Floats& sum) { store(totals + kTileRows * t + kLanes * v, sum); });
}

// Calls add(unpacked block, its activations, totals[token][row]) for each block. The totals begin as zeros.
template <int F, class Add>
inline void sweep_blocks(Tile tile, Tile ahead, int64_t blocks, const Activation* __restrict input, int tokens,
                         const Output& out, float* totals, Add add) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows, unit_blocks = kFormats[F].blocks;
    for (int t = 0; t < tokens; t++) {
        repeat<kVectors>([&](int v) {
            store(totals + kTileRows * t + kLanes * v, Floats{});
            prefetch<3>(out.tokens[t] + out.first_row, 4 * kLanes * v);
        });
    }
    for (; blocks > 0; blocks -= unit_blocks, tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes)) {
        for (int block = 0; block < unit_blocks; block++, input += tokens) {
            prefetch_block<F>(tile.unit, ahead.unit, block, tokens);
            Unpacked weights[kVectors] = {};
            repeat<kVectors>([&](int v) { unpack<F>(tile.unit, block, v, weights[v]); });
            add(weights, input, totals);
        }
    }
}

template <int F>
struct ByBlocks {
    __attribute__((flatten)) static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input,
                                                  int tokens, const Output& out) {
        const auto add = [tokens](const Unpacked(&weights)[kVectors], const Activation* block, float* totals) {
            in_full_runs<kTokensAtOnce>(
                tokens, [&](int t, auto n) { accumulate<F, n>(weights, block + t, totals + kTileRows * t); });
        };
        alignas(64) float totals[kMaxTokens * kTileRows];
        sweep_blocks<F>(tile, ahead, blocks, input, tokens, out, totals, add);
        for (int t = 0; t < tokens; t++) write_rows(out, t, totals + kTileRows * t);
    }
};

}  // namespace
}  // namespace edgespec

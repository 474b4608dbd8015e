// AVX2's product for the K-quants whose blocks have integer factors. The eight blocks of a unit share one scale of the
// activations, as in llama.cpp, so a whole unit is summed as integers:
//
//   for each block:   sum += (its products, in int16) * its factor       vpmaddwd widens and multiplies at once
//   then, once:       total += (sum * scale + the mins' sum * min) * the token's scale
//
// With VNNI there is no widening to carry the factor, so this would gain nothing there.
#pragma once

#include "compute/matmul_in_registers.h"

namespace edgespec {
namespace {

constexpr bool sums_units(const Format& format) {
    return format.factors == Factors::ScaleAndMin || format.factors == Factors::PerHalf ||
           format.factors == Factors::ShortPerHalf;
}

// Each of Activation::start holds two int16:
//   with a min    start[0] has the sums of this block and of the block two on, or two back
//   with a zero   start[part] has what the part's two int16 sums begin from. They may wrap, but end in range
template <int F>
__attribute__((flatten)) void quantize_units(const float* input, int64_t blocks, Activation* out, int stride) {
    constexpr Format format = kFormats[F];
    for (; blocks > 0; blocks -= kUnitBlocks, input += kUnitBlocks * kBlock, out += kUnitBlocks * stride) {
        Floats peaks = splat(kSmallestPeak);
        repeat<kUnitBlocks * kBlock / kLanes>(
            [&](int i) { peaks = max(peaks, Floats(load<Words>(input + kLanes * i) & 0x7fffffff)); });
        const float scale = largest_lane(peaks) / 127;
        uint32_t sums[kUnitBlocks];
        for (int block = 0; block < kUnitBlocks; block++) {
            Activation& activation = out[block * stride];
            int32_t halves[2];
            round_block(input + kBlock * block, 1 / scale, activation.values, halves);
            activation.scale = scale;
            sums[block] = uint16_t(halves[0] + halves[1]);
            if constexpr (!format.has_min) {
                __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(format.zero), load<__m256i>(activation.values));
                pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4e));
                pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xb1));
                const Ints starts = Ints(_mm256_sub_epi16(__m256i{}, pairs));
                activation.start[0] = starts[0], activation.start[1] = starts[4];
            }
        }
        if constexpr (format.has_min)
            repeat<kUnitBlocks>([&](int b) { out[b * stride].start[0] = int32_t(sums[b] | sums[b ^ 2] << 16); });
    }
}

// Of one unit of kLanes rows. A lane of `parts` and `mins` is two int16.
struct UnitFactors {
    __m256i parts[2 * kUnitBlocks];  // a part's factor, twice
    __m256i mins[4];                 // of blocks 0 and 2, 1 and 3, 4 and 6, 5 and 7
    Floats scale, min;
};

template <int F>
inline void unpack_factors(const uint8_t* unit, int vector, UnitFactors& out) {
    const __m256i low_halves = __m256i(0x01000100 + 0x04040404 * Words{0, 1, 2, 3, 0, 1, 2, 3});
    repeat<kUnitBlocks * kFormats[F].parts()>(
        [&](int i) { out.parts[i] = _mm256_shuffle_epi8(__m256i(integer_factor<F>(unit, vector, i)), low_halves); });
    out.scale = from_halves(unit + 2 * kLanes * vector);
    if constexpr (kFormats[F].has_min) {
        repeat<4>(
            [&](int i) { out.mins[i] = __m256i(four_mins<F>(unit, vector, i / 2) >> 8 * (i % 2) & 0x003f003f); });
        out.min = from_halves(unit + 2 * (kTileRows + kLanes * vector));
    }
}

// The int16 sums of a run of groups. Group First replaces what `sum` held, and any other adds to it.
template <int First>
struct Pairs {
    __m256i sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        const __m256i four = _mm256_set1_epi32(load<int32_t>(activations + 4 * Group));
        const __m256i products = _mm256_maddubs_epi16(__m256i(weights), four);
        sum = Group == First ? products : _mm256_add_epi16(sum, products);
        asm volatile("" : "+x"(sum));  // or the compiler puts off the additions, and runs out of registers
    }
};

template <int F, int N, class Block>
inline void add_block_to_unit(Block block, int index, const UnitFactors* factors, const Activation* input,
                              __m256i (&sums)[N][kVectors]) {
    constexpr Format format = kFormats[F];
    constexpr int runs = format.has_min && format.bits == 4 ? 1 : 2;  // whose sums fit in int16
    unroll<runs>([&](auto run) {
        Pairs<format.has_min ? run * kGroups / runs : -1> pairs[N][kVectors] = {};
        const auto each = [&](auto body) { repeat<N * kVectors>([&](int i) { body(i / kVectors, i % kVectors); }); };
        if constexpr (!format.has_min)
            each([&](int t, int v) { pairs[t][v].sum = __m256i(splat(input[t].start[run])); });
        add_groups(pairs, block, input, kGroupsOf<runs, run>);
        each([&](int t, int v) {
            const __m256i factor = factors[v].parts[format.parts() == 2 ? 2 * index + run : index];
            sums[t][v] = _mm256_add_epi32(sums[t][v], _mm256_madd_epi16(pairs[t][v].sum, factor));
            if (N > 2) asm volatile("" : "+m"(sums[t][v]));  // the pairs need the registers
        });
    });
}

// Adds a unit's share to the totals of N tokens. block_at(index) gives the weights.
template <int F, int N, class BlockAt>
inline void add_unit(BlockAt block_at, const UnitFactors* factors, const Activation* input, int stride,
                     Floats (*__restrict totals)[kVectors]) {
    __m256i sums[N][kVectors];
    repeat<N * kVectors>([&](int i) { sums[i / kVectors][i % kVectors] = __m256i{}; });
#pragma GCC unroll 1
    for (int block = 0; block < kUnitBlocks; block++)
        add_block_to_unit<F, N>(block_at(block), block, factors, input + block * stride, sums);
    repeat<N * kVectors>([&](int i) {
        const int t = i / kVectors, v = i % kVectors;
        Floats share = to_floats(Ints(sums[t][v])) * factors[v].scale;
        if constexpr (kFormats[F].has_min) {
            Ints mins = {};
            repeat<4>([&](int pair) {
                const Ints two_sums = splat(input[(pair / 2 * 4 + pair % 2) * stride + t].start[0]);
                mins += Ints(_mm256_madd_epi16(__m256i(two_sums), factors[v].mins[pair]));
            });
            share = fma(to_floats(mins), factors[v].min, share);
        }
        totals[t][v] = fma(share, splat(input[t].scale), totals[t][v]);
    });
}

// Calls add(unit, the unit ahead, its factors, its activations) for each unit of a tile.
template <int F, class Add>
inline void sweep_units(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens, Add add) {
    constexpr int unit_bytes = kFormats[F].packed_bytes() * kTileRows;
    for (; blocks > 0; blocks -= kUnitBlocks, input += kUnitBlocks * tokens) {
        UnitFactors factors[kVectors];
        repeat<kVectors>([&](int v) { unpack_factors<F>(tile.unit, v, factors[v]); });
        add(tile.unit, ahead.unit, factors, input);
        tile = tile.advanced(unit_bytes), ahead = ahead.advanced(unit_bytes);
    }
}

// For N tokens, which unpack each group as they need it.
template <int F, int N>
EDGESPEC_LOOP void multiply_few(Tile tile, Tile ahead, int64_t blocks, const Activation* __restrict input,
                                const Output& out) {
    Floats totals[N][kVectors] = {};
    sweep_units<F>(tile, ahead, blocks, input, N, [&](auto* unit, auto* unit_ahead, auto* factors, auto* part) {
        const auto block_at = [&](int block) {
            prefetch_block<F>(unit, unit_ahead, block, N);
            return packed_block<F>(unit, block);
        };
        add_unit<F, N>(block_at, factors, part, N, totals);
    });
    repeat<N>([&](int t) { write_rows(out, t, totals[t]); });
}

// Unless `ahead` is null, it prefetches the unit there.
template <int F, int N>
EDGESPEC_LOOP void add_cached_unit(const Unpacked (*weights)[kVectors], const UnitFactors* factors,
                                   const Activation* input, int stride, Floats (*totals)[kVectors],
                                   const uint8_t* ahead) {
    const auto block_at = [&](int block) {
        if (ahead) prefetch_far<F>(ahead + block * kBlockBytes<F>);
        return CachedBlock{weights[block]};
    };
    add_unit<F, N>(block_at, factors, input, stride, totals);
}

// For more tokens, whose runs read the unpacked unit from the first-level cache.
template <int F>
EDGESPEC_LOOP void multiply_many(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                                 const Output& out) {
    Floats totals[kMaxTokens][kVectors];
    __builtin_memset(totals, 0, tokens * sizeof totals[0]);
    sweep_units<F>(tile, ahead, blocks, input, tokens, [&](auto* unit, auto* unit_ahead, auto* factors, auto* part) {
        Unpacked weights[kUnitBlocks][kVectors];
        for (int block = 0; block < kUnitBlocks; block++)
            repeat<kVectors>([&](int v) { unpack_groups<F>(unit, block, v, weights[block][v]); });
        in_even_runs<kTokensAtOnce>(tokens, [&](int first, auto n) {
            add_cached_unit<F, n>(weights, factors, part + first, tokens, totals + first, first ? nullptr : unit_ahead);
        });
    });
    for (int t = 0; t < tokens; t++) write_rows(out, t, totals[t]);
}

template <int F>
struct ByUnits {
    static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                         const Output& out) {
        if (tokens > kTokensAtOnce) return multiply_many<F>(tile, ahead, blocks, input, tokens, out);
        in_even_runs<kTokensAtOnce>(tokens, [&](int, auto n) { multiply_few<F, n>(tile, ahead, blocks, input, out); });
    }
};

}  // namespace
}  // namespace edgespec

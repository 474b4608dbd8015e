// Matrix times tokens, for every format and instruction set. formats.h draws the packed layout.
//
//   for each block of the tile:      unpack it once, into registers
//       for each token:              dot = integer dot product of 32 columns, one row a lane
//                                    total[token] += dot * the token's scale * scale + sum * min
//
// The integer part is exact, and the float part runs block by block whatever the number of tokens.
// So a token's result does not depend on what shares its pass.
#pragma once

namespace edgespec {
namespace {

constexpr int kTileRows = kLanes * kVectors;
constexpr float kSmallestPeak = 1e-25f;  // that a block of activations is scaled for; its inverse must stay finite
// Weights are fetched in two steps: into the second-level cache, which has more misses in flight, and then the first.
constexpr int kFarBytes = 6144, kNearBytes = 768;

// What is taken from a value, as the dot product sees it, to give the weight.
constexpr int zero_of(const Format& format) { return format.signed_values() && kUnsignedWeights ? 128 : format.zero; }

// One block of kLanes rows, ready to multiply.
struct Unpacked {
    Words groups[kGroups];
    Floats scale[2];  // the second is for Factors::PerHalf
    Floats min;
};

template <int F, int G>
inline Words unpack_group(const uint8_t* planes) {
    constexpr Format format = kFormats[F];
    const auto plane = [&](int index) { return load<Words>(planes + 4 * kTileRows * index); };
    // Moves bit `from` of each byte to bit 4.
    const auto to_bit_4 = [](Words word, int from) { return from < 4 ? word << (4 - from) : word >> (from - 4); };
    Words group = format.bits == 8 ? plane(G) : plane(G % 4) >> (G / 4 * 4) & 0x0f0f0f0f;
    if constexpr (format.bits == 5) group |= to_bit_4(plane(4), G) & 0x10101010;
    if constexpr (format.bits == 6) group |= to_bit_4(plane(4 + G / 4), 2 * (G % 4)) & 0x30303030;
    if constexpr (format.has_table) group = look_up(load<Table>(kTable) ^ (kUnsignedWeights ? -128 : 0), group);
    if constexpr (format.bits == 8 && kUnsignedWeights) group ^= 0x80808080;
    return group;
}

template <int F>
inline Unpacked unpack(const uint8_t* unit, int block, int vector) {
    constexpr Format format = kFormats[F];
    const uint8_t* lanes = unit + 4 * kLanes * vector;
    const auto factors = [&](int plane) { return load<Words>(lanes + (format.factors_at() + 4 * plane) * kTileRows); };
    const auto signed_factor = [&](int i) { return to_floats(Ints(factors(i / 4) << (24 - 8 * (i % 4))) >> 24); };

    Unpacked weights;
    const uint8_t* planes = lanes + format.block_at(block) * kTileRows;
    unroll<kGroups>([&](auto g) { weights.groups[g] = unpack_group<F, g>(planes); });
    weights.scale[0] = weights.scale[1] = from_halves(unit + 2 * kLanes * vector);
    weights.min = format.has_min ? from_halves(unit + 2 * (kTileRows + kLanes * vector)) : Floats{};
    if constexpr (format.factors == Factors::PerBlock) {
        weights.scale[0] *= signed_factor(block);
    } else if constexpr (format.factors == Factors::PerHalf) {
        weights.scale[0] *= signed_factor(2 * block);
        weights.scale[1] *= signed_factor(2 * block + 1);
    } else if constexpr (format.factors == Factors::ScaleAndMin) {
        const Words byte = factors(block / 4) >> 8 * (block % 4);
        weights.scale[0] *= to_floats(Ints(byte & 63));
        weights.min *= to_floats(Ints((byte >> 2 & 48) | (factors(2) >> 4 * block & 15)));
    }
    return weights;
}

// A dot product that began from the token's `start`, times the token's scale.
template <int F>
inline Floats scaled(Ints dot, const Activation& input) {
    return kFormats[F].binary_scales() ? Floats(dot) - splat(input.scale) : to_floats(dot) * splat(input.scale);
}

template <int F>
inline void prefetch_ahead(const uint8_t* unit, int block) {
    constexpr int block_bytes = kFormats[F].packed_bytes() * kTileRows / kFormats[F].blocks();
    unroll<(block_bytes + 63) / 64>([&](auto line) {
        prefetch<2>(unit, block * block_bytes + 64 * line + kFarBytes);
        prefetch<3>(unit, block * block_bytes + 64 * line + kNearBytes);
    });
}

inline void write_rows(const Output& out, int token, const void* totals) {
    if (out.rows == kTileRows)
        __builtin_memcpy(out.data + token * out.stride, totals, 4 * kTileRows);
    else
        __builtin_memcpy(out.data + token * out.stride, totals, 4 * out.rows);
}

// Adds one block's share to the totals of N tokens. Their dot products are interleaved to hide latency.
template <int F, int N>
inline void accumulate(const Unpacked (&weights)[kVectors], const Activation* input, float* totals) {
    static constexpr Format format = kFormats[F];  // static, because GCC 12 crashes on a local one in these lambdas
    constexpr int parts = format.factors == Factors::PerHalf ? 2 : 1, groups = kGroups / parts;
    constexpr bool has_start = zero_of(format) != 0 || format.binary_scales();
    Floats sums[N][kVectors];
    // Calls body(token, vector, its running total).
    const auto each = [&](auto body) {
        unroll<N * kVectors>([&](auto i) { body(i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]); });
    };

    unroll<parts>([&](auto part) {
        Dot<format.signed_values() ? 8 : format.bits> dots[N][kVectors];
        each([&](int t, int v, Floats&) { dots[t][v].sum = has_start ? splat(input[t].start[part]) : Ints{}; });
        unroll<groups>([&](auto step) {
            constexpr int g = decltype(part)::value * groups + decltype(step)::value;
            each([&](int t, int v, Floats&) { dots[t][v].template add<g>(weights[v].groups[g], input[t].values); });
        });
        each([&](int t, int v, Floats& sum) {
            if (part == 0) sum = load<Floats>(totals + kTileRows * t + kLanes * v);
            sum = fma(scaled<F>(dots[t][v].sum, input[t]), weights[v].scale[part], sum);
        });
    });
    each([&](int t, int v, Floats& sum) {
        store(totals + kTileRows * t + kLanes * v,
              format.has_min ? fma(weights[v].min, splat(input[t].sum), sum) : sum);
    });
}

template <int F>
__attribute__((flatten)) void multiply(Tile tile, int64_t blocks, const Activation* __restrict input, int tokens,
                                       const Output& out) {
    constexpr Format format = kFormats[F];
    constexpr int unit_bytes = format.packed_bytes() * kTileRows;
    alignas(64) float totals[kMaxTokens * kTileRows];
    for (int t = 0; t < tokens; t++) {
        unroll<kVectors>([&](auto v) {
            store(totals + kTileRows * t + kLanes * v, Floats{});
            prefetch<3>(out.data + t * out.stride, 4 * kLanes * v);
        });
    }
    for (; blocks > 0; blocks -= format.blocks(), tile = tile.advanced(unit_bytes)) {
        for (int block = 0; block < format.blocks(); block++, input += tokens) {
            prefetch_ahead<F>(tile.unit, block);
            Unpacked weights[kVectors];
            unroll<kVectors>([&](auto v) { weights[v] = unpack<F>(tile.unit, block, v); });
            int t = 0;
            for (; t + kTokensAtOnce <= tokens; t += kTokensAtOnce) {
                accumulate<F, kTokensAtOnce>(weights, input + t, totals + kTileRows * t);
            }
            unroll<kTokensAtOnce - 1>([&](auto fewer) {
                if (tokens - t == fewer + 1) accumulate<F, fewer + 1>(weights, input + t, totals + kTileRows * t);
            });
        }
    }
    for (int t = 0; t < tokens; t++) write_rows(out, t, totals + kTileRows * t);
}

template <int F>
__attribute__((flatten)) void quantize(const float* input, int64_t blocks, Activation* out, int stride) {
    constexpr Format format = kFormats[F];
    for (int64_t block = 0; block < blocks; block++) {
        Activation& activation = out[block * stride];
        const float peak = peak_of_block(input + kBlock * block);
        float scale = (peak < kSmallestPeak ? kSmallestPeak : peak) / 127;
        uint32_t bias = 0;
        if constexpr (format.binary_scales()) {
            const uint32_t rounded_up = (load<uint32_t>(&scale) + 0x007fffff) & 0x7f800000;
            scale = load<float>(&rounded_up);
            bias = rounded_up + (23 << 23 | 1 << 22);
        }
        int32_t sums[2];
        round_block(input + kBlock * block, 1 / scale, activation.values, sums);
        const int32_t sum = sums[0] + sums[1];
        activation.scale = format.binary_scales() ? load<float>(&bias) : scale;
        activation.sum = float(sum) * scale;
        activation.start[0] = int32_t(bias - zero_of(format) * (format.factors == Factors::PerHalf ? sums[0] : sum));
        activation.start[1] = int32_t(bias - zero_of(format) * sums[1]);
    }
}

template <int F>
void read_row(Tile tile, int64_t blocks, int row, float* out) {
    constexpr Format format = kFormats[F];
    const int lane = row % kLanes;
    for (int64_t block = 0; block < blocks; block++) {
        if (block && block % format.blocks() == 0) tile = tile.advanced(format.packed_bytes() * kTileRows);
        const Unpacked weights = unpack<F>(tile.unit, block % format.blocks(), row / kLanes);
        for (int i = 0; i < kBlock; i++) {
            const uint8_t byte = uint8_t(weights.groups[i / 4][lane] >> 8 * (i % 4));
            const int value = (kUnsignedWeights ? int(byte) : int(int8_t(byte))) - zero_of(format);
            const float scale = weights.scale[format.factors == Factors::PerHalf ? i / 16 : 0][lane];
            out[kBlock * block + i] = scale * float(value) + weights.min[lane];
        }
    }
}

}  // namespace
}  // namespace edgespec

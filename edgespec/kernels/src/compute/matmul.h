// The arithmetic of a packed matrix times tokens, for every format and instruction set. formats.h draws the layout.
//
//   for each block of the tile, and each token:
//       dot = integer dot product of 32 columns, one row a lane
//       total[token] += dot * the token's scale * scale + sum * min
//
// The integer part is exact, and the float part runs block by block whatever the number of tokens. So a token's result
// does not depend on what shares its pass. The matmul_*.h files order these loops to suit a CPU, and give the same
// bits.
#pragma once

#include "compute/prefetch.h"

namespace edgespec {
namespace {

constexpr float kSmallestPeak = 1e-25f;  // that a block of activations is scaled for; its inverse must stay finite

// What is taken from a value, as the dot product sees it, to give the weight.
constexpr int zero_of(const Format& format) { return format.value_bits() == 8 && kUnsignedWeights ? 128 : format.zero; }

template <int F>
using DotOf = Dot<kFormats[F].value_bits(), kGroups / kFormats[F].parts()>;

// Of each part of one block of kLanes rows.
struct Scales {
    Floats scale[2], min[2];
};

// One block of kLanes rows, ready to multiply.
struct Unpacked : Scales {
    Words groups[kGroups];
};

template <int F, int G>
inline Words unpack_group(const uint8_t* planes) {
    constexpr Format format = kFormats[F];
    const auto plane = [&](int index) { return load<Words>(planes + 4 * kTileRows * index); };
    const auto moved = [](Words word, int from, int to) {
        return from < to ? word << (to - from) : word >> (from - to);
    };
    if constexpr (format.bits == 6) {
        const auto pair = [&](int i) { return plane(G % 2 * 3 + i) >> (6 - 2 * i) & 0x03030303 << 2 * i; };
        return G < 6 ? plane(G) & 0x3f3f3f3f : pair(0) | pair(1) | pair(2);
    }
    Words group = format.bits == 8  ? plane(G)
                  : format.bits < 4 ? plane(G / 4) >> 2 * (G % 4) & 0x03030303
                                    : plane(G % 4) >> (G / 4 * 4) & 0x0f0f0f0f;
    if constexpr (format.bits == 3) group |= moved(plane(2), G, 2) & 0x04040404;
    if constexpr (format.bits == 5) group |= moved(plane(4), G, 4) & 0x10101010;
    if constexpr (format.codes == Codes::E2M1) group = look_up(load<Table>(kE2M1), group);
    if constexpr (format.codes == Codes::NonLinear)
        group = look_up(load<Table>(kNonLinear) ^ (kUnsignedWeights ? -128 : 0), group);
    if constexpr (format.bits == 8 && kUnsignedWeights) group ^= 0x80808080;
    return group;
}

template <int F>
inline void unpack_scales(const uint8_t* unit, int block, int vector, Scales& weights) {
    constexpr Format format = kFormats[F];
    const uint8_t* lanes = unit + 4 * kLanes * vector;
    const auto factors = [&](int plane) { return load<Words>(lanes + (format.factors_at() + 4 * plane) * kTileRows); };
    const auto signed_factor = [&](int i) { return to_floats(Ints(factors(i / 4) << (24 - 8 * (i % 4))) >> 24); };

    const Floats scale =
        format.codes == Codes::E2M1 ? from_exponents(unit + kLanes * vector) : from_halves(unit + 2 * kLanes * vector);
    const Floats min = format.has_min ? from_halves(unit + 2 * (kTileRows + kLanes * vector)) : Floats{};
    for (int part = 0; part < format.parts(); part++) {
        const int i = format.parts() * block + part;
        weights.scale[part] = scale;
        if constexpr (format.has_min) weights.min[part] = min;
        if constexpr (format.factors == Factors::PerBlock || format.factors == Factors::PerHalf) {
            weights.scale[part] *= signed_factor(i);
        } else if constexpr (format.factors == Factors::ShortPerHalf) {
            const Ints top = Ints(factors(2) << (30 - 2 * i)) >> 26 & -16;
            weights.scale[part] *= to_floats(top | Ints(factors(i / 8) >> 4 * (i % 8) & 15));
        } else if constexpr (format.factors == Factors::ScaleAndMin) {
            const Words mins = (factors(i / 4) >> 2 & 0x30303030) | (factors(2) >> (i & 4) & 0x0f0f0f0f);
            weights.scale[part] *= to_floats(Ints(factors(i / 4) >> 8 * (i % 4) & 63));
            weights.min[part] *= to_floats(Ints(mins >> 8 * (i % 4) & 63));
        } else if constexpr (format.factors == Factors::BothPerHalf) {
            const Words byte = factors(i / 4) >> 8 * (i % 4);
            weights.scale[part] *= to_floats(Ints(byte & 15));
            weights.min[part] *= to_floats(Ints(byte >> 4 & 15));
        }
    }
}

template <int F>
inline void unpack(const uint8_t* unit, int block, int vector, Unpacked& weights) {
    const uint8_t* planes = unit + kFormats[F].block_at(block) * kTileRows + 4 * kLanes * vector;
    unroll<kGroups>([&](auto g) { weights.groups[g] = unpack_group<F, g>(planes); });
    unpack_scales<F>(unit, block, vector, weights);
}

// What the integer dot product of a token's part begins from.
template <int F>
inline Ints start_of(const Activation& input, int part) {
    if constexpr (kFormats[F].has_min) return kFormats[F].binary_scales() ? Ints(splat(input.scale)) : Ints{};
    return zero_of(kFormats[F]) != 0 || kFormats[F].binary_scales() ? splat(input.start[part]) : Ints{};
}

// Adds the share of one part of a block to a token's total. `dot` began from start_of.
template <int F>
inline Floats add_part(Floats total, Ints dot, const Scales& weights, const Activation& input, int part) {
    const Floats scaled =
        kFormats[F].binary_scales() ? Floats(dot) - splat(input.scale) : to_floats(dot) * splat(input.scale);
    total = fma(scaled, weights.scale[part], total);
    return kFormats[F].has_min ? fma(weights.min[part], splat(input.sum[part]), total) : total;
}

inline void write_rows(const Output& out, int token, const void* totals) {
    if (out.rows == kTileRows)
        __builtin_memcpy(out.tokens[token] + out.first_row, totals, 4 * kTileRows);
    else
        __builtin_memcpy(out.tokens[token] + out.first_row, totals, 4 * out.rows);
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
        if constexpr (format.parts() == 1) sums[0] += sums[1];
        activation.scale = format.binary_scales() ? load<float>(&bias) : scale;
        for (int part = 0; part < 2; part++) {
            if constexpr (format.has_min)
                activation.sum[part] = float(sums[part]) * scale;
            else
                activation.start[part] = int32_t(bias - zero_of(format) * sums[part]);
        }
    }
}

template <int F>
void read_row(Tile tile, int64_t blocks, int row, float* out) {
    constexpr Format format = kFormats[F];
    const int lane = row % kLanes;
    for (int64_t block = 0; block < blocks; block++) {
        if (block && block % format.blocks() == 0) tile = tile.advanced(format.packed_bytes() * kTileRows);
        Unpacked weights = {};
        unpack<F>(tile.unit, block % format.blocks(), row / kLanes, weights);
        for (int i = 0; i < kBlock; i++) {
            const uint8_t byte = uint8_t(weights.groups[i / 4][lane] >> 8 * (i % 4));
            const int value = (kUnsignedWeights ? int(byte) : int(int8_t(byte))) - zero_of(format);
            const int part = i * format.parts() / kBlock;
            out[kBlock * block + i] = weights.scale[part][lane] * float(value) + weights.min[part][lane];
        }
    }
}

}  // namespace
}  // namespace edgespec

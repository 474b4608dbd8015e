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

#include "compute/matmul_floats.h"
#include "compute/prefetch.h"

namespace edgespec {
namespace {

constexpr float kSmallestPeak = 1e-25f;  // that a block of activations is scaled for; its inverse must stay finite

// What is taken from a value, as the dot product sees it, to give the weight.
constexpr int zero_of(const Format& format) { return format.value_bits() == 8 && kUnsignedWeights ? 128 : format.zero; }

// Bits after the point of an activation scale's mantissa, which the dot product is multiplied by. More would take it
// out of the 23 bits of the bias. See Activation.
template <int F>
constexpr int kMantissaBits =
    kDotHasFactor && !kFormats[F].binary_scales() && !kFormats[F].has_min && kFormats[F].value_bits() <= 5 ? 5 : 0;
template <int F>
constexpr bool kHasBias = kFormats[F].binary_scales() || kMantissaBits<F> != 0;

// Many formats have the same one, and so share the code that is compiled for it. Fewer than 4 bits gain nothing.
template <int F>
using DotOf = Dot<kFormats[F].value_bits() < 4 ? 4 : kFormats[F].value_bits(),
                  kFormats[F].guarded_value() ? 4 : kGroups / kFormats[F].parts()>;

// The numbers of the groups in one part of a block.
template <int First, int... G>
constexpr auto counted_from(std::integer_sequence<int, G...>) {
    return std::integer_sequence<int, First + G...>();
}
template <int Parts, int Part>
constexpr auto kGroupsOf = counted_from<Part * kGroups / Parts>(std::make_integer_sequence<int, kGroups / Parts>());

// Of each part of one block of kLanes rows.
struct Scales {
    Floats scale[2], min[2];
};

// One block of kLanes rows, ready to multiply.
struct Unpacked : Scales {
    Words groups[kGroups];
};

// A block's four nudges, in the low bits of each row's lane.
template <int F>
inline Words nudges_of(const uint8_t* unit, int block, int vector) {
    if constexpr (kFormats[F].codes != Codes::Nudged) return Words{};
    return load<Words>(unit + kFormats[F].nudges_at() * kTileRows + 4 * kLanes * vector) >> 4 * block;
}

// A group's codes, each moved up by Shift places.
template <int Bits, int G, int Shift>
inline Words codes_of(const uint8_t* planes) {
    // `count` bits from place `from` in each byte of a plane, at place `to`.
    const auto take = [&](int plane, int from, int count, int to) {
        const Words word = load<Words>(planes + 4 * kTileRows * plane);
        return (from < to ? word << (to - from) : word >> (from - to)) & 0x01010101u * ((1 << count) - 1) << to;
    };
    if constexpr (Bits == 8) {
        return take(G, 0, 8, 0);
    } else if constexpr (Bits == 6) {
        const auto pair = [&](int i) { return take(G % 2 * 3 + i, 6, 2, 2 * i); };
        return G < 6 ? take(G, 0, 6, 0) : pair(0) | pair(1) | pair(2);
    } else if constexpr (Bits == 5) {
        return take(G % 4, G / 4 * 4, 4, 0) | take(4, G, 1, 4);
    } else if constexpr (Bits == 4) {
        return take(G % 4, G / 4 * 4, 4, Shift);
    } else if constexpr (Bits == 3) {
        return G < 6 ? take(G / 2, G % 2 * 3, 3, 0) : take(G % 2, 6, 2, 0) | take(2, G, 1, 2);
    } else {
        return take(Bits * G / 8, Bits * G % 8, Bits, Shift);
    }
}

template <int F, int G>
inline Words unpack_group(const uint8_t* planes, Words nudges) {
    constexpr Format format = kFormats[F];
    Words group = codes_of<format.bits, G, format.shift()>(planes);
    if constexpr (format.codes == Codes::Nudged) group |= Words(Ints(nudges << (31 - G / 2)) >> 31) & 0x02020202;
    if constexpr (format.codes == Codes::E2M1) group = look_up(load<Table>(kE2M1), group);
    if constexpr (format.codes == Codes::Iq2) group = look_up(load<Table>(kIq2), group);
    if constexpr (format.codes == Codes::Iq3) group = look_up(load<Table>(kIq3), group);
    if constexpr (format.codes == Codes::NonLinear)
        group = look_up(load<Table>(kNonLinear) ^ (kUnsignedWeights ? -128 : 0), group);
    if constexpr (format.bits == 8 && kUnsignedWeights) group ^= 0x80808080;
    return group;
}

template <int F>
inline Words factor_plane(const uint8_t* unit, int vector, int plane) {
    return load<Words>(unit + 4 * kLanes * vector + (kFormats[F].factors_at() + 4 * plane) * kTileRows);
}

// Of a unit's i-th part, in a format whose factors are PerBlock, PerHalf, ShortPerHalf or ScaleAndMin.
template <int F>
inline Ints integer_factor(const uint8_t* unit, int vector, int i) {
    const auto factors = [&](int plane) { return factor_plane<F>(unit, vector, plane); };
    if constexpr (kFormats[F].factors == Factors::ShortPerHalf)
        return (Ints(factors(2) << (30 - 2 * i)) >> 26 & -16) | Ints(factors(i / 8) >> 4 * (i % 8) & 15);
    if constexpr (kFormats[F].factors == Factors::ScaleAndMin) return Ints(factors(i / 4) >> 8 * (i % 4) & 63);
    return Ints(factors(i / 4) << (24 - 8 * (i % 4))) >> 24;
}

// With ScaleAndMin, the factors of the min in one half of a unit: a byte for each block.
template <int F>
inline Words four_mins(const uint8_t* unit, int vector, int half) {
    return (factor_plane<F>(unit, vector, half) >> 2 & 0x30303030) |
           (factor_plane<F>(unit, vector, 2) >> 4 * half & 0x0f0f0f0f);
}

template <int F>
inline void unpack_scales(const uint8_t* unit, int block, int vector, Scales& weights) {
    constexpr Format format = kFormats[F];
    const auto factors = [&](int plane) { return factor_plane<F>(unit, vector, plane); };

    const Floats scale = !format.has_scale()     ? splat(1.0f)
                         : format.has_exponent() ? from_exponents(unit + kLanes * vector)
                                                 : from_halves(unit + 2 * kLanes * vector);
    const Floats min = format.has_min ? from_halves(unit + 2 * (kTileRows + kLanes * vector)) : Floats{};
    for (int part = 0; part < format.parts(); part++) {
        const int i = format.parts() * block + part;
        weights.scale[part] = scale;
        if constexpr (format.has_min) weights.min[part] = min;
        if constexpr (format.factors == Factors::PerBlock || format.factors == Factors::PerHalf ||
                      format.factors == Factors::ShortPerHalf) {
            weights.scale[part] *= to_floats(integer_factor<F>(unit, vector, i));
        } else if constexpr (format.factors == Factors::ScaleAndMin) {
            weights.scale[part] *= to_floats(integer_factor<F>(unit, vector, i));
            weights.min[part] *= to_floats(Ints(four_mins<F>(unit, vector, i / 4) >> 8 * (i % 4) & 63));
        } else if constexpr (format.factors == Factors::BothPerHalf) {
            const Words byte = factors(i / 4) >> 8 * (i % 4);
            weights.scale[part] *= to_floats(Ints(byte & 15));
            weights.min[part] *= to_floats(Ints(byte >> 4 & 15));
        } else if constexpr (format.factors == Factors::OddPerBlock || format.factors == Factors::OddPerHalf) {
            const Floats nibble = to_floats(Ints(factors(i / 8) >> 4 * (i % 8) & 15));
            const Floats first = scale * (float(format.first_odd) / format.divisor);
            weights.scale[part] = fma(nibble, scale * (2.0f / format.divisor), first);
        } else if constexpr (format.factors == Factors::E4M3PerHalf) {
            weights.scale[part] = from_e4m3(unit + kTileRows * i + kLanes * vector, 1.0f / format.divisor);
        }
    }
}

template <int F>
inline void unpack_groups(const uint8_t* unit, int block, int vector, Unpacked& weights) {
    const uint8_t* planes = unit + kFormats[F].block_at(block) * kTileRows + 4 * kLanes * vector;
    const Words nudges = nudges_of<F>(unit, block, vector);
    unroll<kGroups>([&](auto g) { weights.groups[g] = unpack_group<F, g>(planes, nudges); });
}

template <int F>
inline void unpack(const uint8_t* unit, int block, int vector, Unpacked& weights) {
    unpack_groups<F>(unit, block, vector, weights);
    unpack_scales<F>(unit, block, vector, weights);
}

// One group of a whole tile.
struct Group {
    Words vectors[kVectors];
};

template <int G, class AnyDot, int N>
inline void add_group(AnyDot (&dots)[N][kVectors], const Group& group, const Activation* input) {
#pragma GCC unroll 32
    for (int i = 0; i < N * kVectors; i++)
        dots[i / kVectors][i % kVectors].template add<G>(group.vectors[i % kVectors], input[i / kVectors].values);
}

// Adds the products of some groups to the dot products of N tokens, which are interleaved to hide latency.
// block.group<G>() gives the weights.
template <class AnyDot, int N, class Block, int... G>
inline void add_groups(AnyDot (&dots)[N][kVectors], Block& block, const Activation* input,
                       std::integer_sequence<int, G...>) {
    (add_group<G>(dots, block.template group<G>(), input), ...);
}

// What the integer dot product of a token's part begins from.
template <int F>
inline Ints start_of(const Activation& input, int part) {
    if constexpr (kFormats[F].has_min) return kHasBias<F> ? Ints(splat(input.scale)) : Ints{};
    return zero_of(kFormats[F]) != 0 || kHasBias<F> ? splat(input.start[part]) : Ints{};
}

// Adds the share of one part of a block to a token's total. `dot` began from start_of.
template <int F>
inline Floats add_part(Floats total, Ints dot, const Scales& weights, const Activation& input, int part) {
    const Floats scaled = kHasBias<F> ? Floats(dot) - splat(input.scale) : to_floats(dot) * splat(input.scale);
    total = fma(scaled, weights.scale[part], total);
    return kFormats[F].has_min ? fma(weights.min[part], splat(input.sum[part]), total) : total;
}

inline void write_rows(const Output& out, int token, const void* totals) {
    if (out.rows == kTileRows)
        __builtin_memcpy(out.tokens[token] + out.first_row, totals, 4 * kTileRows);
    else
        __builtin_memcpy(out.tokens[token] + out.first_row, totals, 4 * out.rows);
}

// Eight of a block's products may meet in one int16: those of the first two, or the last two, columns of the four
// groups of a half. This is the most that the activations of one sign among such eight add up to.
inline float heaviest_sum(const float* input) {
    Quad heaviest = {};
    repeat<2>([&](int half) {
        Quad above = {}, below = {};
        repeat<4>([&](int g) {
            const Quad group = load<Quad>(input + 16 * half + 4 * g);
            above += group > 0 ? group : Quad{};
            below -= group < 0 ? group : Quad{};
        });
        const Quad sums = {above[0] + above[1], above[2] + above[3], below[0] + below[1], below[2] + below[3]};
        heaviest = heaviest < sums ? sums : heaviest;
    });
    repeat<3>([&](int i) { heaviest[0] = heaviest[0] < heaviest[i + 1] ? heaviest[i + 1] : heaviest[0]; });
    return heaviest[0];
}

// Peak is the largest magnitude of the integers.
template <int F, int Peak = 127>
__attribute__((flatten)) void quantize(const float* input, int64_t blocks, Activation* out, int stride) {
    constexpr Format format = kFormats[F];
    for (int64_t block = 0; block < blocks; block++) {
        Activation& activation = out[block * stride];
        const float peak = peak_of_block(input + kBlock * block);
        float scale = (peak < kSmallestPeak ? kSmallestPeak : peak) / Peak;
        if constexpr (format.guarded_value() != 0) {
            // Rounding may add a half to each of the eight.
            const float least = heaviest_sum(input + kBlock * block) / (32767 / format.guarded_value() - 4);
            scale = scale < least ? least : scale;
        }
        uint32_t bias = 0, mantissa = 1;
        if constexpr (kHasBias<F>) {
            constexpr int kept = kMantissaBits<F>, dropped = 23 - kept;
            const uint32_t rounded_up = (load<uint32_t>(&scale) + (1 << dropped) - 1) >> dropped << dropped;
            scale = load<float>(&rounded_up);
            bias = (rounded_up & 0x7f800000) + (dropped << 23 | 1 << 22);
            mantissa = (rounded_up & 0x007fffff) >> dropped | 1 << kept;
            if constexpr (kept != 0) activation.mantissa = int32_t(mantissa * 0x00010001);
        }
        int32_t sums[2];
        round_block(input + kBlock * block, 1 / scale, activation.values, sums);
        if constexpr (format.parts() == 1) sums[0] += sums[1];
        activation.scale = kHasBias<F> ? load<float>(&bias) : scale;
        for (int part = 0; part < 2; part++) {
            if constexpr (format.has_min)
                activation.sum[part] = float(sums[part]) * scale;
            else
                activation.start[part] = int32_t(bias - zero_of(format) * sums[part] * mantissa);
        }
    }
}

template <int F>
void read_row(Tile tile, int64_t blocks, int row, float* out) {
    constexpr Format format = kFormats[F];
    const int lane = row % kLanes;
    for (int64_t block = 0; block < blocks; block++) {
        if (block && block % format.blocks == 0) tile = tile.advanced(format.packed_bytes() * kTileRows);
        Unpacked weights = {};
        unpack<F>(tile.unit, block % format.blocks, row / kLanes, weights);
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

// Reads one row's unit of a type that has a codebook, as file_units.h reads the others. An index names an entry of 8
// weights, or of 4 for IQ3. Of 8 signs, some types keep only 7: the last makes the number of negative ones even.
//
//   IQ1_S     | scale | 32 indices | 8 x (4 x 3 top bits, 3 of factor, 1 of nudge) |
//   IQ1_M     | 32 indices | 32 x (3 top bits, 1 of nudge) | 4 x (4 x 3 bits of factors, 4 of the scale) |
//   IQ2_XXS   | scale | 8 x (4 indices, 4 x 7 signs, 4 bits of factor) |
//   IQ2_XS    | scale | 32 x (9 bits of index, 7 signs) | 16 factor nibbles |
//   IQ2_S     | scale | 32 indices | 256 signs | 32 top bit pairs | 16 factor nibbles |
//   IQ3_XXS   | scale | 64 indices | 8 x (4 x 7 signs, 4 bits of factor) |
//   IQ3_S     | scale | 64 indices | 64 top bits | 256 signs | 8 factor nibbles |
//
// The codebook that these functions take has a byte for each weight of each entry: its rank among the values in use.
// IQ2 and IQ3 use positive values. IQ1 uses -1, 0 and 1, and then nudges them up or down by an eighth.
#pragma once

#include <array>

#include "compute/file_units.h"

namespace edgespec {
namespace file {

constexpr uint64_t kEachByte = 0x0101010101010101;

// For N signs, a byte for each of 8 weights: 1 if it is negative.
template <int N>
constexpr std::array<uint64_t, 1 << N> kNegatives = [] {
    std::array<uint64_t, 1 << N> table = {};
    for (uint32_t signs = 0; signs < table.size(); signs++) {
        const uint32_t all = N == 7 ? signs | __builtin_parity(signs) << 7 : signs;
        table[signs] = spread_nibble(all) | uint64_t(spread_nibble(all >> 4)) << 32;
    }
    return table;
}();

// The codes of 8 weights. Positive ones count up from the middle code, and negative ones down from just under it.
template <int Bits>
inline uint64_t signed_codes(uint64_t ranks, uint64_t negatives) {
    return ranks ^ ((kEachByte << (Bits - 1)) - negatives);
}

inline int nibble(const uint8_t* bytes, int index) { return bytes[index / 2] >> 4 * (index % 2) & 15; }

// Sets the block's factors, and gives the codes of its `eighth`, which is counted through the unit.
template <Type T>
inline uint64_t read_eight(const uint8_t* bytes, const uint8_t* codebook, int eighth, Unit& unit) {
    const int block = eighth / 4, half = eighth / 2, i = eighth % 4;
    const auto entry = [&](int index) { return read<uint64_t>(codebook + 8 * index); };
    const auto entries = [&](int first, int second) {
        return read<uint32_t>(codebook + 4 * first) | uint64_t(read<uint32_t>(codebook + 4 * second)) << 32;
    };
    if constexpr (T == Type::IQ1_S) {
        // A block that is nudged down is stored with all signs changed, and so nudged up, under a negative factor.
        const int word = read<uint16_t>(bytes + 34 + 2 * block), is_down = word >> 15;
        const uint64_t ranks = entry(bytes[2 + eighth] | (word >> 3 * i & 7) << 8);
        unit.factors[block] = (word >> 12 & 7) ^ (8 - is_down);
        return ranks ^ (~ranks << 1 & 2 * is_down * kEachByte);
    } else if constexpr (T == Type::IQ1_M) {
        const int top = nibble(bytes + 32, eighth);
        unit.factors[half] = read<uint16_t>(bytes + 48 + 2 * (half / 4)) >> 3 * (half % 4) & 7;
        unit.nudges |= uint32_t(top < 8) << eighth;
        return entry(bytes[eighth] | (top & 7) << 8);
    } else if constexpr (T == Type::IQ2_XXS) {
        const uint32_t word = read<uint32_t>(bytes + 6 + 8 * block);
        unit.factors[block] = word >> 28;
        return signed_codes<3>(entry(bytes[2 + 8 * block + i]), kNegatives<7>[word >> 7 * i & 127]);
    } else if constexpr (T == Type::IQ2_XS) {
        const int word = read<uint16_t>(bytes + 2 + 2 * eighth);
        unit.factors[half] = nibble(bytes + 66, half);
        return signed_codes<3>(entry(word & 511), kNegatives<7>[word >> 9]);
    } else if constexpr (T == Type::IQ2_S) {
        const int top = bytes[66 + block] >> 2 * i & 3;
        unit.factors[half] = nibble(bytes + 74, half);
        return signed_codes<3>(entry(bytes[2 + eighth] | top << 8), kNegatives<8>[bytes[34 + eighth]]);
    } else if constexpr (T == Type::IQ3_XXS) {
        const uint32_t word = read<uint32_t>(bytes + 66 + 4 * block);
        const uint8_t* indices = bytes + 2 + 2 * eighth;
        unit.factors[block] = word >> 28;
        return signed_codes<4>(entries(indices[0], indices[1]), kNegatives<7>[word >> 7 * i & 127]);
    } else {
        static_assert(T == Type::IQ3_S);
        const int top = bytes[66 + block] >> 2 * i;
        const uint8_t* indices = bytes + 2 + 2 * eighth;
        const uint64_t ranks = entries(indices[0] | (top & 1) << 8, indices[1] | (top & 2) << 7);
        unit.factors[block] = nibble(bytes + 106, block);
        return signed_codes<4>(ranks, kNegatives<8>[bytes[74 + eighth]]);
    }
}

}  // namespace file

template <Type T>
inline void read_codebook_unit(const uint8_t* __restrict bytes, const uint8_t* __restrict codebook,
                               Unit& __restrict unit) {
    using namespace file;
    if constexpr (T == Type::IQ1_M) {
        unit.scale = unit.nudges = 0;
        for (int i = 0; i < 4; i++) unit.scale |= bytes[49 + 2 * i] >> 4 << 4 * i;
    } else {
        unit.scale = read<uint16_t>(bytes);
    }
#pragma GCC unroll 32
    for (int eighth = 0; eighth < 32; eighth++)
        write(unit.values + 8 * eighth, read_eight<T>(bytes, codebook, eighth, unit));
}

}  // namespace edgespec

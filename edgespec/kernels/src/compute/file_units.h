// Reads one row's unit as a GGUF file stores it. This is all that differs from type to type.
//
//   Q4_0, IQ4_NL   | scale | 16 nibble bytes |
//   Q4_1           | scale | min | 16 nibble bytes |
//   Q5_0           | scale | 32 top bits | 16 nibble bytes |
//   Q5_1           | scale | min | 32 top bits | 16 nibble bytes |
//   Q8_0           | scale | 32 bytes |
//   MXFP4          | exponent | 16 nibble bytes |
//   Q2_K           | 16 factor bytes | 256 bit pairs | scale | -min |
//   Q3_K           | 256 top bits | 256 bit pairs | 12 factor bytes | scale |
//   Q4_K           | scale | -min | 12 factor bytes | 128 nibble bytes |
//   Q5_K           | scale | -min | 12 factor bytes | 256 top bits | 128 nibble bytes |
//   Q6_K           | 128 nibble bytes | 256 top bit pairs | 16 factors | scale |
//   IQ4_XS         | scale | 8 top bit pairs of factors | 8 factor nibbles | 128 nibble bytes |
//   NVFP4          | 4 factors, floats of one byte | 4 x 8 nibble bytes |
//   Q1_0           | scale | 128 bits |
//   Q2_0           | scale | 64 bit pairs |
//   TQ1_0          | 48 bytes of 5 ternary digits | 4 bytes of 4 | scale |
//   TQ2_0          | 256 bit pairs | scale |
//
// codebook_units.h has IQ1 to IQ3.
#pragma once

#include <cstring>

#include "compute/formats.h"

namespace edgespec {

struct Unit {
    uint16_t scale, min;  // half-precision floats; for MXFP4, the exponent bits of a float
    int8_t factors[16];
    uint8_t min_factors[8];
    uint32_t nudges;
    uint8_t values[256];
};

namespace file {

template <class T>
inline T read(const uint8_t* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <class T>
inline void write(uint8_t* bytes, T value) {
    std::memcpy(bytes, &value, sizeof value);
}

// N bytes give 2N values: first all low nibbles, then all high ones.
template <int N>
inline void split_nibbles(const uint8_t* __restrict bytes, uint8_t* __restrict values) {
    for (int i = 0; i < N; i++) values[i] = bytes[i] & 15;
    for (int i = 0; i < N; i++) values[N + i] = bytes[i] >> 4;
}

// Bit i of the low four becomes byte i.
constexpr uint32_t spread_nibble(uint32_t bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }

// Bit i of `bits` becomes bit 4 of value i.
inline void add_top_bits(uint32_t bits, uint8_t* values) {
    for (int group = 0; group < kGroups; group++)
        write(values + 4 * group, read<uint32_t>(values + 4 * group) | spread_nibble(bits >> 4 * group) << 4);
}

// 64 bytes give 256 values of two bits.
inline void split_pairs(const uint8_t* __restrict bytes, uint8_t* __restrict values) {
    for (int block = 0; block < 8; block++) {
        for (int i = 0; i < kBlock; i++) values[kBlock * block + i] = bytes[block / 4 * 32 + i] >> 2 * (block % 4) & 3;
    }
}

// Bit b of byte i becomes bit `place` of value i of block b.
inline void add_top_bits(const uint8_t* __restrict bytes, int place, uint8_t* __restrict values) {
    for (int block = 0; block < 8; block++) {
        for (int i = 0; i < kBlock; i++) values[kBlock * block + i] |= (bytes[i] >> block & 1) << place;
    }
}

// N bytes are fractions of 256, in base 3. They give the first digits of all, then the second ones, and so on.
template <int N, int Digits>
inline void split_ternary(const uint8_t* __restrict bytes, uint8_t* __restrict values) {
    for (int digit = 0, power = 1; digit < Digits; digit++, power *= 3) {
        for (int i = 0; i < N; i++) values[N * digit + i] = uint8_t(bytes[i] * power) * 3 >> 8;
    }
}

inline void read_k_factors(const uint8_t* bytes, Unit& unit) {
    for (int i = 0; i < 4; i++) {
        unit.factors[i] = bytes[i] & 63;
        unit.min_factors[i] = bytes[4 + i] & 63;
        unit.factors[4 + i] = (bytes[8 + i] & 15) | (bytes[i] >> 6 << 4);
        unit.min_factors[4 + i] = (bytes[8 + i] >> 4) | (bytes[4 + i] >> 6 << 4);
    }
}

}  // namespace file

template <int F>
inline void read_unit(const uint8_t* __restrict bytes, Unit& __restrict unit) {
    using namespace file;
    constexpr Format format = kFormats[F];
    constexpr bool scale_is_last = format.parts() == 2 || format.type == Type::TQ1_0 || format.type == Type::TQ2_0;
    constexpr int scale_at = scale_is_last ? format.file_bytes - format.factors_at() : 0;
    if constexpr (format.has_scale()) unit.scale = read<uint16_t>(bytes + scale_at);
    // The types with factors subtract their min.
    if constexpr (format.has_min) unit.min = read<uint16_t>(bytes + scale_at + 2) ^ (format.blocks > 1 ? 0x8000 : 0);

    if constexpr (format.type == Type::MXFP4) {
        unit.scale = bytes[0] ? bytes[0] - 1 : 0;  // halved, as kE2M1 is doubled. Scales under 2^-126 become 0
        split_nibbles<16>(bytes + 1, unit.values);
    } else if constexpr (format.type == Type::NVFP4) {
        for (int i = 0; i < 4; i++) {
            unit.factors[i] = bytes[i] == 0x7f ? 0 : bytes[i] & 0x7f;  // ggml takes NaN for 0, and ignores a sign
            split_nibbles<8>(bytes + 4 + 8 * i, unit.values + 16 * i);
        }
    } else if constexpr (format.type == Type::Q1_0) {
        for (int i = 0; i < 32; i++) write(unit.values + 4 * i, spread_nibble(bytes[2 + i / 2] >> 4 * (i % 2)));
    } else if constexpr (format.type == Type::Q2_0) {
        for (int i = 0; i < 16; i++) {
            const uint32_t byte = bytes[2 + i];
            write(unit.values + 4 * i, (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303);
        }
    } else if constexpr (format.type == Type::TQ1_0) {
        split_ternary<32, 5>(bytes, unit.values);
        split_ternary<16, 5>(bytes + 32, unit.values + 160);
        split_ternary<4, 4>(bytes + 48, unit.values + 240);
    } else if constexpr (format.type == Type::TQ2_0) {
        split_pairs(bytes, unit.values);
    } else if constexpr (format.type == Type::Q2_K) {
        std::memcpy(unit.factors, bytes, 16);
        split_pairs(bytes + 16, unit.values);
    } else if constexpr (format.type == Type::Q3_K) {
        for (int i = 0; i < 16; i++) {
            const int low = bytes[96 + i % 8] >> 4 * (i / 8) & 15, top = bytes[104 + i % 4] >> 2 * (i / 4) & 3;
            unit.factors[i] = (low | top << 4) - 32;
        }
        split_pairs(bytes + 32, unit.values);
        add_top_bits(bytes, 2, unit.values);
    } else if constexpr (format.type == Type::Q8_0) {
        std::memcpy(unit.values, bytes + 2, kBlock);
    } else if constexpr (format.factors == Factors::None) {
        split_nibbles<16>(bytes + format.file_bytes - 16, unit.values);
        if constexpr (format.bits == 5) add_top_bits(read<uint32_t>(bytes + format.file_bytes - 20), unit.values);
    } else if constexpr (format.factors == Factors::ScaleAndMin) {
        read_k_factors(bytes + 4, unit);
        for (int i = 0; i < 4; i++) split_nibbles<32>(bytes + format.file_bytes - 128 + 32 * i, unit.values + 64 * i);
        if constexpr (format.bits == 5) add_top_bits(bytes + 16, 4, unit.values);
    } else if constexpr (format.type == Type::Q6_K) {
        std::memcpy(unit.factors, bytes + 192, 16);
        for (int i = 0; i < 2; i++) split_nibbles<64>(bytes + 64 * i, unit.values + 128 * i);
        for (int block = 0; block < 8; block++) {
            const uint8_t* top = bytes + 128 + 32 * (block / 4);
            for (int i = 0; i < kBlock; i++) unit.values[kBlock * block + i] |= (top[i] >> 2 * (block % 4) & 3) << 4;
        }
    } else {
        static_assert(format.type == Type::IQ4_XS);
        const uint32_t top = read<uint16_t>(bytes + 2), low = read<uint32_t>(bytes + 4);
        for (int block = 0; block < 8; block++) {
            unit.factors[block] = int((low >> 4 * block & 15) | (top >> 2 * block & 3) << 4) - 32;
            split_nibbles<16>(bytes + 8 + 16 * block, unit.values + kBlock * block);
        }
    }
}

}  // namespace edgespec

// The weight formats, and the one layout that all of them are packed into.
//
// A matrix is cut into tiles of R rows, where R belongs to the instruction set. A tile is a run of
// units, and a unit holds 32 columns (one block) or 256 (eight blocks) of all R rows:
//
//   tile    | unit | unit | ...
//   unit    | scale: R halves | min: R halves* | factor planes* | block | block | ...    * if any
//   block   | plane | plane | ...           as many planes as a weight has bits
//   plane   | row 0: 4 bytes | row 1: 4 bytes | ... | row R-1: 4 bytes |
//
// Units take turns between the two halves of the matrix's memory, because a core reads two streams faster than one.
//
// A 32-bit lane of a vector belongs to one row, and no sum ever crosses lanes. A block's columns
// form eight groups of four, and the four bytes of a lane serve the four columns of a group:
//
//   8 bits   plane g is group g
//   2 bits   bits 2g, 2g + 1 of plane 0 (1) are group g (g + 4)
//   3 bits   as 2, and bit g of each byte of plane 2 is the top bit of group g
//   4 bits   plane g holds group g in its low nibbles, and group g + 4 in its high nibbles
//   5 bits   as 4, and bit g of each byte of plane 4 is the top bit of group g
//   6 bits   plane g holds group g in its low 6 bits. The top 2 of planes 0 to 2 are group 6, and of 3 to 5 group 7
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgespec {

constexpr int kBlock = 32;  // columns that share one activation scale
constexpr int kGroups = 8;  // groups of four columns in a block

// Numbered as in GGUF files.
enum class Type : int {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    I32 = 26,
    BF16 = 30,
    MXFP4 = 39,
};

// Matrices of these types are multiplied where they lie, and never packed.
constexpr bool is_float(Type type) { return type == Type::F32 || type == Type::F16 || type == Type::BF16; }

// How the blocks of a unit refine the unit's scale and min.
enum class Factors {
    None,          // a unit is one block
    PerBlock,      // 2 planes: a signed byte for each block
    PerHalf,       // 4 planes: a signed byte for each 16 columns
    ShortPerHalf,  // 6 signed bits for each 16 columns: 2 planes with their low 4 bits, and 1 with their top 2
    ScaleAndMin,   // 2 planes with a byte for each block (6 bits of scale, then the min's top 2),
                   // and 1 plane with the mins' low 4 bits: blocks 0 to 3 in the low nibbles, and 4 to 7 in the high
    BothPerHalf,   // 4 planes: a byte for each 16 columns (4 bits of scale, then 4 of min)
};

// What the bits of a weight stand for.
enum class Codes {
    Linear,     // themselves
    NonLinear,  // one of kNonLinear
    E2M1,       // one of kE2M1. The scale is a power of two, and takes one byte: the exponent bits of a float
};
alignas(16) constexpr int8_t kNonLinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};
// Twice the 4-bit floats, plus 12, because unsigned values multiply faster.
alignas(16) constexpr int8_t kE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A weight is  scale * factor * (value - zero) + min * min_factor. No format has both a zero and a min.
struct Format {
    Type type;
    int file_bytes;  // of one row's unit in the file
    int bits;
    int zero;
    bool has_min;
    Codes codes;
    Factors factors;

    constexpr int blocks() const { return factors == Factors::None ? 1 : 8; }
    constexpr int columns() const { return blocks() * kBlock; }
    // Of a block, each with factors of its own.
    constexpr int parts() const {
        return factors == Factors::PerHalf || factors == Factors::ShortPerHalf || factors == Factors::BothPerHalf ? 2
                                                                                                                  : 1;
    }
    // Of a value as the dot product sees it. Only values of 8 bits are signed.
    constexpr int value_bits() const { return codes == Codes::NonLinear ? 8 : codes == Codes::E2M1 ? 5 : bits; }
    // Activation scales are powers of two, which saves a multiplication in each block and costs half a bit.
    // llama.cpp rounds as coarsely for these types: it has one scale for 256 activations.
    constexpr bool binary_scales() const { return factors != Factors::None; }
    constexpr int factor_planes() const {
        if (factors == Factors::PerHalf || factors == Factors::BothPerHalf) return 4;
        return factors == Factors::None ? 0 : factors == Factors::PerBlock ? 2 : 3;
    }
    // Offsets within a packed unit, per row: multiply by R.
    constexpr int factors_at() const { return codes == Codes::E2M1 ? 1 : has_min ? 4 : 2; }
    constexpr int block_at(int block) const { return factors_at() + 4 * (factor_planes() + bits * block); }
    constexpr int packed_bytes() const { return block_at(blocks()); }
};

constexpr Format kFormats[] = {
    {Type::Q4_0, 18, 4, 8, false, Codes::Linear, Factors::None},
    {Type::Q4_1, 20, 4, 0, true, Codes::Linear, Factors::None},
    {Type::Q5_0, 22, 5, 16, false, Codes::Linear, Factors::None},
    {Type::Q5_1, 24, 5, 0, true, Codes::Linear, Factors::None},
    {Type::Q8_0, 34, 8, 0, false, Codes::Linear, Factors::None},
    {Type::Q2_K, 84, 2, 0, true, Codes::Linear, Factors::BothPerHalf},
    {Type::Q3_K, 110, 3, 4, false, Codes::Linear, Factors::ShortPerHalf},
    {Type::Q4_K, 144, 4, 0, true, Codes::Linear, Factors::ScaleAndMin},
    {Type::Q5_K, 176, 5, 0, true, Codes::Linear, Factors::ScaleAndMin},
    {Type::Q6_K, 210, 6, 32, false, Codes::Linear, Factors::PerHalf},
    {Type::IQ4_NL, 18, 4, 0, false, Codes::NonLinear, Factors::None},
    {Type::IQ4_XS, 136, 4, 0, false, Codes::NonLinear, Factors::PerBlock},
    {Type::MXFP4, 17, 4, 12, false, Codes::E2M1, Factors::None},
};
constexpr int kFormatCount = sizeof(kFormats) / sizeof(kFormats[0]);

// Where the first two units of a tile lie. Each later one follows the one before the last.
struct Tile {
    const uint8_t *unit, *next;

    constexpr Tile advanced(size_t unit_bytes) const { return {next, unit + unit_bytes}; }
};

// The index of a type in kFormats, or -1.
constexpr int format_of(Type type) {
    for (int index = 0; index < kFormatCount; index++) {
        if (kFormats[index].type == type) return index;
    }
    return -1;
}

}  // namespace edgespec

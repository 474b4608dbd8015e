// The weight formats, and the one layout that all of them are packed into.
//
// A matrix is cut into tiles of R rows, where R belongs to the instruction set. A tile is a run of
// units, and a unit holds one to eight blocks of 32 columns of all R rows:
//
//   tile    | unit | unit | ...
//   unit    | scale: R halves* | min: R halves* | factor planes* | nudge plane* | block | block | ...    * if any
//   block   | plane | plane | ...           as many planes as a weight has bits
//   plane   | row 0: 4 bytes | row 1: 4 bytes | ... | row R-1: 4 bytes |
//
// Units take turns between the two halves of the matrix's memory, because a core reads two streams faster than one.
//
// A 32-bit lane of a vector belongs to one row, and no sum ever crosses lanes. A block's columns
// form eight groups of four, and the four bytes of a lane serve the four columns of a group:
//
//   8 bits   plane g is group g
//   1 bit    bit g of the plane is group g
//   2 bits   bits 2g, 2g + 1 of plane 0 (1) are group g (g + 4)
//   3 bits   plane p holds groups 2p and 2p + 1 in its low 6 bits. The top 2 of plane 0 (1) are the low bits of
//            group 6 (7), and those of plane 2 are the top bits of both
//   4 bits   plane g holds group g in its low nibbles, and group g + 4 in its high nibbles
//   5 bits   as 4, and bit g of each byte of plane 4 is the top bit of group g
//   6 bits   plane g holds group g in its low 6 bits. The top 2 of planes 0 to 2 are group 6, and of 3 to 5 group 7
//
// A file's IQ1 to IQ3 weights are entries of a codebook, which only a gather could look up. But the entries use few
// different values, so here each weight has bits of its own. That loses nothing, and takes more memory than the file.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgespec {

constexpr int kBlock = 32;      // columns that share one activation scale
constexpr int kGroups = 8;      // groups of four columns in a block
constexpr int kUnitBlocks = 8;  // of the largest units, and a multiple of any other's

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
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    I32 = 26,
    IQ1_M = 29,
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
    F8_E4M3 = 43,
};

constexpr bool is_float(Type type) { return type == Type::F32 || type == Type::F16 || type == Type::BF16; }

// How the blocks of a unit refine the unit's scale and min.
enum class Factors {
    None,          // they do not
    PerBlock,      // 2 planes: a signed byte for each block
    PerHalf,       // 4 planes: a signed byte for each 16 columns
    ShortPerHalf,  // 6 signed bits for each 16 columns: 2 planes with their low 4 bits, and 1 with their top 2
    ScaleAndMin,   // 2 planes with a byte for each block (6 bits of scale, then the min's top 2),
                   // and 1 plane with the mins' low 4 bits: blocks 0 to 3 in the low nibbles, and 4 to 7 in the high
    BothPerHalf,   // 4 planes: a byte for each 16 columns (4 bits of scale, then 4 of min)
    OddPerBlock,   // 1 plane: a nibble n for each block. The factor is (first_odd + 2n) / divisor
    OddPerHalf,    // 2 planes: the same for each 16 columns
    E4M3PerHalf,   // R floats of one byte for each 16 columns, over the divisor. The unit has no scale
};

// What the bits of a weight stand for.
enum class Codes {
    Linear,     // themselves
    Doubled,    // twice themselves, which less an odd zero gives the odd numbers
    Eightfold,  // eight times themselves
    Nudged,     // the same, plus 2 where the nudge plane says so. It has a bit for each 8 columns
    NonLinear,  // one of kNonLinear
    E2M1,       // one of kE2M1
    Iq2,        // one of kIq2
    Iq3,        // one of kIq3
};
alignas(16) constexpr int8_t kNonLinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};
// Twice the 4-bit floats, plus 12, because unsigned values multiply faster.
alignas(16) constexpr int8_t kE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
// 43, plus or minus 8, 25 or 43. In this table and the next, inverting a code's bits changes the weight's sign.
alignas(16) constexpr int8_t kIq2[16] = {0, 0, 18, 35, 51, 68, 86, 0};
// 31, plus or minus 2, 6 ... 26 or 31.
alignas(16) constexpr int8_t kIq3[16] = {0, 5, 9, 13, 17, 21, 25, 29, 33, 37, 41, 45, 49, 53, 57, 62};

// A weight is  scale * factor * (value - zero) + min * min_factor. No format has both a zero and a min.
struct Format {
    Type type;
    int file_bytes;  // of one row's unit in the file
    int blocks;      // in a unit
    int bits;
    int zero;
    bool has_min;
    Codes codes;
    Factors factors;
    int divisor = 1, first_odd = 1;  // see Factors

    constexpr int columns() const { return blocks * kBlock; }
    // Of a block, each with factors of its own.
    constexpr int parts() const {
        const bool is_whole = factors == Factors::None || factors == Factors::PerBlock ||
                              factors == Factors::ScaleAndMin || factors == Factors::OddPerBlock;
        return is_whole ? 1 : 2;
    }
    // By how many places a code moves up to become its value.
    constexpr int shift() const {
        return codes == Codes::Doubled ? 1 : codes == Codes::Eightfold || codes == Codes::Nudged ? 3 : 0;
    }
    // The largest value, if products of four groups could overflow an int16 with it; or else 0. Activations are then
    // rounded so that they do not, which is far quicker than widening the sums more often. See heaviest_sum.
    constexpr int guarded_value() const { return codes == Codes::Iq2 || codes == Codes::Iq3 ? 2 * zero : 0; }
    // Of a value as the dot product sees it. Only values of 8 bits are signed. Guarded ones add up as those of 5 do.
    constexpr int value_bits() const {
        return codes == Codes::NonLinear ? 8 : codes == Codes::E2M1 || guarded_value() ? 5 : bits + shift();
    }
    // Activation scales are powers of two, which saves a multiplication in each block and costs half a bit.
    // llama.cpp rounds as coarsely for these types: it has one scale for 256 activations.
    constexpr bool binary_scales() const { return blocks == kUnitBlocks; }
    // The scale is a power of two, and takes one byte: the exponent bits of a float.
    constexpr bool has_exponent() const { return type == Type::MXFP4; }
    constexpr bool has_codebook() const { return factors == Factors::OddPerBlock || factors == Factors::OddPerHalf; }
    constexpr bool has_scale() const { return factors != Factors::E4M3PerHalf; }
    constexpr int factor_planes() const {
        switch (factors) {
            case Factors::None: return 0;
            case Factors::OddPerBlock:
            case Factors::E4M3PerHalf: return 1;
            case Factors::PerBlock:
            case Factors::OddPerHalf: return 2;
            case Factors::ShortPerHalf:
            case Factors::ScaleAndMin: return 3;
            default: return 4;
        }
    }
    // Offsets within a packed unit, per row: multiply by R.
    constexpr int factors_at() const { return !has_scale() ? 0 : has_exponent() ? 1 : has_min ? 4 : 2; }
    constexpr int nudges_at() const { return factors_at() + 4 * factor_planes(); }
    constexpr int block_at(int block) const { return nudges_at() + 4 * ((codes == Codes::Nudged) + bits * block); }
    constexpr int packed_bytes() const { return block_at(blocks); }
};

// Matrices of any other type are multiplied where they lie: see matmul_floats.h.
constexpr Format kFormats[] = {
    {Type::Q4_0, 18, 1, 4, 8, false, Codes::Linear, Factors::None},
    {Type::Q4_1, 20, 1, 4, 0, true, Codes::Linear, Factors::None},
    {Type::Q5_0, 22, 1, 5, 16, false, Codes::Linear, Factors::None},
    {Type::Q5_1, 24, 1, 5, 0, true, Codes::Linear, Factors::None},
    {Type::Q8_0, 34, 1, 8, 0, false, Codes::Linear, Factors::None},
    {Type::Q2_K, 84, 8, 2, 0, true, Codes::Linear, Factors::BothPerHalf},
    {Type::Q3_K, 110, 8, 3, 4, false, Codes::Linear, Factors::ShortPerHalf},
    {Type::Q4_K, 144, 8, 4, 0, true, Codes::Linear, Factors::ScaleAndMin},
    {Type::Q5_K, 176, 8, 5, 0, true, Codes::Linear, Factors::ScaleAndMin},
    {Type::Q6_K, 210, 8, 6, 32, false, Codes::Linear, Factors::PerHalf},
    {Type::IQ4_NL, 18, 1, 4, 0, false, Codes::NonLinear, Factors::None},
    {Type::IQ4_XS, 136, 8, 4, 0, false, Codes::NonLinear, Factors::PerBlock},
    {Type::MXFP4, 17, 1, 4, 12, false, Codes::E2M1, Factors::None},
    {Type::NVFP4, 36, 2, 4, 12, false, Codes::E2M1, Factors::E4M3PerHalf, 2},
    {Type::Q1_0, 18, 4, 1, 1, false, Codes::Doubled, Factors::None},
    {Type::Q2_0, 18, 2, 2, 1, false, Codes::Linear, Factors::None},
    {Type::TQ1_0, 54, 8, 2, 1, false, Codes::Linear, Factors::None},
    {Type::TQ2_0, 66, 8, 2, 1, false, Codes::Linear, Factors::None},
    {Type::IQ1_S, 50, 8, 2, 7, false, Codes::Eightfold, Factors::OddPerBlock, 8, -15},
    {Type::IQ1_M, 56, 8, 2, 9, false, Codes::Nudged, Factors::OddPerHalf, 8},
    {Type::IQ2_XXS, 66, 8, 3, 43, false, Codes::Iq2, Factors::OddPerBlock, 8},
    {Type::IQ2_XS, 74, 8, 3, 43, false, Codes::Iq2, Factors::OddPerHalf, 8},
    {Type::IQ2_S, 82, 8, 3, 43, false, Codes::Iq2, Factors::OddPerHalf, 8},
    {Type::IQ3_XXS, 98, 8, 4, 31, false, Codes::Iq3, Factors::OddPerBlock, 2},
    {Type::IQ3_S, 110, 8, 4, 15, false, Codes::Doubled, Factors::OddPerBlock},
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

// The format whose loops a format runs on. Some differ only in the file, and are the same once packed.
constexpr int loops_of(int format) {
    const Type type = kFormats[format].type;
    return format_of(type == Type::TQ1_0 ? Type::TQ2_0 : type == Type::IQ2_XS ? Type::IQ2_S : type);
}

}  // namespace edgespec

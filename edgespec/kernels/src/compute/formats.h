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
//   4 bits   plane g holds group g in its low nibbles, and group g + 4 in its high nibbles
//   5 bits   as 4, and bit g of each byte of plane 4 is the top bit of group g
//   6 bits   as 4, and bits 2g, 2g + 1 of plane 4 (5) are the top bits of group g (g + 4)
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
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
};

// How the blocks of a unit refine the unit's scale and min.
enum class Factors {
    None,         // a unit is one block
    PerBlock,     // 2 planes: a signed byte for each block
    PerHalf,      // 4 planes: a signed byte for each 16 columns
    ScaleAndMin,  // 2 planes with a byte for each block (6 bits of scale, then the min's top 2),
                  // and 1 plane with a nibble for each block (the min's low 4)
};

// A weight is  scale * factor * (value - zero) + min * min_factor.
struct Format {
    Type type;
    int file_bytes;  // of one row's unit in the file
    int bits;
    int zero;
    bool has_min;
    bool has_table;  // the four bits choose a value from kTable
    Factors factors;

    constexpr int blocks() const { return factors == Factors::None ? 1 : 8; }
    constexpr int columns() const { return blocks() * kBlock; }
    constexpr bool signed_values() const { return bits == 8 || has_table; }
    // Activation scales are powers of two, which saves a multiplication in each block and costs half a bit.
    // llama.cpp rounds as coarsely for these types: it has one scale for 256 activations.
    constexpr bool binary_scales() const { return factors != Factors::None; }
    constexpr int factor_planes() const {
        return factors == Factors::None ? 0 : factors == Factors::PerBlock ? 2 : factors == Factors::PerHalf ? 4 : 3;
    }
    // Offsets within a packed unit, per row: multiply by R.
    constexpr int factors_at() const { return has_min ? 4 : 2; }
    constexpr int block_at(int block) const { return factors_at() + 4 * (factor_planes() + bits * block); }
    constexpr int packed_bytes() const { return block_at(blocks()); }
};

constexpr Format kFormats[] = {
    {Type::Q4_0, 18, 4, 8, false, false, Factors::None},
    {Type::Q4_1, 20, 4, 0, true, false, Factors::None},
    {Type::Q5_0, 22, 5, 16, false, false, Factors::None},
    {Type::Q5_1, 24, 5, 0, true, false, Factors::None},
    {Type::Q8_0, 34, 8, 0, false, false, Factors::None},
    {Type::Q4_K, 144, 4, 0, true, false, Factors::ScaleAndMin},
    {Type::Q5_K, 176, 5, 0, true, false, Factors::ScaleAndMin},
    {Type::Q6_K, 210, 6, 32, false, false, Factors::PerHalf},
    {Type::IQ4_NL, 18, 4, 0, false, true, Factors::None},
    {Type::IQ4_XS, 136, 4, 0, false, true, Factors::PerBlock},
};
constexpr int kFormatCount = sizeof(kFormats) / sizeof(kFormats[0]);

alignas(16) constexpr int8_t kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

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

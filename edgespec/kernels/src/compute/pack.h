// Rewrites a matrix from the file's rows into tiles. formats.h draws the layout.
#pragma once

#include "compute/formats.h"

namespace edgespec {

struct PackedMatrix {
    int format;  // index into kFormats
    int64_t rows, columns;
    int tile_rows;
    uint8_t* data;
    int64_t experts = 1;  // matrices of this shape, one after the other. Each begins a new tile

    // These follow from the above. They are kept because a small tile takes less than a microsecond.
    int64_t tiles = (rows + tile_rows - 1) / tile_rows;    // of one expert
    int64_t units = columns / kFormats[format].columns();  // of one tile
    size_t unit_bytes = size_t(kFormats[format].packed_bytes()) * tile_rows, tile_bytes = units * unit_bytes;
    size_t half_bytes = (experts * tiles * units / 2 + 1) * unit_bytes;

    int rows_in(int64_t tile) const { return tile + 1 < tiles ? tile_rows : int(rows - tile * tile_rows); }
    size_t bytes() const { return 2 * half_bytes; }
    // Units are counted through all tiles, and tiles through all experts.
    uint8_t* unit(int64_t index) const { return data + index % 2 * half_bytes + index / 2 * unit_bytes; }
    Tile tile(int64_t index) const { return {unit(index * units), unit(index * units + 1)}; }
};

// Fills matrix.data from `file`, on up to `threads` threads. Rows past the last are zero.
// Some types need a codebook, which codebook_units.h describes.
void pack(const PackedMatrix& matrix, const uint8_t* file, const uint8_t* codebook, int threads);

}  // namespace edgespec

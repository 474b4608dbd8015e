#include "compute/pack.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "compute/codebook_units.h"

namespace edgespec {
namespace {

constexpr size_t kBytesPerThread = 1 << 20;  // less than this is packed sooner than a thread starts

// The 32 values of a block as one lane of each of its planes.
template <int Bits>
void to_planes(const uint8_t* values, uint32_t (&planes)[Bits]) {
    uint32_t groups[kGroups];
    std::memcpy(groups, values, kBlock);
    if constexpr (Bits == 8) {
        std::memcpy(planes, groups, kBlock);
    } else if constexpr (Bits == 6) {
        for (int g = 0; g < 6; g++) planes[g] = groups[g] | (groups[6 + g / 3] >> 2 * (g % 3) & 0x03030303) << 6;
    } else if constexpr (Bits == 3) {
        const uint32_t rest[3] = {groups[6], groups[7], (groups[6] >> 2 & 0x01010101) | (groups[7] >> 1 & 0x02020202)};
        for (int p = 0; p < 3; p++) planes[p] = groups[2 * p] | groups[2 * p + 1] << 3 | (rest[p] & 0x03030303) << 6;
    } else if constexpr (Bits < 3) {
        for (int g = 0; g < kGroups; g++) planes[Bits * g / 8] |= groups[g] << Bits * g % 8;
    } else {
        for (int g = 0; g < 4; g++) planes[g] = (groups[g] & 0x0f0f0f0f) | (groups[g + 4] & 0x0f0f0f0f) << 4;
        for (int g = 0; g < kGroups; g++) {
            if constexpr (Bits == 5) planes[4] |= (groups[g] >> 4 & 0x01010101) << g;
        }
    }
}

template <int F>
void write_unit(const Unit& unit, int row, int tile_rows, uint8_t* packed) {
    constexpr Format format = kFormats[F];
    const auto write_planes = [&](int at, const uint32_t* planes, int count) {
        for (int p = 0; p < count; p++) std::memcpy(packed + (at + 4 * p) * tile_rows + 4 * row, planes + p, 4);
    };
    if constexpr (format.has_exponent())
        packed[row] = uint8_t(unit.scale);
    else if constexpr (format.has_scale())
        std::memcpy(packed + 2 * row, &unit.scale, 2);
    if constexpr (format.has_min) std::memcpy(packed + 2 * (tile_rows + row), &unit.min, 2);

    uint32_t factors[4] = {};
    if constexpr (format.factors == Factors::ScaleAndMin) {
        for (int block = 0; block < 8; block++) {
            factors[block / 4] |= uint32_t(unit.factors[block] | unit.min_factors[block] >> 4 << 6) << 8 * (block % 4);
            factors[2] |= uint32_t(unit.min_factors[block] & 15) << (block % 4 * 8 + block / 4 * 4);
        }
    } else if constexpr (format.factors == Factors::ShortPerHalf) {
        for (int i = 0; i < 16; i++) {
            factors[i / 8] |= uint32_t(unit.factors[i] & 15) << 4 * (i % 8);
            factors[2] |= uint32_t(unit.factors[i] >> 4 & 3) << 2 * i;
        }
    } else if constexpr (format.factors == Factors::OddPerBlock || format.factors == Factors::OddPerHalf) {
        for (int i = 0; i < 8 * format.parts(); i++) factors[i / 8] |= uint32_t(unit.factors[i]) << 4 * (i % 8);
    } else {
        std::memcpy(factors, unit.factors, 4 * format.factor_planes());
    }
    if constexpr (format.factors == Factors::E4M3PerHalf) {
        for (int i = 0; i < 4; i++) packed[i * tile_rows + row] = unit.factors[i];
    } else {
        write_planes(format.factors_at(), factors, format.factor_planes());
    }
    if constexpr (format.codes == Codes::Nudged) write_planes(format.nudges_at(), &unit.nudges, 1);

    for (int block = 0; block < format.blocks; block++) {
        uint32_t planes[format.bits] = {};
        to_planes<format.bits>(unit.values + kBlock * block, planes);
        write_planes(format.block_at(block), planes, format.bits);
    }
}

template <int F>
void pack_tile(const PackedMatrix& matrix, const uint8_t* file, const uint8_t* codebook, int64_t tile) {
    constexpr Format format = kFormats[F];
    const int64_t units = matrix.units, first = tile % matrix.tiles * matrix.tile_rows;
    file += tile / matrix.tiles * matrix.rows * units * format.file_bytes;
    const int tile_rows = matrix.tile_rows, rows = int(std::min<int64_t>(tile_rows, matrix.rows - first));
    for (int64_t index = 0; index < units; index++) {
        uint8_t* packed = matrix.unit(tile * units + index);
        if (rows < tile_rows) std::memset(packed, 0, matrix.unit_bytes);
        for (int row = 0; row < rows; row++) {
            const uint8_t* bytes = file + ((first + row) * units + index) * format.file_bytes;
            Unit unit;
            if constexpr (format.has_codebook())
                read_codebook_unit<format.type>(bytes, codebook, unit);
            else
                read_unit<F>(bytes, unit);
            write_unit<F>(unit, row, tile_rows, packed);
        }
    }
}

template <int... F>
auto packer_of(int format, std::integer_sequence<int, F...>) {
    constexpr decltype(&pack_tile<0>) packers[] = {pack_tile<F>...};
    return packers[format];
}

}  // namespace

void pack(const PackedMatrix& matrix, const uint8_t* file, const uint8_t* codebook, int threads) {
    const auto packer = packer_of(matrix.format, std::make_integer_sequence<int, kFormatCount>());
    const int64_t tiles = matrix.experts * matrix.tiles, batch = 1 + kBytesPerThread / 8 / matrix.tile_bytes;
    std::atomic<int64_t> next{0};
    const auto work = [&] {
        for (int64_t first; (first = next.fetch_add(batch)) < tiles;) {
            for (int64_t tile = first; tile < std::min(first + batch, tiles); tile++)
                packer(matrix, file, codebook, tile);
        }
    };
    std::vector<std::thread> helpers;
    try {
        while (helpers.size() + 1 < std::min<size_t>(threads, matrix.bytes() / kBytesPerThread)) {
            helpers.emplace_back(work);
        }
    } catch (const std::system_error&) {
        // The threads that did start share the work.
    }
    work();
    for (auto& helper : helpers) helper.join();
}

}  // namespace edgespec

// Fetches packed weights before a product needs them, in two steps: from far ahead into the second-level cache, which
// has more misses in flight, and from near into the first.
#pragma once

namespace edgespec {
namespace {

constexpr int kTileRows = kLanes * kVectors;
constexpr int kNearBytes = 768;
constexpr int kPageBytes = 4096;  // that a hardware prefetcher stays within, even in a huge page

// A block's share of a unit, in bytes and in cache lines.
template <int F>
constexpr int kBlockBytes = kFormats[F].packed_bytes() * kTileRows / kFormats[F].blocks;
template <int F>
constexpr int kBlockLines = (kBlockBytes<F> + 63) / 64;

// The first step, for the block at `ahead`.
//
// Intel's hardware prefetcher follows each page on its own, and runs only a little ahead in each. So there, each line
// comes from another page. While the blocks cross a page, they fetch one more slice of it and of each of the next ones:
//
//   this page | done | done | now  |    next | done | now  |      |    next | now  |      |      |
template <int F>
inline void prefetch_far(const uint8_t* ahead) {
    constexpr int lines = kBlockLines<F>;
    if (!kSpreadsPrefetches) return repeat<lines>([&](int line) { prefetch<2>(ahead, 64 * line); });
    const ptrdiff_t in_page = uintptr_t(ahead) % kPageBytes, in_slice = size_t(in_page) / lines;
    repeat<lines>([&](int slice) {
        prefetch<2>(ahead, in_slice - in_page + (lines - 1 - slice) * kPageBytes + slice * kPageBytes / lines);
    });
}

template <int F>
inline void prefetch_block(const uint8_t* unit, const uint8_t* unit_ahead, int block, int tokens) {
    const int at = block * kBlockBytes<F>;
    if (kSpreadsPrefetches) {
        prefetch_far<F>(unit_ahead + at);
        // With so little arithmetic to hide them, near fetches only hold up the far ones.
        if (tokens > 2) repeat<kBlockLines<F>>([&](int line) { prefetch<3>(unit, at + 64 * line + kNearBytes); });
        return;
    }
    repeat<kBlockLines<F>>([&](int line) {
        prefetch<2>(unit_ahead, at + 64 * line);
        prefetch<3>(unit, at + 64 * line + kNearBytes);
    });
}

}  // namespace
}  // namespace edgespec

// Fetches keys and values a little before attention reads them.
//
// The fetches keep pace with the work: a burst would stall, and memory would then idle while the rest is computed.
// They go through a few cells side by side, because the CPU's own prefetcher then follows each of those too.
#pragma once

namespace edgespec {
namespace {

// Work is counted in multiplications of a vector of terms. Reading one from the cache costs about this many.
constexpr int kReadingWork = 3;

class CellPrefetcher {
  public:
    // For `heads` neighbouring heads of each cell. `room` is for an address of each kPieceBytes of a span.
    CellPrefetcher(const Attention& attention, int first_head, int heads, uintptr_t* room)
        : attention_(attention), first_head_(first_head), heads_(heads), room_(room), next_(room), end_(room) {}

    static constexpr int kPieceBytes = 128;

    void clear() { next_ = end_ = room_; }

    // Of a span that need not exist, and only its first kSpanPositions columns.
    EDGESPEC_LOOP void add(const CacheView& cache, int span) {
        if (span == attention_.segment_starts[attention_.segments] || cache.dimension_stride) return;
        const int32_t *starts = attention_.span_starts + span, *cells = attention_.cells + starts[0];
        const size_t bytes = heads_ * (cache.type == Type::F16 ? 2 * cache.size : cache.size / kBlock * (2 + kBlock));
        const uintptr_t heads = uintptr_t(cache.data) + first_head_ * cache.head_stride;
        uintptr_t* end = end_;
        for (int c = 0, count = starts[1] - starts[0]; c < count && c < kSpanPositions; c += kStreams) {
            uintptr_t firsts[kStreams];
            repeat<kStreams>([&](int i) { firsts[i] = heads + size_t(cells[c + i]) * cache.cell_stride; });
            for (size_t at = 0; at < bytes; at += kPieceBytes, end += kStreams)
                repeat<kStreams>([&](int i) { end[i] = firsts[i] + at; });
        }
        end_ = end;
    }

    // All that was added will have been fetched after so much work.
    void spread_over(int work) { credit_ = 0, cost_ = work / int(end_ - next_ + 1), advance(0); }

    void advance(int work) {
        const uintptr_t* next = next_;
        int credit = credit_ + work;
        for (; credit >= cost_ && next != end_; credit -= cost_, next++)
            repeat<kPieceBytes / 64>([&](int line) { prefetch<2>(nullptr, *next + 64 * line); });
        next_ = next, credit_ = next == end_ ? 0 : credit;
    }

  private:
    static constexpr int kStreams = 8;

    const Attention& attention_;
    const int first_head_, heads_;
    uintptr_t* const room_;
    const uintptr_t* next_;
    uintptr_t* end_;
    int credit_ = 0, cost_ = 0;  // in work; the cost is of a piece
};

}  // namespace
}  // namespace edgespec

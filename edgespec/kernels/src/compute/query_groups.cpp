#include "compute/query_groups.h"

#include <algorithm>
#include <cmath>

namespace edgespec {
namespace {

// Queries of a group share the work of converting its cells, but each one also scans the cells of the others. So a
// query joins if it differs from the group in few cells: a tree's siblings, or the ends after a long common prefix.
constexpr int kFewCells = 32, kFewShare = 8;

}  // namespace

GroupQueriesJob::GroupQueriesJob(const Visibility& visibility)
    : visibility_(visibility),
      seen_(new uint8_t[visibility.columns]),
      order_(new Ranked[visibility.columns]),
      cells_(new int32_t[visibility.mask.counts[0] * most_columns()]),
      span_starts_(new int32_t[visibility.mask.counts[0] * most_columns()]),
      segment_starts_(new int32_t[visibility.mask.counts[0] * most_columns()]),
      sights_(new Sight[visibility.mask.counts[0] * most_columns()]),
      masks_(new uint16_t[visibility.mask.counts[0] * most_columns()]),
      summary_(new uint16_t[visibility.columns]) {
    groups_.reserve(visibility.mask.counts[0]);
}

uint64_t GroupQueriesJob::position_of(uint32_t cell) const {
    const uint32_t position = visibility_.positions[cell];
    if (!visibility_.places) return position;
    const uint16_t x = visibility_.places[cell].x - position, y = visibility_.places[cell].y - position;
    return x || y ? (position + uint64_t(1)) << 32 | uint32_t(y / 8) << 19 | x << 3 | y % 8 : position;
}

const uint16_t* GroupQueriesJob::mask_of(int query) const {
    const uint16_t* row = visibility_.mask.at(query, 0, 0);
    const int heads = int(visibility_.mask.counts[1]), columns = visibility_.columns;
    uint16_t* const summary = summary_.get();
    if (visibility_.is_wide) {
        const float* wide = reinterpret_cast<const float*>(row);
        std::transform(wide, wide + columns, summary, [](float value) { return value == -INFINITY ? kHiddenHalf : 0; });
        return summary;
    }
    if (heads == 1) return row;
    std::fill_n(summary, columns, kHiddenHalf);
    for (int head = 0; head < heads; head++) {
        row = visibility_.mask.at(query, head, 0);
        for (int column = 0; column < columns; column++) summary[column] &= row[column] == kHiddenHalf ? 0xffff : 0;
    }
    return summary;
}

void GroupQueriesJob::run(int, float*) const {
    const int queries = int(visibility_.mask.counts[0]), columns = visibility_.columns;
    uint8_t* const seen = seen_.get();
    groups_.clear();
    std::fill_n(seen, columns, 0);
    int first = 0, size = 0;  // of the open group: its first query, and its cells
    for (int query = 0; query < queries; query++) {
        const uint16_t* mask = mask_of(query);
        int visible = 0, shared = 0;
        for (int column = 0; column < columns; column++) {
            visible += mask[column] != kHiddenHalf;
            shared += (mask[column] != kHiddenHalf) & seen[column];
        }
        if (query > first && visible + size - 2 * shared > kFewCells + shared / kFewShare) {
            add_group(first, query);
            std::fill_n(seen, columns, 0);
            first = query, size = shared = 0;
            mask = mask_of(query);
        }
        for (int column = 0; column < columns; column++) seen[column] |= mask[column] != kHiddenHalf;
        size += visible - shared;
    }
    add_group(first, queries);
}

void GroupQueriesJob::add_group(int first_query, int end_query) const {
    const auto cell_of = [&](uint32_t column) { return visibility_.cells ? visibility_.cells[column] : column; };
    Ranked* const order = order_.get();
    int size = 0;
    for (int column = 0; column < visibility_.columns; column++) {
        if (!seen_[column]) continue;
        order[size++] = {visibility_.positions ? position_of(cell_of(column)) : column, uint32_t(column)};
    }
    const auto is_earlier = [](Ranked one, Ranked other) { return one.position < other.position; };
    if (!std::is_sorted(order, order + size, is_earlier)) std::sort(order, order + size, is_earlier);

    const size_t own = size_t(first_query) * most_columns();
    int32_t *const cells = cells_.get() + own, *const starts = span_starts_.get() + own;
    const int columns = size + kColumnPadding;
    // Padding is hidden, but still read, so it repeats a cell of the group's own.
    for (int i = 0; i < columns && size > 0; i++) cells[i] = cell_of(order[i < size ? i : 0].column);
    int32_t* const segment_starts = segment_starts_.get() + own;
    const auto position = [&](int column) { return order[column].position; };
    int spans = 0, segments = 0, widest = 0;
    for (int first = 0, end; first < size; first = end) {
        if (first == 0 || position(first) / kSegmentPositions != position(first - 1) / kSegmentPositions)
            segment_starts[segments++] = spans;
        const Ranked next = {(position(first) / kSpanPositions + 1) * kSpanPositions, 0};
        Ranked* const limit = order + std::min(size, first + widest_span());
        end = int(std::lower_bound(order + first, limit, next, is_earlier) - order);
        starts[spans++] = first, widest = std::max(widest, end - first);
    }
    starts[spans] = size, segment_starts[segments] = spans;

    uint16_t* const masks = masks_.get() + own;
    Sight* const sights = sights_.get() + own;
    for (int query = 0; query < end_query - first_query; query++) {
        const uint16_t* from = mask_of(first_query + query);
        uint16_t* to = masks + size_t(query) * columns;
        for (int i = 0; i < size; i++) to[i] = from[order[i].column];
        std::fill(to + size, to + columns, kHiddenHalf);
        for (int span = 0; span < spans; span++)
            sights[size_t(query) * spans + span] = sight_of(to + starts[span], starts[span + 1] - starts[span]);
    }
    groups_.push_back({first_query, end_query - first_query, columns, spans, segments, widest, cells, starts,
                       segment_starts, sights, masks});
}

Sight GroupQueriesJob::sight_of(const uint16_t* mask, int columns) const {
    uint16_t any_bias = 0, any_seen = 0;
    for (int i = 0; i < columns; i++) any_bias |= mask[i], any_seen |= mask[i] ^ kHiddenHalf;
    const bool is_plain = !any_bias && columns == kSpanPositions && visibility_.mask.counts[1] == 1;
    return is_plain ? Sight::All : any_seen ? Sight::Some : Sight::None;
}

}  // namespace edgespec

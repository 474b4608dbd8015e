#include "compute/attention_job.h"

#include <algorithm>
#include <cmath>

namespace edgespec {
namespace {

constexpr int kFewRows = 32;         // of a key-value head, up to which a text may be cut into ranges
constexpr int kSegmentsInRange = 3;  // at least, so that the ranges are about equal

}  // namespace

// The first heads, a power of two in number, have falling powers. The others take the steps in between.
float alibi_slope(float max_bias, int head, int heads) {
    if (max_bias <= 0) return 1;
    const int first = 1 << std::ilogb(heads);
    return std::exp2(-max_bias / first * (head < first ? head + 1 : head - first + 0.5f));
}

AttentionJob::AttentionJob(const Isa& isa, const AttentionLayer& layer, const GroupQueriesJob& grouping,
                           Arena<float>& tallies, int threads)
    : isa_(isa),
      layer_(layer),
      grouping_(grouping),
      sharing_(int(layer.queries.counts[1] / layer.kv_heads)),
      threads_(threads),
      tallies_(tallies) {
    items = threads;
    const int segments = grouping.most_columns() / kSegmentPositions + 1, heads = int(layer.queries.counts[1]);
    if (threads == 1 || sharing_ > kFewRows || segments < 2 * kSegmentsInRange) return;
    const int queries = int(layer.queries.counts[0]);
    tally_room_ = 2 * segments * tally_floats(std::min(queries, kFewRows) * heads, layer.values.size);
    tallies.reserve(tally_room_);
    finished_.reset(new std::atomic<int>[queries * heads]());
}

AttentionJob::Split AttentionJob::split(const QueryGroup& group, size_t first_tally) const {
    const int kv_heads = layer_.kv_heads, rows = group.queries * sharing_;
    const auto with_ranges = [&](int ranges) {
        const int share = int(divide_up(threads_, ranges));                 // of the threads, for each range
        const int busy = int(divide_up(share, grouping_.groups().size()));  // that this group should keep busy
        const int64_t to_fill_threads = std::min<int64_t>(divide_up(busy, kv_heads), rows);
        const int parts = int(std::max(divide_up(rows, kMaxAttentionRows), to_fill_threads));
        // Neighbouring heads are neighbours in the cache.
        const int heads = parts > 1 ? 1 : std::clamp(kv_heads / share, 1, kMaxAttentionRows / rows);
        const int sets = int(divide_up(kv_heads, heads)) * parts;
        const size_t floats = ranges == 1 ? 0 : group.segments * tally_floats(heads * rows, layer_.values.size);
        return Split{rows, parts, heads, ranges, sets * ranges, floats, first_tally + sets * floats};
    };
    const Split ranged = with_ranges(std::clamp(group.segments / kSegmentsInRange, 1, threads_));
    return rows <= kFewRows && ranged.end <= tally_room_ ? ranged : with_ranges(1);
}

int AttentionJob::items_in_this_pass() const {
    int count = 0;
    Split cut = {};
    for (const QueryGroup& group : grouping_.groups()) cut = split(group, cut.end), count += cut.items;
    return count;
}

size_t AttentionJob::kernel_floats() const {
    return attention_scratch(grouping_.widest_span(), layer_.keys.size + layer_.values.size);
}

size_t AttentionJob::scratch_floats() const {
    const bool copies_masks = grouping_.visibility().mask.counts[1] > 1;
    return kernel_floats() + (copies_masks ? size_t(kMaxAttentionRows) * grouping_.most_columns() / 2 : 0);
}

// A mask with several heads comes with no list of cells, so a cell is a column of it.
const uint16_t* AttentionJob::mask_of(const QueryGroup& group, int query, int head, uint16_t* room) const {
    const Rows<const uint16_t>& masks = grouping_.visibility().mask;
    const uint16_t* common = group.mask + size_t(query - group.first_query) * group.columns;
    if (masks.counts[1] == 1) return common;
    const uint16_t* own = masks.at(query, head % masks.counts[1], 0);
    for (int i = 0; i < group.columns; i++) room[i] = common[i] == kHiddenHalf ? kHiddenHalf : own[group.cells[i]];
    return room;
}

void AttentionJob::run(int item, float* scratch) const {
    const QueryGroup* group = grouping_.groups().data();
    Split cut = split(*group, 0);
    for (; item >= cut.items; cut = split(*++group, cut.end)) item -= cut.items;

    const int set = item / cut.ranges, range = item % cut.ranges;
    const int first_head = set / cut.parts * cut.heads_per_item, part = set % cut.parts;
    const int end_head = std::min(first_head + cut.heads_per_item, layer_.kv_heads);
    AttentionRow rows[kMaxAttentionRows];
    uint16_t* const masks = reinterpret_cast<uint16_t*>(scratch + kernel_floats());
    const size_t room = grouping_.visibility().mask.counts[1] > 1 ? group->columns : 0;
    int count = 0;
    for (int kv_head = first_head; kv_head < end_head; kv_head++) {
        for (int row = cut.rows_per_head * part / cut.parts; row < cut.rows_per_head * (part + 1) / cut.parts; row++) {
            const int query = group->first_query + row / sharing_, head = kv_head * sharing_ + row % sharing_;
            const uint16_t* mask = mask_of(*group, query, head, masks + count * room);
            rows[count++] = {layer_.queries.at(query, head, 0),
                             mask,
                             group->sights + size_t(query - group->first_query) * group->spans,
                             layer_.out.at(head, query, 0),
                             layer_.sinks ? layer_.sinks[head] : -INFINITY,
                             alibi_slope(layer_.max_bias, head, layer_.kv_heads * sharing_),
                             kv_head};
        }
    }
    const int segments = group->segments;
    const Attention attention = {layer_.keys,        layer_.values,         group->cells,
                                 group->span_starts, group->segment_starts, segments,
                                 group->widest_span, layer_.scale,          layer_.softcap};
    if (cut.ranges == 1) return isa_.attend(attention, rows, count, {0, segments, nullptr}, scratch);

    float* const tallies = tallies_.data() + cut.end - (set + 1) * cut.tally_floats;
    isa_.attend(attention, rows, count, {segments * range / cut.ranges, segments * (range + 1) / cut.ranges, tallies},
                scratch);
    std::atomic<int>& finished = finished_[group->first_query * layer_.queries.counts[1] + set];
    if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < cut.ranges) return;
    finished.store(0, std::memory_order_relaxed);
    isa_.join_tallies(attention, rows, count, tallies);
}

}  // namespace edgespec

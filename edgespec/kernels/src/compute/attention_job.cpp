#include "compute/attention_job.h"

#include <algorithm>
#include <cmath>

namespace edgespec {

// The first heads, a power of two in number, have falling powers. The others take the steps in between.
float alibi_slope(float max_bias, int head, int heads) {
    if (max_bias <= 0) return 1;
    const int first = 1 << std::ilogb(heads);
    return std::exp2(-max_bias / first * (head < first ? head + 1 : head - first + 0.5f));
}

AttentionJob::AttentionJob(const Isa& isa, const AttentionLayer& layer, const GroupQueriesJob& grouping, int threads)
    : isa_(isa),
      layer_(layer),
      grouping_(grouping),
      sharing_(int(layer.queries.counts[1] / layer.kv_heads)),
      threads_(threads) {
    items = threads;
}

AttentionJob::Split AttentionJob::split(const QueryGroup& group) const {
    const int kv_heads = layer_.kv_heads, rows = group.queries * sharing_;
    const int threads = int(divide_up(threads_, grouping_.groups().size()));  // that this group should keep busy
    const int64_t to_fill_threads = std::min<int64_t>(divide_up(threads, kv_heads), rows);
    const int parts = int(std::max(divide_up(rows, kMaxAttentionRows), to_fill_threads));
    // Neighbouring heads are neighbours in the cache, and memory is faster in long runs.
    const int heads = parts > 1 ? 1 : std::clamp(kv_heads / threads_, 1, kMaxAttentionRows / rows);
    return {rows, parts, heads, int(divide_up(kv_heads, heads)) * parts};
}

int AttentionJob::items_in_this_pass() const {
    int count = 0;
    for (const QueryGroup& group : grouping_.groups()) count += split(group).items;
    return count;
}

size_t AttentionJob::kernel_floats() const {
    return attention_scratch(grouping_.visibility().columns, layer_.keys.size + layer_.values.size);
}

size_t AttentionJob::scratch_floats() const {
    const Visibility& visibility = grouping_.visibility();
    return kernel_floats() + (visibility.mask.counts[1] > 1 ? size_t(kMaxAttentionRows) * visibility.columns / 2 : 0);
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
    Split cut = split(*group);
    for (; item >= cut.items; cut = split(*++group)) item -= cut.items;

    const int first_head = item / cut.parts * cut.heads_per_item, part = item % cut.parts;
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
                             layer_.out.at(head, query, 0),
                             layer_.sinks ? layer_.sinks[head] : -INFINITY,
                             alibi_slope(layer_.max_bias, head, layer_.kv_heads * sharing_),
                             kv_head};
        }
    }
    const Attention attention = {layer_.keys,    layer_.values, group->cells,
                                 group->columns, layer_.scale,  layer_.softcap};
    isa_.attend(attention, rows, count, scratch);
}

}  // namespace edgespec

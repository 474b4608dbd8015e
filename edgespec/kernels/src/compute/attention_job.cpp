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

void AttentionJob::run(int item, float* scratch) const {
    const QueryGroup* group = grouping_.groups().data();
    Split cut = split(*group);
    for (; item >= cut.items; cut = split(*++group)) item -= cut.items;

    const int first_head = item / cut.parts * cut.heads_per_item, part = item % cut.parts;
    const int end_head = std::min(first_head + cut.heads_per_item, layer_.kv_heads);
    AttentionRow rows[kMaxAttentionRows];
    int count = 0;
    for (int kv_head = first_head; kv_head < end_head; kv_head++) {
        for (int row = cut.rows_per_head * part / cut.parts; row < cut.rows_per_head * (part + 1) / cut.parts; row++) {
            const int query = group->first_query + row / sharing_, head = kv_head * sharing_ + row % sharing_;
            rows[count++] = {layer_.queries.at(query, head, 0),
                             group->mask + size_t(row / sharing_) * group->columns,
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

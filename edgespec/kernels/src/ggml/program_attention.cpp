// The part of a Program that translates the nodes which read the KV cache.
#include <algorithm>

#include "ggml/operations.h"
#include "ggml/program.h"

namespace edgespec {

using namespace abi;

bool Program::add_attention_node(const std::vector<Tensor*>& nodes, size_t index) {
    const Tensor* node = nodes[index];
    // A softmax whose values are added in the cache's order is left to ggml, which ends the guarantee.
    const auto adds_its_values = [&](const Tensor* later) { return later->src[1] == node && is_value_product(later); };
    if (is_attention(node)) {
        add_attention(node);
    } else if (is_masked_soft_max(node) && std::any_of(nodes.begin() + index, nodes.end(), adds_its_values)) {
        add(std::make_unique<SoftMaxJob>(soft_max_of(node), team_.capacity()), access_of(node));
        // Nothing reads the mask after the last softmax, so its memory may be gone when the values are added.
        grouping_of(node->src[1], nullptr, 0, node->ne[1], keys_of(node));
    } else if (is_value_product(node)) {
        add_value_product(node);
    } else {
        return is_cell_choice(node) && add_cell_choice(node);
    }
    return true;
}

// A slice is a run of queries with a mask of its own, and a list of cells or a cache of its own.
void Program::add_attention(const Tensor* node) {
    const Tensor *queries = node->src[0], *keys = node->src[1];
    for (int64_t slice = 0; slice < node->ne[3]; slice++) {
        const GroupQueriesJob& grouping = grouping_of(node->src[3], node->src[5], slice, queries->ne[1], keys);
        Access access = {{grouping.result()}, {bytes_of(node), {&tallies_, sizeof tallies_}}};
        for (const Tensor* source : {node->src[0], node->src[1], node->src[2], node->src[3], node->src[4]}) {
            if (source) access.reads.add(bytes_of(source));
        }
        const AttentionLayer layer = attention_layer(node, slice);
        add(std::make_unique<AttentionJob>(*attachment_.isa, layer, grouping, tallies_, team_.capacity()), access);
    }
}

void Program::add_value_product(const Tensor* node) {
    const Tensor* weights = node->src[1];
    const GroupQueriesJob& grouping = grouping_of(weights->src[1], nullptr, 0, weights->ne[1], keys_of(weights));
    Access access = access_of(node);
    access.reads.add(grouping.result());
    access.writes.add({&tallies_, sizeof tallies_});
    const AttentionLayer layer = value_layer(node);
    add(std::make_unique<AttentionJob>(*attachment_.isa, layer, grouping, tallies_, team_.capacity()), access);
}

// ggml's own choice between cells that tie depends on where they lie.
bool Program::add_cell_choice(const Tensor* node) {
    const Tensor* scores = node->src[0];
    const Cells* held = attachment_.has_grids ? nullptr : cells_of(attachment_.memory, scores->src[1]);
    attachment_.unordered_masks += !held;
    if (!held) return false;
    add(std::make_unique<TopCellsJob>(rows_of<const float>(scores), int(scores->ne[0]), held->pos.data(),
                                      rows_of<int32_t>(node), int(node->ne[0]), team_.capacity()),
        access_of(node));
    return true;
}

const GroupQueriesJob& Program::grouping_of(const Tensor* mask, const Tensor* cells, int64_t slice, int64_t queries,
                                            const Tensor* keys) {
    const GroupQueriesJob*& grouping = groupings_[{mask, cells, slice}];
    if (!grouping) {
        const Cells* held = keys ? cells_of(attachment_.memory, keys) : nullptr;
        attachment_.unordered_masks += !held;
        Visibility visibility = visibility_of(mask, cells, slice, queries, held ? held->pos.data() : nullptr);
        if (held && attachment_.has_grids) visibility.places = held->ext.data();
        auto job = std::make_unique<GroupQueriesJob>(visibility);
        grouping = job.get();
        add(std::move(job), {{bytes_of(mask), bytes_of(cells ? cells : mask)}, {grouping->result()}});
    }
    return *grouping;
}

}  // namespace edgespec

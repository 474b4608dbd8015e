#include "ggml/drafting.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "ggml/operations.h"
#include "ggml/states.h"

namespace edgespec {

using namespace abi;

bool has_shortlist(const Attachment& attachment, const Tensor* matrix) {
    if (!attachment.wanted_groups || int64_t(attachment.common_groups) * kShortlistGroup >= matrix->ne[1]) return false;
    return std::strcmp(matrix->name, "output.weight") == 0 || std::strcmp(matrix->name, "token_embd.weight") == 0 ||
           std::strstr(matrix->name, ".nextn.shared_head_head.weight");
}

void keep_cache_writes(const Graph& graph, std::vector<Tensor*>& nodes) {
    // Where other devices take part, this may be one piece of the graph. Only the last has nothing that reads from it.
    const auto is_logits = [](const Tensor* node) { return std::strcmp(node->name, "result_output") == 0; };
    if (std::none_of(graph.nodes, graph.nodes + graph.n_nodes, is_logits)) return;
    std::unordered_set<const Tensor*> needed;
    for (int index = graph.n_nodes - 1; index >= 0; index--) {
        const Tensor* node = graph.nodes[index];
        const bool changes_memory = node->view_src && node->view_src->op == Op::None;
        const bool writes = (changes_memory || node->op == Op::SetRows || node->op == Op::Cpy) && computes(node);
        if (writes || States::is_involved(node)) needed.insert(node);
        if (needed.count(node)) needed.insert(std::begin(node->src), std::end(node->src));
    }
    const auto is_idle = [&](const Tensor* node) { return !needed.count(node); };
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_idle), nodes.end());
}

}  // namespace edgespec

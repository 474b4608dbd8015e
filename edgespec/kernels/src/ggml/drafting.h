// What the graph of a draft or a head can do without.
#pragma once

#include <vector>

#include "ggml/plugin.h"

namespace edgespec {

// Whether this matrix makes logits, and the attachment wants only some of them.
bool has_shortlist(const Attachment& attachment, const abi::Tensor* matrix);

// Leaves the nodes that write to the KV cache, and those that they depend on.
void keep_cache_writes(const abi::Graph& graph, std::vector<abi::Tensor*>& nodes);

}  // namespace edgespec

// Decides which tensors of the KV cache hold rounded heads in place of halves; see compute/attention_terms.h.
//
// Only our attention can read those. So the first graph that writes to a tensor decides for good, by what else in it
// reads that tensor. The answer is kept in the tensor, because a head's context may read its target's cache.
#pragma once

#include <vector>

#include "compute/cell_jobs.h"
#include "ggml/plugin.h"

namespace edgespec {

// Returns how many of the nodes use a rounded tensor in a way that we lack.
int choose_rounded_tensors(const Attachment& attachment, const std::vector<abi::Tensor*>& nodes);

// The size of the heads that a tensor, or the one that it views, is rounded in; or 0.
int rounded_head_size(const abi::Tensor* tensor);

// For a node that writes rows of a rounded tensor; or null.
std::unique_ptr<Job> rounding_job(const Isa& isa, const abi::Tensor* node, int threads);

}  // namespace edgespec

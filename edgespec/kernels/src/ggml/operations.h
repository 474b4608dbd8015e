// Reads single ggml nodes: what they touch, and the job that computes them.
#pragma once

#include <memory>

#include "compute/attention_job.h"
#include "ggml/plugin.h"
#include "compute/schedule.h"

namespace edgespec {

template <class T>
Rows<T> rows_of(const abi::Tensor* tensor) {
    const int64_t* ne = tensor->ne;
    return {static_cast<uint8_t*>(tensor->data), {ne[1], ne[2], ne[3]}, {tensor->nb[1], tensor->nb[2], tensor->nb[3]}};
}

Bytes bytes_of(const abi::Tensor* tensor);
Access access_of(const abi::Tensor* node);

// False for views, empty tensors and branches that are switched off.
bool computes(const abi::Tensor* node);

// Whether ggml's own code for this node may round differently in a wider pass.
bool depends_on_width(const abi::Tensor* node);

// Whether this is attention of a kind that our kernel computes.
bool covers_attention(const abi::Tensor* node);
Visibility visibility_of(const abi::Tensor* node, int64_t slice, const int32_t* positions);
AttentionLayer attention_layer(const abi::Tensor* node, int64_t slice);

// The job of any node but attention or a product with a packed matrix; null if ggml must run it.
std::unique_ptr<Job> job_for(abi::Tensor* node, const Isa& isa, int threads);

}  // namespace edgespec

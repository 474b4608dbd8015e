// Reads single ggml nodes: what they touch, and the job that computes them. Each is_... function says no to a node that
// has a source, a parameter or a layout that it does not know.
#pragma once

#include <memory>

#include "compute/attention_job.h"
#include "compute/cell_jobs.h"
#include "compute/float_jobs.h"
#include "compute/norm_job.h"
#include "ggml/plugin.h"
#include "compute/schedule.h"

namespace edgespec {

template <class T>
Rows<T> rows_of(const abi::Tensor* tensor) {
    const int64_t* ne = tensor->ne;
    return {static_cast<uint8_t*>(tensor->data), {ne[1], ne[2], ne[3]}, {tensor->nb[1], tensor->nb[2], tensor->nb[3]}};
}

int64_t elements(const abi::Tensor* tensor);
float float_param(const abi::Tensor* node, int index);
// Whether a node has nothing but its first few sources and parameters.
bool has_only(const abi::Tensor* node, int sources, int parameters);
// Whether its rows are contiguous, and of this type of four bytes.
bool has_rows_of(const abi::Tensor* tensor, Type type);

Bytes bytes_of(const abi::Tensor* tensor);
Access access_of(const abi::Tensor* node);

// False for views, empty tensors and branches that are switched off.
bool computes(const abi::Tensor* node);

// Whether ggml's own code for this node may round differently in a wider pass.
bool depends_on_width(const abi::Tensor* node);

// A packed matrix, or packed experts, times tokens.
bool is_packed_product(const abi::Tensor* node);
// One of those whose matrix has a slice for each head.
bool is_sliced_product(const abi::Tensor* node);
// Rows of a packed matrix, by their numbers.
bool is_packed_lookup(const abi::Tensor* node);

// The same product with a matrix of any type that is read where it lies, as floats. It need not be weights.
bool is_float_product(const abi::Tensor* node);
FloatProduct float_product(const abi::Tensor* node);

// Each row times one number.
bool is_row_scaling(const abi::Tensor* node);

bool is_rms_norm(const abi::Tensor* node);
// The row of weights by which `next`, which may be null, multiplies a node's result where it lies; or null.
const abi::Tensor* weights_applied_in_place(const abi::Tensor* node, const abi::Tensor* next);
RmsNorm rms_norm_of(const abi::Tensor* node, const abi::Tensor* weights);

bool is_attention(const abi::Tensor* node);
// `cells` may be null.
Visibility visibility_of(const abi::Tensor* mask, const abi::Tensor* cells, int64_t slice, int64_t queries,
                         const int32_t* positions);
AttentionLayer attention_layer(const abi::Tensor* node, int64_t slice);

// Attention that llama.cpp builds from separate nodes: a product with the keys, a softmax, and one with the values.
bool is_masked_soft_max(const abi::Tensor* node);
SoftMax soft_max_of(const abi::Tensor* node);
bool is_value_product(const abi::Tensor* node);
AttentionLayer value_layer(const abi::Tensor* node);
// The keys from which a softmax's scores come, or null.
const abi::Tensor* keys_of(const abi::Tensor* soft_max);

// The choice of the cells that an indexer scored best.
bool is_cell_choice(const abi::Tensor* node);

// A job that runs ggml's own code for a small operation; null if the node is not one of those.
std::unique_ptr<Job> borrowed_job(abi::Tensor* node, int threads);

}  // namespace edgespec

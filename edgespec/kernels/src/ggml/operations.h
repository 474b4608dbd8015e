// Reads single ggml nodes: what they touch, and the job that computes them.
#pragma once

#include <memory>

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

// The jobs of any node but a product with a packed matrix; none if ggml must run it.
std::vector<std::unique_ptr<Job>> jobs_for(abi::Tensor* node, const Isa& isa, int threads);

}  // namespace edgespec

// Reads the nodes that encoder/ has jobs for, in the manner of operations.h.
#pragma once

#include <optional>

#include "encoder/attention_jobs.h"
#include "encoder/row_jobs.h"
#include "ggml/operations.h"

namespace edgespec {

// One matrix of floats times floats, unless both are F32: such a file is expected to keep its precision.
// On some instruction sets the matrix may be Q8_0.
bool is_rounded_product(const Isa& isa, const abi::Tensor* node);
// Whether a weight that is on offer for this node is better left unpacked, for such a product.
bool prefers_rounding(const Isa& isa, const abi::Tensor* node);
// One matrix that could have been packed, but was not, times tokens.
bool is_packing_product(const abi::Tensor* node);
// The product by which llama.cpp takes the mean of each text's tokens.
bool is_mean_pooling(const abi::Tensor* node);

// Attention whose keys and values were computed in the same pass.
bool is_text_attention(const abi::Tensor* node);
EncoderLayer encoder_layer(const abi::Tensor* node, int64_t slice);

std::optional<RowStep> row_step_of(const abi::Tensor* node);
// Whether two nodes that have steps give the same results if they take turns, row by row.
bool can_interleave(const abi::Tensor* first, const abi::Tensor* second);

// For a node that adds tokens of zeros to keys or values; or null.
std::unique_ptr<Job> padding_job(const abi::Tensor* node, int threads);

}  // namespace edgespec

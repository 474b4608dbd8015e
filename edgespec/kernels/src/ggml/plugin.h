// The two hooks into ggml: a buffer type that packs weights, and a CPU backend that runs our schedule.
#pragma once

#include "ggml/ggml_abi.h"
#include "isa/isa.h"
#include "compute/pack.h"

namespace edgespec {

class States;

// One model's use of the kernels. Python owns it, and mirrors it in loader.py.
struct Attachment {
    const Isa* isa;
    int threads;
    int matrices;          // that the kernels will multiply; counted while the model loads
    int refusals;          // unknown uses of packed weights or a rounded cache. ggml can read neither, so passes fail
    int stock_operations;  // in the last pass: those left to ggml whose rounding may depend on the pass's width
    int unordered_masks;   // in the last pass: those whose cells were added in the cache's order, not the text's
    const char* stock_operation;  // ggml's name for the first of the stock operations
    const abi::Memory* memory;    // the context's KV cache, once it has one
    States* states;               // null unless the context's recurrent states are ours
    // A draft may score only part of its vocabulary: the first groups of ids, and the later ones that are flagged.
    // Both fields are set before the first pass.
    int common_groups;
    const uint8_t* wanted_groups;  // null to score everything
    int only_fills_cache;          // set for a pass without outputs, whose hidden states nobody reads either
    int may_round_cache;           // set if no other device can read the KV cache; see rounded_cache.h
    int has_grids;                 // set if the cells of an image share a position; see compute/query_groups.h
    int is_encoder;                // set before loading, for a model of images or embeddings; see encoder/
};

// The model that this thread is loading or making a context for; null for one on the stock kernels.
extern thread_local Attachment* loading;

void install_weights();
void install_backend();

// For a llama_context with one sequence. False if it has no recurrent memory of a kind that we know.
bool take_over_states(Attachment& attachment, void* context, int slots);

// The cells of the cache that `keys` views, with their positions. Null for a kind of cache that we do not know.
const abi::Cells* cells_of(const abi::Memory* memory, const abi::Tensor* keys);

// Whether a tensor, which may be null, is in our buffer.
bool is_packed(const abi::Tensor* tensor);
PackedMatrix packed_matrix(const abi::Tensor* tensor, const Isa& isa);
// Whether a tensor, or a view, has rows in plain memory that can be read as floats, whatever its type.
bool has_readable_rows(const abi::Tensor* tensor);
// The first slice of such a tensor.
FloatMatrix float_matrix(const abi::Tensor* tensor);

}  // namespace edgespec

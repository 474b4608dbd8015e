// Asks llama.cpp's KV cache which position of its text each cell holds.
#include <cstring>
#include <typeinfo>

#include "ggml/plugin.h"

namespace edgespec {
namespace {

using namespace abi;

const Cells* cells_in(const Memory* cache, const Tensor* storage) {
    for (const uint32_t layer : ggml.layer_ids(cache)) {
        if (ggml.key_storage(cache, int(layer)) != storage) continue;
        const Cells& cells = ggml.cells(cache, 0);
        const bool is_unified = storage->ne[2] == 1 && int64_t(cells.pos.size()) == storage->ne[1];
        return is_unified ? &cells : nullptr;
    }
    return nullptr;
}

}  // namespace

const Cells* cells_of(const Memory* memory, const Tensor* keys) {
    if (!memory || !keys->view_src || keys->data != keys->view_src->data) return nullptr;
    const char* kind = typeid(*memory).name();
    if (std::strcmp(kind, kPlainCache) == 0) return cells_in(memory, keys->view_src);
    for (int i = 0; i < kCachePartCount; i++) {
        if (std::strcmp(kind, kCacheParts[i].owner) != 0) continue;
        if (const Cells* cells = cells_of(ggml.cache_part[i](memory), keys)) return cells;
    }
    return nullptr;
}

}  // namespace edgespec

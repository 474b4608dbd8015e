#include "ggml/rounded_cache.h"

#include <unordered_map>

#include "ggml/operations.h"

namespace edgespec {
namespace {

using namespace abi;

// A tensor that is no operation has no use for its parameters. The first holds the head size, this, or 0 if undecided.
constexpr int kNotRounded = -1;

const Tensor* storage_of(const Tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; }

bool is_cache_write(const Tensor* node) {
    if (node->op != Op::SetRows || node->type != Type::F16 || storage_of(node)->op != Op::None) return false;
    const Tensor *rows = node->src[0], *cells = node->src[1];
    return rows->type == Type::F32 && rows->nb[0] == 4 && rows->ne[2] * rows->ne[3] == 1 && cells->nb[0] == 8 &&
           node->data == storage_of(node)->data && node->ne[0] == storage_of(node)->ne[0];
}

// The size of the heads in which a node reads this source, or kNotRounded if it needs halves.
int head_size_for(const Tensor* node, int source) {
    if ((source != 1 && source != 2) || !is_attention(node)) return kNotRounded;
    const Tensor *view = node->src[source], *storage = storage_of(view);
    const int size = int(storage->ne[0] / view->ne[2]);  // the values of latent attention are a part of its keys
    const bool has_whole_rows = view->data == storage->data && view->nb[1] == storage->nb[1];
    const bool has_even_heads = view->ne[2] * size == storage->ne[0] && view->nb[2] == 2 * size_t(size);
    return has_whole_rows && has_even_heads && view->ne[0] >= kScaleBits ? size : kNotRounded;
}

// Calls visit(node, the source's number, its storage) for each source of F16 that a node reads.
template <class Visit>
void each_read(const std::vector<Tensor*>& nodes, Visit visit) {
    for (const Tensor* node : nodes) {
        for (int index = 0; index < int(std::size(node->src)); index++) {
            const Tensor* source = node->src[index];
            if (source && source->type == Type::F16 && !(index == 2 && is_cache_write(node)))
                visit(node, index, storage_of(source));
        }
    }
}

}  // namespace

int choose_rounded_tensors(const Attachment& attachment, const std::vector<Tensor*>& nodes) {
    std::unordered_map<const Tensor*, int> sizes;  // of the undecided tensors that are written
    for (const Tensor* node : nodes) {
        if (is_cache_write(node) && node->view_src->op_params[0] == 0) sizes[node->view_src] = 0;
    }
    const bool may_round = attachment.may_round_cache && attachment.isa->round_cell;
    int refusals = 0;
    each_read(nodes, [&](const Tensor* node, int source, const Tensor* storage) {
        if (const int size = rounded_head_size(storage)) refusals += head_size_for(node, source) != size;
        const auto found = sizes.find(storage);
        if (found == sizes.end()) return;
        // A kind of cache whose positions we do not know may be read in other ways by other graphs.
        const int size = may_round ? head_size_for(node, source) : kNotRounded;
        const bool agrees = size != kNotRounded && (found->second == 0 || found->second == size);
        found->second = agrees && cells_of(attachment.memory, node->src[1]) ? size : kNotRounded;
    });
    for (const auto& [storage, size] : sizes) const_cast<Tensor*>(storage)->op_params[0] = size ? size : kNotRounded;
    return refusals;
}

int rounded_head_size(const Tensor* tensor) {
    const Tensor* storage = storage_of(tensor);
    return storage->op == Op::None && storage->type == Type::F16 ? std::max(storage->op_params[0], 0) : 0;
}

std::unique_ptr<Job> rounding_job(const Isa& isa, const Tensor* node, int threads) {
    if (!is_cache_write(node) || !rounded_head_size(node)) return nullptr;
    return std::make_unique<RoundCellsJob>(isa, rows_of<const float>(node->src[0]),
                                           static_cast<const int64_t*>(node->src[1]->data), rows_of<int16_t>(node),
                                           int(node->ne[0]), rounded_head_size(node), threads);
}

}  // namespace edgespec

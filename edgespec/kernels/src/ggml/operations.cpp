#include "ggml/operations.h"

#include <cstring>

namespace edgespec {
namespace {

using namespace abi;

int64_t elements(const Tensor* tensor) { return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3]; }

float float_param(const Tensor* node, int index) {
    float value;
    std::memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

class BorrowedJob : public Job {
  public:
    BorrowedJob(Forward forward, Tensor* node, int threads) : forward_(forward), node_(node) {
        const Tensor* rows = node->op == Op::SetRows ? node->src[0] : node;
        items = elements(rows) == rows->ne[0] || elements(rows) <= kSoloFloats ? 1 : threads;
    }

    // Rope keeps a row of sines for each thread, a cache line apart.
    size_t scratch_floats() const override { return node_->op == Op::Rope ? (node_->ne[0] + 64) * items : 0; }

    void run(int item, float* scratch) const override {
        const ComputeParams params = {item, items, scratch_floats() * sizeof(float), scratch, nullptr, false};
        forward_(&params, node_);
    }

  private:
    Forward forward_;
    Tensor* node_;
};

bool covers_cache(const Tensor* cache) {
    return (cache->type == Type::F16 || cache->type == Type::Q8_0) && cache->ne[0] % 16 == 0 &&
           cache->ne[0] <= kMaxHeadSize;
}

}  // namespace

bool covers_attention(const Tensor* node) {
    if (node->op != Op::FlashAttention) return false;
    const Tensor *query = node->src[0], *keys = node->src[1], *values = node->src[2], *mask = node->src[3];
    const bool alibi = float_param(node, 1) != 0;
    return !alibi && query->type == Type::F32 && covers_cache(keys) && covers_cache(values) &&
           keys->ne[2] == values->ne[2] && keys->ne[3] == values->ne[3] &&
           (keys->ne[3] == 1 || keys->ne[3] == node->ne[3]) && mask && mask->type == Type::F16 && mask->ne[2] == 1 &&
           mask->ne[0] % kAttentionSpan == 0;
}

Visibility visibility_of(const Tensor* node, int64_t slice, const int32_t* positions) {
    const Tensor *mask = node->src[3], *cells = node->src[5];
    Visibility visibility = {rows_of<const uint16_t>(mask), int(mask->ne[0]),
                             cells ? rows_of<const int32_t>(cells).at(slice, 0, 0) : nullptr, positions};
    visibility.mask.data += slice % mask->ne[3] * mask->nb[3];
    visibility.mask.counts[0] = node->src[0]->ne[1];
    return visibility;
}

AttentionLayer attention_layer(const Tensor* node, int64_t slice) {
    const Tensor *keys = node->src[1], *sinks = node->src[4];
    const auto view = [slice](const Tensor* cache) {
        const uint8_t* data = static_cast<const uint8_t*>(cache->data) + slice % cache->ne[3] * cache->nb[3];
        return CacheView{cache->type, int(cache->ne[0]), data, cache->nb[1], cache->nb[2]};
    };
    AttentionLayer layer = {
        view(keys),
        view(node->src[2]),
        float_param(node, 0),
        float_param(node, 2),
        rows_of<const float>(node->src[0]),
        rows_of<float>(node),
        sinks ? static_cast<const float*>(sinks->data) : nullptr,
        int(keys->ne[2]),
    };
    layer.queries.data += slice * node->src[0]->nb[3];
    layer.out.data += slice * node->nb[3];
    return layer;
}

Bytes bytes_of(const Tensor* tensor) { return {tensor->data, ggml.nbytes(tensor)}; }

Access access_of(const Tensor* node) {
    Access access = {{}, {bytes_of(node)}};
    for (const Tensor* source : node->src) {
        if (source) access.reads.add(bytes_of(source));
    }
    return access;
}

bool computes(const Tensor* node) {
    const Op op = node->op;
    const bool is_view =
        op == Op::None || op == Op::Reshape || op == Op::View || op == Op::Permute || op == Op::Transpose;
    return !is_view && node->flags & kComputeFlag && elements(node) > 0;
}

bool depends_on_width(const Tensor* node) {
    if (node->op == Op::MulMat) return node->op_params[1] != kHadamardHint;
    return node->op == Op::MulMatId || node->op == Op::FlashAttention || node->op == Op::SoftMax;
}

std::unique_ptr<Job> job_for(Tensor* node, const Isa& isa, int threads) {
    if (const auto matrix = packed_matrix(node->src[0], isa)) {
        const Tensor* ids = node->src[1];
        return std::make_unique<EmbedJob>(isa, *matrix, static_cast<const int32_t*>(ids->data), int(ids->ne[0]),
                                          static_cast<float*>(node->data));
    }
    for (int i = 0; i < kBorrowedCount; i++) {
        if (kBorrowed[i].op == node->op && node->src[0]->type == Type::F32)
            return std::make_unique<BorrowedJob>(ggml.forward[i], node, threads);
    }
    return nullptr;
}

}  // namespace edgespec

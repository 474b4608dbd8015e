#include "ggml/operations.h"

#include <algorithm>
#include <cstring>

#include "ggml/rounded_cache.h"

namespace edgespec {

using namespace abi;

int64_t elements(const Tensor* tensor) { return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3]; }

float float_param(const Tensor* node, int index) {
    float value;
    std::memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

bool has_only(const Tensor* node, int sources, int parameters) {
    const auto is_set = [](auto value) { return bool(value); };
    return std::none_of(node->src + sources, std::end(node->src), is_set) &&
           std::none_of(node->op_params + parameters, std::end(node->op_params), is_set);
}

bool has_rows_of(const Tensor* tensor, Type type) { return tensor->type == type && tensor->nb[0] == 4; }

namespace {

// The parameters of a product are a hint and the precisions of its sums and sources. ggml's CPU code heeds only the
// hint.
bool is_product(const Tensor* node) {
    const bool has_ids = node->op == Op::MulMatId;
    if (!has_ids && node->op != Op::MulMat) return false;
    const Tensor *input = node->src[1], *ids = node->src[2];
    if (!has_only(node, 2 + has_ids, 4) || node->op_params[1] != 0) return false;
    if (!has_rows_of(node, Type::F32) || !has_rows_of(input, Type::F32) || is_packed(input)) return false;
    return !has_ids || (has_rows_of(ids, Type::I32) && (input->ne[1] == 1 || input->ne[1] == ids->ne[0]));
}

bool is_whole_packed(const Tensor* weight) { return is_packed(weight) && !weight->view_src && weight->ne[3] == 1; }

// With a mask it belongs to attention, and ggml's sums run over cells that depend on the pass.
bool has_mask(const Tensor* node) { return node->op == Op::SoftMax && node->src[1]; }

bool is_known_mask(const Tensor* mask) {
    return mask && ((mask->type == Type::F16 && mask->nb[0] == 2) || has_rows_of(mask, Type::F32));
}

// Whether ggml's code shares out a single row among threads.
bool splits_rows(const Tensor* node) {
    return node->op == Op::Dup || node->op == Op::Cpy || node->op == Op::Cont || node->op == Op::Indexer;
}

// Its index in kBorrowed, or kBorrowedCount.
int borrowed_index(const Tensor* node) {
    const auto is_its = [&](const Borrowed& borrowed) { return borrowed.op == node->op; };
    return int(std::find_if(std::begin(kBorrowed), std::end(kBorrowed), is_its) - kBorrowed);
}

// For blocks of quantised numbers, ggml's code wants memory of its own, and may meet weights that it has repacked.
bool has_plain_types(const Tensor* node) {
    const auto is_plain = [](const Tensor* tensor) { return is_float(tensor->type) || tensor->type == Type::I32; };
    if (node->op == Op::SetRows) return node->src[0]->type == Type::F32;
    return is_plain(node) && (!node->src[0] || is_plain(node->src[0]));
}

class BorrowedJob : public Job {
  public:
    BorrowedJob(Forward forward, Tensor* node, int threads) : forward_(forward), node_(node) {
        const Tensor* rows = node->op == Op::SetRows ? node->src[0] : node;
        const bool is_one_piece = elements(rows) == rows->ne[0] && !splits_rows(node);
        const bool is_light = elements(rows) <= kSoloFloats && node->op != Op::Indexer;
        items = is_one_piece || is_light ? 1 : threads;
    }

    // These keep a row for each thread, a cache line apart.
    size_t scratch_floats() const override {
        const Op op = node_->op;
        const bool keeps_row =
            op == Op::Rope || op == Op::RopeBack || op == Op::SoftMax || op == Op::TopK || op == Op::Indexer;
        return keeps_row ? (node_->src[0]->ne[0] + 64) * items : 0;
    }

    void run(int item, float* scratch) const override {
        const ComputeParams params = {item, items, scratch_floats() * sizeof(float), scratch, nullptr, false};
        forward_(&params, node_);
    }

  private:
    Forward forward_;
    Tensor* node_;
};

bool is_known_cache(const Tensor* cache) {
    const size_t step = cache->type == Type::F16 ? 2 : cache->type == Type::Q8_0 ? 2 + kBlock : 0;
    return step && cache->nb[0] == step;
}

}  // namespace

bool is_packed_product(const Tensor* node) { return is_product(node) && is_whole_packed(node->src[0]); }

bool is_sliced_product(const Tensor* node) {
    return node->op == Op::MulMat && is_packed_product(node) && node->src[0]->ne[2] > 1;
}

bool is_packed_lookup(const Tensor* node) {
    return node->op == Op::GetRows && has_only(node, 2, 0) && is_whole_packed(node->src[0]) &&
           node->src[0]->ne[2] == 1 && has_rows_of(node, Type::F32) && has_rows_of(node->src[1], Type::I32) &&
           elements(node->src[1]) == node->src[1]->ne[0];
}

bool is_float_product(const Tensor* node) { return is_product(node) && has_readable_rows(node->src[0]); }

FloatProduct float_product(const Tensor* node) {
    const Tensor* matrix = node->src[0];
    return {float_matrix(matrix), rows_of<const uint8_t>(matrix), rows_of<const float>(node->src[1]),
            rows_of<float>(node)};
}

bool is_row_scaling(const Tensor* node) {
    const Tensor *input = node->src[0], *factors = node->src[1];
    return node->op == Op::Mul && has_only(node, 2, 0) && has_rows_of(node, Type::F32) &&
           has_rows_of(input, Type::F32) && factors->type == Type::F32 && factors->ne[0] == 1 && node->ne[0] > 1 &&
           !is_packed(factors);
}

bool is_rms_norm(const Tensor* node) {
    return node->op == Op::RmsNorm && has_only(node, 1, 1) && has_rows_of(node, Type::F32) &&
           has_rows_of(node->src[0], Type::F32);
}

const Tensor* weights_applied_in_place(const Tensor* node, const Tensor* next) {
    if (!next || next->op != Op::Mul || !has_only(next, 2, 0) || next->src[0] != node) return nullptr;
    const Tensor* weights = next->src[1];
    const bool is_in_place = next->data == node->data && std::equal(node->nb, std::end(node->nb), next->nb);
    const bool is_row =
        has_rows_of(weights, Type::F32) && weights->ne[0] == node->ne[0] && elements(weights) == node->ne[0];
    return is_in_place && is_row && weights->op == Op::None && !is_packed(weights) ? weights : nullptr;
}

RmsNorm rms_norm_of(const Tensor* node, const Tensor* weights) {
    return {rows_of<const float>(node->src[0]), rows_of<float>(node), node->ne[0], float_param(node, 0),
            weights ? static_cast<const float*>(weights->data) : nullptr};
}

// Its parameters are the scale, ALiBi's bias, the soft cap, a precision and a hint.
bool is_attention(const Tensor* node) {
    if (node->op != Op::FlashAttention || !has_only(node, 6, 5)) return false;
    const Tensor *query = node->src[0], *keys = node->src[1], *values = node->src[2], *mask = node->src[3];
    const Tensor *sinks = node->src[4], *cells = node->src[5];
    if ((sinks && !has_rows_of(sinks, Type::F32)) || (cells && !has_rows_of(cells, Type::I32))) return false;
    return has_rows_of(query, Type::F32) && has_rows_of(node, Type::F32) && is_known_cache(keys) &&
           is_known_cache(values) && keys->ne[2] == values->ne[2] && keys->ne[3] == values->ne[3] &&
           (keys->ne[3] == 1 || keys->ne[3] == node->ne[3]) && is_known_mask(mask) && mask->type == Type::F16 &&
           (mask->ne[2] == 1 || !cells);
}

Visibility visibility_of(const Tensor* mask, const Tensor* cells, int64_t slice, int64_t queries,
                         const int32_t* positions) {
    Visibility visibility = {rows_of<const uint16_t>(mask), int(mask->ne[0]),
                             cells ? rows_of<const int32_t>(cells).at(slice, 0, 0) : nullptr, positions,
                             mask->type == Type::F32};
    visibility.mask.data += slice % mask->ne[3] * mask->nb[3];
    visibility.mask.counts[0] = queries;
    return visibility;
}

AttentionLayer attention_layer(const Tensor* node, int64_t slice) {
    const Tensor *keys = node->src[1], *sinks = node->src[4];
    const auto view = [slice](const Tensor* cache) {
        const uint8_t* data = static_cast<const uint8_t*>(cache->data) + slice % cache->ne[3] * cache->nb[3];
        const bool is_rounded = rounded_head_size(cache) != 0;
        return CacheView{cache->type, int(cache->ne[0]), data, cache->nb[1], cache->nb[2], 0, is_rounded};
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
        float_param(node, 1),
    };
    layer.queries.data += slice * node->src[0]->nb[3];
    layer.out.data += slice * node->nb[3];
    return layer;
}

// Its parameters are the scale and ALiBi's bias.
bool is_masked_soft_max(const Tensor* node) {
    const Tensor *mask = node->src[1], *sinks = node->src[2];
    return node->op == Op::SoftMax && has_only(node, 3, 2) && is_known_mask(mask) && mask->ne[2] == 1 &&
           node->ne[3] == 1 && has_rows_of(node, Type::F32) && has_rows_of(node->src[0], Type::F32) &&
           (!sinks || has_rows_of(sinks, Type::F32));
}

SoftMax soft_max_of(const Tensor* node) {
    const Tensor *mask = node->src[1], *sinks = node->src[2];
    return {
        rows_of<const float>(node->src[0]),
        rows_of<float>(node),
        int(node->ne[0]),
        rows_of<const uint8_t>(mask),
        mask->type == Type::F32,
        float_param(node, 0),
        float_param(node, 1),
        sinks ? static_cast<const float*>(sinks->data) : nullptr,
    };
}

bool is_value_product(const Tensor* node) {
    return node->op == Op::MulMat && is_float_product(node) && node->src[0]->type == Type::F16 &&
           is_masked_soft_max(node->src[1]);
}

// The values are [head][dimension][cell], and the output is [head][query].
AttentionLayer value_layer(const Tensor* node) {
    const Tensor* values = node->src[0];
    AttentionLayer layer = {};
    layer.values = {Type::F16,     int(values->ne[1]), static_cast<const uint8_t*>(values->data),
                    values->nb[0], values->nb[2],      values->nb[1]};
    layer.queries = rows_of<const float>(node->src[1]);
    layer.out = {static_cast<uint8_t*>(node->data), {node->ne[2], node->ne[1], 1}, {node->nb[2], node->nb[1], 0}};
    layer.kv_heads = int(values->ne[2]);
    return layer;
}

const Tensor* keys_of(const Tensor* soft_max) {
    const Tensor* node = soft_max;
    while (node && node->op != Op::MulMat) node = node->src[0];
    return node ? node->src[0] : nullptr;
}

bool is_cell_choice(const Tensor* node) {
    return node->op == Op::TopK && has_only(node, 1, 0) && node->src[0]->op == Op::Indexer;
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
    return borrowed_index(node) == kBorrowedCount || has_mask(node);
}

std::unique_ptr<Job> borrowed_job(Tensor* node, int threads) {
    const int index = borrowed_index(node);
    if (index == kBorrowedCount || !has_plain_types(node) || has_mask(node)) return nullptr;
    return std::make_unique<BorrowedJob>(ggml.forward[index], node, threads);
}

}  // namespace edgespec

#include "ggml/encoder_operations.h"

#include <algorithm>
#include <cstring>

namespace edgespec {
namespace {

using namespace abi;

bool has_float_rows(const Tensor* tensor) { return is_float(tensor->type) && has_readable_rows(tensor); }

bool has_plain_floats(const Tensor* tensor) { return tensor->type == Type::F32 && has_readable_rows(tensor); }

// See is_product in operations.cpp for the parameters.
bool is_single_product(const Tensor* node) {
    if (node->op != Op::MulMat || !has_only(node, 2, 4) || node->op_params[1] != 0) return false;
    const Tensor* matrix = node->src[0];
    return matrix->ne[2] * matrix->ne[3] == 1 && has_readable_rows(matrix) && has_rows_of(node, Type::F32) &&
           !is_value_product(node);
}

bool is_computed(const Tensor* tensor) { return (tensor->view_src ? tensor->view_src : tensor)->op != Op::None; }

// The rows of a tensor that has as many as `node`, or 1, in each dimension.
std::optional<Rows<const float>> repeated_rows(const Tensor* tensor, const Tensor* node) {
    if (!has_plain_floats(tensor) || tensor->ne[0] != node->ne[0]) return std::nullopt;
    Rows<const float> rows = rows_of<const float>(tensor);
    for (int i = 0; i < 3; i++) {
        if (rows.counts[i] == 1) rows.counts[i] = node->ne[i + 1], rows.strides[i] = 0;
        if (rows.counts[i] != node->ne[i + 1]) return std::nullopt;
    }
    return rows;
}

template <class Kind>
std::optional<RowOperation> gelu_of(const Tensor* node) {
    const Kind kind = Kind(node->op_params[0]);
    if (kind == Kind::Gelu) return RowOperation::Gelu;
    if (kind == Kind::GeluErf) return RowOperation::GeluErf;
    if (kind == Kind::GeluQuick) return RowOperation::GeluQuick;
    return std::nullopt;
}

std::optional<RowOperation> row_operation_of(const Tensor* node) {
    const bool is_cast = node->op == Op::Cpy && node->src[1] == node && has_only(node, 2, 0);
    if (is_cast && node->type == Type::F16) return RowOperation::ToHalves;
    if (!has_rows_of(node, Type::F32)) return std::nullopt;
    if (node->op == Op::Add && has_only(node, 2, 0)) return RowOperation::Add;
    if (node->op == Op::Mul && has_only(node, 2, 0)) return RowOperation::Multiply;
    if (node->op == Op::Norm && has_only(node, 1, 1)) return RowOperation::Norm;
    if (node->op == Op::Unary && has_only(node, 1, 1)) return gelu_of<Unary>(node);
    if (node->op == Op::Glu && has_only(node, 2, 2)) return gelu_of<Glu>(node);
    return std::nullopt;
}

// Whether a row of `written` shares memory with no row of `other` but the one of the same number.
bool keeps_to_its_row(const Tensor* written, const Tensor* other) {
    if (!other || !bytes_of(written).overlaps(bytes_of(other))) return true;
    return written->data == other->data && std::equal(written->nb, std::end(written->nb), other->nb) &&
           std::equal(written->ne, std::end(written->ne), other->ne);
}

}  // namespace

bool is_rounded_product(const Isa& isa, const Tensor* node) {
    if (!is_single_product(node)) return false;
    const Tensor *matrix = node->src[0], *input = node->src[1];
    if (!has_float_rows(input)) return false;
    if (matrix->type == Type::Q8_0) return isa.encoder->rounds_q8_0;
    return has_float_rows(matrix) && (matrix->type != Type::F32 || input->type != Type::F32);
}

// Embeddings that are also the output matrix are packed for their lookup, and would be kept twice.
bool prefers_rounding(const Isa& isa, const Tensor* node) {
    const Tensor* matrix = node->src[0];
    return isa.encoder->rounds_q8_0 && node->op == Op::MulMat && matrix->type == Type::Q8_0 && matrix->ne[2] == 1 &&
           std::strcmp(matrix->name, "token_embd.weight") != 0;
}

bool is_packing_product(const Tensor* node) {
    if (!is_single_product(node) || !has_plain_floats(node->src[1])) return false;
    const Tensor* matrix = node->src[0];
    const int format = format_of(matrix->type);
    return format >= 0 &&
           matrix->nb[1] == size_t(matrix->ne[0] / kFormats[format].columns() * kFormats[format].file_bytes);
}

bool is_mean_pooling(const Tensor* node) {
    return is_single_product(node) && has_plain_floats(node->src[0]) && has_plain_floats(node->src[1]) &&
           std::strcmp(node->src[1]->name, "mean") == 0;
}

// See is_attention in operations.cpp for the parameters.
bool is_text_attention(const Tensor* node) {
    if (node->op != Op::FlashAttention || !has_only(node, 5, 5)) return false;
    const Tensor *query = node->src[0], *keys = node->src[1], *values = node->src[2];
    const Tensor *mask = node->src[3], *sinks = node->src[4];
    if (mask && (mask->type != Type::F16 || !has_readable_rows(mask) || mask->ne[2] != 1)) return false;
    if (sinks && !has_plain_floats(sinks)) return false;
    return is_computed(keys) && is_computed(values) && has_float_rows(keys) && has_float_rows(values) &&
           has_plain_floats(query) && has_rows_of(node, Type::F32) && keys->ne[2] == values->ne[2] &&
           keys->ne[3] == values->ne[3] && (keys->ne[3] == 1 || keys->ne[3] == node->ne[3]);
}

EncoderLayer encoder_layer(const Tensor* node, int64_t slice) {
    const Tensor *keys = node->src[1], *values = node->src[2], *sinks = node->src[4];
    const auto first_head = [slice](const Tensor* tensor) {
        const uint8_t* data = static_cast<const uint8_t*>(tensor->data) + slice % tensor->ne[3] * tensor->nb[3];
        return FloatRows{tensor->type, data, tensor->nb[1], int(tensor->ne[0])};
    };
    EncoderLayer layer = {
        first_head(keys),
        first_head(values),
        keys->nb[2],
        values->nb[2],
        int(keys->ne[2]),
        rows_of<const float>(node->src[0]),
        rows_of<float>(node),
        float_param(node, 0),
        float_param(node, 2),
        float_param(node, 1),
        sinks ? static_cast<const float*>(sinks->data) : nullptr,
    };
    layer.queries.data += slice * node->src[0]->nb[3];
    layer.out.data += slice * node->nb[3];
    return layer;
}

std::optional<RowStep> row_step_of(const Tensor* node) {
    const std::optional<RowOperation> operation = row_operation_of(node);
    const Tensor *input = node->src[0], *other = node->src[1];
    if (!operation || !has_plain_floats(input)) return std::nullopt;
    const float epsilon = node->op == Op::Norm ? float_param(node, 0) : 0;
    RowStep step = {*operation, rows_of<const float>(input), {}, rows_of<uint8_t>(node), node->ne[0], epsilon};
    if (node->op == Op::Glu && !other) {  // the gate and its factor are the halves of a row, which may be swapped
        step.other = step.input;
        (node->op_params[1] ? step.input : step.other).data += node->ne[0] * sizeof(float);
    } else if (other && other != node) {
        const auto rows = repeated_rows(other, node);
        if (!rows) return std::nullopt;
        step.other = *rows;
    }
    return step;
}

bool can_interleave(const Tensor* first, const Tensor* second) {
    const auto spares = [](const Tensor* writer, const Tensor* other) {
        return keeps_to_its_row(writer, other) && keeps_to_its_row(writer, other->src[0]) &&
               keeps_to_its_row(writer, other->src[1]);
    };
    return std::equal(first->ne + 1, std::end(first->ne), second->ne + 1) && spares(first, second) &&
           spares(second, first);
}

// Its parameters are the padding before and after each dimension.
std::unique_ptr<Job> padding_job(const Tensor* node, int threads) {
    const Tensor* input = node->src[0];
    if (node->op != Op::Pad || !has_only(node, 1, 6) || !has_plain_floats(input)) return nullptr;
    const bool pads_elsewhere = std::any_of(node->op_params, node->op_params + 5, [](int size) { return size != 0; });
    if (pads_elsewhere || node->ne[3] != 1 || input->nb[1] != node->nb[1]) return nullptr;
    const Rows<const uint8_t> tokens = {static_cast<uint8_t*>(input->data), {input->ne[2], 1, 1}, {input->nb[2], 0, 0}};
    return std::make_unique<PadJob>(tokens, node->nb[2], node->data, node->ne[2], threads);
}

}  // namespace edgespec

// The part of a Program that translates the nodes which an encoder has kernels of its own for.
#include <algorithm>

#include "encoder/product_jobs.h"
#include "ggml/codebooks.h"
#include "ggml/encoder_operations.h"
#include "ggml/program.h"

namespace edgespec {
namespace {

using namespace abi;

constexpr size_t kMostSteps = 8;  // in one job
constexpr int kRoundedForm = -1;  // in place of a format

RoundedTokens rounded_form(const Isa& isa, const Tensor* input, uint32_t* data) {
    return {isa, data, rows_of<float>(input).size(), input->ne[0]};
}

Quantized quantized_form(const Tensor* input, Activation* data) {
    return {data, rows_of<float>(input).size(), input->ne[0] / kBlock};
}

}  // namespace

void Program::reserve_for_encoder(const std::vector<Tensor*>& nodes) {
    for (const Tensor* node : nodes) {
        const Tensor* input = node->src[1];
        if (is_rounded_product(*attachment_.isa, node))
            rounded_tokens_.reserve(rounded_form(*attachment_.isa, input, nullptr).words());
        else if (is_packing_product(node))
            activations_.reserve(elements(input) / kBlock);
    }
}

size_t Program::add_encoder_nodes(const std::vector<Tensor*>& nodes, size_t index) {
    if (!attachment_.is_encoder || attachment_.states) return 0;
    const Tensor* node = nodes[index];
    if (is_rounded_product(*attachment_.isa, node))
        add_rounded_product(node);
    else if (is_packing_product(node))
        add_packing_product(node);
    else if (is_mean_pooling(node))
        add(std::make_unique<PoolJob>(rows_of<const float>(node->src[0]), rows_of<const float>(node->src[1]),
                                      node->src[0]->ne[0], rows_of<float>(node)),
            access_of(node));
    else if (is_text_attention(node))
        add_text_attention(node);
    else if (auto job = padding_job(node, team_.capacity()))
        add(std::move(job), access_of(node));
    else
        return add_row_steps(nodes, index);
    return 1;
}

size_t Program::add_row_steps(const std::vector<Tensor*>& nodes, size_t index) {
    std::vector<RowStep> steps;
    Access access;
    for (size_t next = index; next < std::min(nodes.size(), index + kMostSteps); next++) {
        const Tensor* node = nodes[next];
        const std::optional<RowStep> step = row_step_of(node);
        const auto can_follow = [&](const Tensor* earlier) { return can_interleave(earlier, node); };
        if (!step || !std::all_of(nodes.begin() + index, nodes.begin() + next, can_follow)) break;
        steps.push_back(*step);
        access.writes.add(bytes_of(node));
        for (const Tensor* source : {node->src[0], node->src[1]}) {
            if (source) access.reads.add(bytes_of(source));
        }
    }
    const size_t count = steps.size();
    if (count) add(std::make_unique<RowStepsJob>(*attachment_.isa, std::move(steps), team_.capacity()), access);
    return count;
}

// Adds the job that brings an input into the form that a format multiplies, unless an earlier product has left that.
void Program::prepare(const Tensor* input, int format, Bytes out, std::unique_ptr<Job> job) {
    if (prepared_.input == input && prepared_.format == format) return;
    add(std::move(job), {{bytes_of(input)}, {out}});
    prepared_ = {input, format, {bytes_of(input), out}};
}

void Program::add_rounded_product(const Tensor* node) {
    const Isa& isa = *attachment_.isa;
    const Tensor *matrix = node->src[0], *input = node->src[1];
    const RoundedTokens tokens = rounded_form(isa, input, rounded_tokens_.data());
    prepare(input, kRoundedForm, tokens.bytes(),
            std::make_unique<RoundTokensJob>(isa, input->type, rows_of<const uint8_t>(input), tokens));
    add(std::make_unique<RoundedProductJob>(isa, float_matrix(matrix), tokens, static_cast<float*>(node->data),
                                            team_.capacity()),
        {{bytes_of(matrix), tokens.bytes()}, {bytes_of(node)}});
}

void Program::add_packing_product(const Tensor* node) {
    const Isa& isa = *attachment_.isa;
    const Tensor *matrix = node->src[0], *input = node->src[1];
    const int format = format_of(matrix->type), threads = team_.capacity();
    const Quantized tokens = quantized_form(input, activations_.data());
    prepare(
        input, format, tokens.bytes(),
        std::make_unique<QuantizeJob>(isa.matrix[format], isa.arrange, rows_of<const float>(input), tokens, threads));
    add(std::make_unique<PackingProductJob>(isa, float_matrix(matrix), codebook_of(matrix->type), tokens,
                                            static_cast<float*>(node->data), threads),
        {{bytes_of(matrix), tokens.bytes()}, {bytes_of(node)}});
}

// A slice is an image of a batch.
void Program::add_text_attention(const Tensor* node) {
    for (int64_t slice = 0; slice < node->ne[3]; slice++) {
        const FindTextsJob& texts = texts_of(node, slice);
        const EncoderLayer layer = encoder_layer(node, slice);
        Access access = access_of(node);
        access.reads.add(texts.result());
        access.writes = {{layer.out.data, node->nb[3]}};
        add(std::make_unique<TextAttentionJob>(*attachment_.isa, layer, texts, team_.capacity()), access);
    }
}

const FindTextsJob& Program::texts_of(const Tensor* node, int64_t slice) {
    const Tensor* mask = node->src[3];
    const int queries = int(node->src[0]->ne[1]), keys = int(node->src[1]->ne[1]);
    const FindTextsJob*& texts = texts_[{mask ? mask : node, mask ? slice % mask->ne[3] : 0}];
    if (texts && texts->queries() == queries) return *texts;
    const KeyRangesJob* ranges = nullptr;
    if (mask) {
        const Rows<const uint16_t> rows = visibility_of(mask, nullptr, slice, queries, nullptr).mask;
        auto job = std::make_unique<KeyRangesJob>(rows, keys, team_.capacity());
        ranges = job.get();
        add(std::move(job), {{bytes_of(mask)}, {ranges->result()}});
    }
    auto job = std::make_unique<FindTextsJob>(ranges, queries, keys);
    texts = job.get();
    add(std::move(job), {{ranges ? ranges->result() : Bytes()}, {texts->result()}});
    return *texts;
}

}  // namespace edgespec

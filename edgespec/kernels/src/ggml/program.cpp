#include "ggml/program.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "compute/float_shortlist.h"
#include "compute/norm_job.h"
#include "compute/slices.h"
#include "ggml/drafting.h"
#include "ggml/operations.h"
#include "ggml/rounded_cache.h"
#include "ggml/states.h"

namespace edgespec {
namespace {

using namespace abi;

constexpr size_t kMaxProducts = 3;  // that share an input: query, key and value
constexpr int kLookAhead = 16;      // nodes, in search of them
// ggml can stop a pass only between its nodes, so in a pass this wide each product begins a new one.
constexpr int64_t kWatchedWidth = 17;

// Whether `other` is a packed product that can run in one job with this one.
bool is_sibling(const Tensor* node, const Tensor* other) {
    if (other->src[1] != node->src[1] || other->src[2] != node->src[2] || !is_packed_product(other)) return false;
    if (node->op == Op::MulMat) return !is_sliced_product(other);
    return std::equal(node->src[0]->ne, std::end(node->src[0]->ne), other->src[0]->ne);
}

int64_t tokens_of(const Tensor* product) {
    if (product->op == Op::MulMatId) return product->ne[2];
    return rows_of<float>(product).size() / product->src[0]->ne[2];
}

size_t activations_of(const Tensor* input) { return rows_of<float>(input).size() * (input->ne[0] / kBlock); }

// nodes[first], and the products right after it that can run beside it.
std::vector<Tensor*> products_at(const std::vector<Tensor*>& nodes, size_t first) {
    std::vector<Tensor*> products = {nodes[first]};
    for (size_t next = first + 1; next < std::min(nodes.size(), first + kMaxProducts); next++) {
        Tensor* node = nodes[next];
        const auto shares_memory = [&](const Tensor* other) { return bytes_of(other).overlaps(bytes_of(node)); };
        if (!is_sibling(products[0], node)) break;
        if (std::any_of(products.begin(), products.end(), shares_memory)) break;
        products.push_back(node);
    }
    return products;
}

}  // namespace

Program::Program(Attachment& attachment)
    : attachment_(attachment), team_(attachment.threads), scratch_(attachment.threads) {}

void Program::reorder(Graph& graph) const {
    States::keep_inputs(graph);
    Tensor** const end = graph.nodes + graph.n_nodes;
    for (Tensor** node = graph.nodes; node != end; node++) {
        if (!is_packed_product(*node)) continue;
        const Tensor* input = (*node)->src[1];
        const Tensor* storage = input->view_src ? input->view_src : input;
        for (Tensor** later = node + 1; later != end && later - node < kLookAhead; later++) {
            if ((*later)->view_src == storage) break;  // it may change the input in place
            if (is_sibling(*node, *later)) std::rotate(++node, later, later + 1);
        }
    }
}

std::optional<Graph> Program::translate(const Graph& graph) {
    if (graph.uid == 0 || graph.uid != uid_) {
        uid_ = 0;
        rebuild(graph);
        uid_ = graph.uid;
    }
    if (attachment_.refusals) return std::nullopt;
    Graph translated = graph;
    translated.nodes = nodes_.data();
    translated.n_nodes = attachment_.states && attachment_.states->runs.empty() ? 0 : int(nodes_.size());
    return translated;
}

void Program::rebuild(const Graph& graph) {
    const Isa& isa = *attachment_.isa;
    segments_.clear();
    nodes_.clear();
    groupings_.clear();
    routings_.clear();
    texts_.clear();
    prepared_ = {};
    attachment_.stock_operations = attachment_.unordered_masks = 0;

    std::vector<Tensor*> nodes;
    std::copy_if(graph.nodes, graph.nodes + graph.n_nodes, std::back_inserter(nodes), computes);
    attachment_.refusals += choose_rounded_tensors(attachment_, nodes);
    if (attachment_.only_fills_cache) keep_cache_writes(graph, nodes);
    for (const Tensor* node : nodes) {
        if (is_packed_product(node)) activations_.reserve(kMaxProducts * activations_of(node->src[1]));
    }
    if (attachment_.is_encoder) reserve_for_encoder(nodes);
    for (size_t index = 0; index < nodes.size(); index++) {
        Tensor* node = nodes[index];
        const bool is_product = node->op == Op::MulMat || node->op == Op::MulMatId;
        if (is_product && tokens_of(node) >= kWatchedWidth) begin_segment();
        if (attachment_.states && States::is_involved(node)) {
            States::Work work = attachment_.states->translate(node, team_.capacity());
            if (work.job) add(std::move(work.job), work.access);
        } else if (is_sliced_product(node)) {
            add(std::make_unique<SlicesJob>(isa, packed_matrix(node->src[0], isa), rows_of<const float>(node->src[1]),
                                            rows_of<float>(node), team_.capacity()),
                access_of(node));
        } else if (is_packed_product(node)) {
            const std::vector<Tensor*> products = products_at(nodes, index);
            add_products(products);
            index += products.size() - 1;
        } else if (is_packed_lookup(node)) {
            const Tensor* ids = node->src[1];
            add(std::make_unique<EmbedJob>(isa, packed_matrix(node->src[0], isa), static_cast<int32_t*>(ids->data),
                                           int(ids->ne[0]), static_cast<float*>(node->data)),
                access_of(node));
        } else if (std::any_of(std::begin(node->src), std::end(node->src), is_packed)) {
            attachment_.refusals++;
        } else if (const size_t count = add_encoder_nodes(nodes, index)) {
            index += count - 1;
        } else if (add_attention_node(nodes, index)) {
            continue;
        } else if (is_float_product(node)) {
            add_float_product(node);
        } else if (is_row_scaling(node)) {
            add(std::make_unique<ScaleRowsJob>(rows_of<const float>(node->src[0]), rows_of<const float>(node->src[1]),
                                               rows_of<float>(node), node->ne[0], team_.capacity()),
                access_of(node));
        } else if (is_rms_norm(node)) {
            const Tensor* next = index + 1 < nodes.size() ? nodes[index + 1] : nullptr;
            const Tensor* weights = weights_applied_in_place(node, next);
            Access access = access_of(node);
            if (weights) access.reads.add(bytes_of(weights)), index++;
            add(std::make_unique<RmsNormJob>(rms_norm_of(node, weights), team_.capacity()), access);
        } else if (auto job = rounding_job(isa, node, team_.capacity())) {
            add(std::move(job), access_of(node));
        } else if (auto job = borrowed_job(node, team_.capacity())) {
            add(std::move(job), access_of(node));
        } else {
            nodes_.push_back(node);
            prepared_ = {};
            if (depends_on_width(node) && attachment_.stock_operations++ == 0)
                attachment_.stock_operation = ggml.op_name(node->op);
        }
    }
    for (const Segment& segment : segments_) {
        for (Arena<float>& scratch : scratch_) scratch.reserve(segment.schedule.scratch_floats());
    }
}

void Program::begin_segment() {
    Segment& segment = segments_.emplace_back(Segment{this, {}, {}});
    const CustomParams params = {run_segment, kAllThreads, &segment};
    segment.node.op = Op::Custom;
    segment.node.flags = kComputeFlag;
    std::fill_n(segment.node.ne, 4, 1);
    std::memcpy(segment.node.op_params, &params, sizeof params);
    nodes_.push_back(&segment.node);
}

void Program::add(std::unique_ptr<Job> job, const Access& access) {
    if (segments_.empty() || nodes_.back() != &segments_.back().node) begin_segment();
    if (access.writes.overlaps(prepared_.memory)) prepared_ = {};
    segments_.back().schedule.add(std::move(job), access);
}

const RouteJob& Program::routing_of(const Tensor* node) {
    const Tensor* ids = node->src[2];
    const int64_t experts = node->src[0]->ne[2];
    const RouteJob*& routing = routings_[{ids, experts}];
    if (!routing) {
        auto job = std::make_unique<RouteJob>(rows_of<const int32_t>(ids), int(ids->ne[0]), int(experts));
        routing = job.get();
        add(std::move(job), {{bytes_of(ids)}, {routing->result()}});
    }
    return *routing;
}

// The input is quantised once for each format among the products.
void Program::add_products(const std::vector<Tensor*>& nodes) {
    const Isa& isa = *attachment_.isa;
    const int threads = team_.capacity();
    const Tensor* input = nodes[0]->src[1];
    const size_t earlier_routings = routings_.size();
    const RouteJob* routing = nodes[0]->op == Op::MulMatId ? &routing_of(nodes[0]) : nullptr;
    Quantized quantized[kFormatCount] = {};
    Activation* free = activations_.data();
    std::vector<Product> products;
    Access access;
    for (const Tensor* node : nodes) {
        const PackedMatrix matrix = packed_matrix(node->src[0], isa);
        Quantized& activations = quantized[matrix.format];
        if (!activations.data) {
            const auto rows = rows_of<const float>(input);
            activations = {std::exchange(free, free + activations_of(input)), rows.size(), matrix.columns / kBlock};
            access.reads.add(activations.bytes());
            add(std::make_unique<QuantizeJob>(isa.matrix[matrix.format], routing ? nullptr : isa.arrange, rows,
                                              activations, threads),
                {{bytes_of(input)}, {activations.bytes()}});
        }
        Product product = {matrix, activations, static_cast<float*>(node->data), matrix.rows};
        if (has_shortlist(attachment_, node->src[0])) {
            product.rows = int64_t(attachment_.common_groups) * kShortlistGroup;
            add(std::make_unique<ShortlistJob>(isa, product, attachment_.wanted_groups, threads),
                {access.reads, {bytes_of(node)}});
        }
        products.push_back(product);
        access.writes.add(bytes_of(node));
    }
    if (!routing) return add(std::make_unique<MultiplyJob>(isa, std::move(products), threads), access);
    access.reads.add(routing->result());
    const bool routed_before = routings_.size() == earlier_routings;
    add(std::make_unique<ExpertsJob>(isa, std::move(products), *routing, routed_before, threads), access);
}

void Program::add_float_product(const Tensor* node) {
    const Isa& isa = *attachment_.isa;
    Access access = access_of(node);
    if (const uint8_t* wanted = attachment_.wanted_groups; has_shortlist(attachment_, node->src[0]))
        return add(std::make_unique<FloatShortlistJob>(isa, float_product(node), wanted, team_.capacity()), access);
    if (node->op == Op::MulMat)
        return add(std::make_unique<FloatJob>(isa, float_product(node), team_.capacity()), access);
    const RouteJob& routing = routing_of(node);
    access.reads.add(routing.result());
    add(std::make_unique<FloatExpertsJob>(isa, float_product(node), routing, team_.capacity()), access);
}

void Program::run_segment(Tensor*, int thread, int threads, void* segment) {
    const auto& [program, schedule, node] = *static_cast<Segment*>(segment);
    threads = std::min(threads, program->team_.capacity());
    if (thread < threads) schedule.run(program->team_, thread, threads, program->scratch_[thread].data());
}

}  // namespace edgespec

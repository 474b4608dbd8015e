#include "ggml/states.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "ggml/operations.h"

namespace edgespec {
namespace {

using namespace abi;

const Tensor* storage_of(const Tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; }

char stored_mark;

bool is_stored(const Tensor* tensor) { return storage_of(tensor)->extra == &stored_mark; }

bool is_gathered(const Tensor* tensor) {
    return storage_of(tensor)->op == Op::GetRows && is_stored(storage_of(tensor)->src[0]);
}

// A convolution's input: | the state's columns | a column for each token |
bool is_window(const Tensor* tensor) {
    const Tensor* joined = storage_of(tensor);
    return joined->op == Op::Concat && joined->op_params[0] == 0 && is_gathered(joined->src[0]);
}

bool holds_state(const Tensor* tensor) {
    return tensor && (is_stored(tensor) || is_gathered(tensor) || is_window(tensor));
}

bool only_moves_state(const Tensor* node) {
    if (node->op == Op::GetRows || node->op == Op::Concat) return is_gathered(node) || is_window(node);
    return (node->op == Op::Fill || node->op == Op::Cpy) && is_stored(node);
}

bool has_float_rows(const Tensor* tensor) {
    return tensor->type == Type::F32 && (tensor->nb[0] == sizeof(float) || tensor->ne[0] == 1) && tensor->ne[3] == 1;
}

// Floats of the model's own, with no gaps. They are still there when the log is replayed.
bool are_weights(const Tensor* tensor) {
    return has_float_rows(tensor) && tensor->nb[1] == tensor->ne[0] * sizeof(float) &&
           storage_of(tensor)->op == Op::None;
}

ptrdiff_t floats(size_t bytes) { return ptrdiff_t(bytes / sizeof(float)); }
const float* floats_of(const Tensor* tensor) { return static_cast<const float*>(tensor->data); }

// Of a tensor that is [token][head][element].
HeadVectors<const float> by_head(const Tensor* tensor, int64_t repeat = 1) {
    return {floats_of(tensor), floats(tensor->nb[2]), floats(tensor->nb[1]), int(tensor->ne[1]), int(repeat)};
}

// Of rows that are cut into a layer's heads, each `size` floats long.
HeadVectors<const float> in_pieces(const Tensor* tensor, size_t row_bytes, const RecurrentLayer& layer, int size) {
    return {floats_of(tensor), floats(row_bytes), size, layer.heads};
}

struct Found {
    RecurrentLayer layer;
    RecurrentInputs inputs;
    const Tensor* state;
};

std::optional<Found> convolution(const Tensor* node) {
    const Tensor *window = node->src[0], *weights = node->src[1], *input = node->src[2];
    if (!is_window(window) || window->view_src || input != window->src[1] || !are_weights(weights)) return {};
    const Tensor* state = window->src[0];
    if (input->type != Type::F32 || input->nb[1] != sizeof(float) || state->ne[0] + 1 != weights->ne[0]) return {};
    const int values = channels_per_head(node->ne[0]);
    const RecurrentLayer layer = {
        Recurrence::Convolution, int(node->ne[0] / values), int(state->ne[0]), values, 0, floats_of(weights)};
    RecurrentInputs inputs;
    inputs.value = in_pieces(input, input->nb[0], layer, values);
    if (node->ne[0] % values != 0) return {};
    return Found{layer, inputs, state};
}

// The tokens' inputs, each `lag` tokens late. They are rows of `channels` floats.
std::optional<Found> delay(const Tensor* input, size_t row_bytes, int64_t channels, int lag, const Tensor* state) {
    const int values = channels_per_head(channels);
    if (input->type != Type::F32 || channels % values != 0) return {};
    const RecurrentLayer layer = {Recurrence::Delay, int(channels / values), lag, values};
    RecurrentInputs inputs;
    inputs.value = in_pieces(input, row_bytes, layer, values);
    return Found{layer, inputs, state};
}

// A copy of part of a convolution's window, with a row for each token.
std::optional<Found> earlier_inputs(const Tensor* node) {
    const Tensor *part = node->src[0], *window = storage_of(part), *input = node->src[2];
    if (!is_window(part) || input != window->src[1] || input->nb[1] != sizeof(float)) return {};
    const int lag = int(window->src[0]->ne[0] - floats(part->view_offs));
    const bool is_transposed = part->nb[0] == window->nb[1] && part->nb[1] == sizeof(float);
    if (!is_transposed || lag < 0 || node->ne[0] != input->ne[1] || node->ne[1] != input->ne[0]) return {};
    return delay(input, input->nb[0], node->ne[0], lag, window->src[0]);
}

// RWKV's shift: | the state's row | the rows of all tokens but the last |. The last one's row lies after those.
std::optional<Found> token_shift(const Tensor* node) {
    const Tensor *state = node->src[0], *input = node->src[1];
    if (node->op_params[0] != 1 || !is_gathered(state) || state->ne[1] != 1 || !has_float_rows(input)) return {};
    if (input->view_offs != 0 || bytes_of(storage_of(input)).end != bytes_of(input).begin + node->ne[1] * input->nb[1])
        return {};
    return delay(input, input->nb[1], node->ne[0], 1, state);
}

std::optional<Found> rwkv(const Tensor* node) {
    const int last = node->op == Op::GatedLinear ? 4 : node->op == Op::Rwkv6 ? 5 : 6;
    const Tensor* const* src = node->src;
    const int heads = int(src[0]->ne[1]), size = int(src[0]->ne[0]);
    if (!std::all_of(src, src + last, has_float_rows) || !is_gathered(src[last]) || src[last + 1]) return {};
    if (size % kStateMultiple != 0) return {};
    if (node->op == Op::Rwkv7) {
        return Found{{Recurrence::Rwkv7, heads, size, size, size},
                     {by_head(src[0]), by_head(src[2]), by_head(src[3]), by_head(src[1]), by_head(src[5]),
                      by_head(src[4])},
                     src[last]};
    }
    const RecurrentInputs inputs = {by_head(src[2]), by_head(src[0]), by_head(src[1]), by_head(src[last - 1])};
    if (node->op == Op::Rwkv6) {
        if (!are_weights(src[3])) return {};
        return Found{{Recurrence::Rwkv6, heads, size, size, size, floats_of(src[3])}, inputs, src[last]};
    }
    float scale;
    std::memcpy(&scale, node->op_params, sizeof scale);
    if (std::abs(scale * scale * size - 1) > 1e-5f) return {};
    return Found{{Recurrence::GatedLinear, heads, size, size, size}, inputs, src[last]};
}

std::optional<Found> delta_net(const Tensor* node) {
    const Tensor *value = node->src[2], *gate = node->src[3], *state = node->src[5];
    const int size = int(value->ne[0]);
    if (!std::all_of(node->src, node->src + 5, has_float_rows) || !is_gathered(state) || node->src[6]) return {};
    if (size % kStateMultiple != 0 || node->src[0]->ne[0] != size) return {};
    return Found{{Recurrence::DeltaNet, int(value->ne[1]), size, size, int(gate->ne[0])},
                 {by_head(node->src[0]), by_head(node->src[1]), by_head(value), by_head(gate), by_head(node->src[4])},
                 state};
}

std::optional<Found> scan(const Tensor* node) {
    const Tensor *state = node->src[0], *value = node->src[1], *rate = node->src[2], *weights = node->src[3];
    const Tensor *key = node->src[4], *query = node->src[5];
    if (!std::all_of(node->src + 1, node->src + 6, has_float_rows) || !is_stored(state) || node->src[7]) return {};
    if (!are_weights(weights)) return {};
    const int heads = int(value->ne[1]), keys = int(key->ne[0]), groups = int(key->ne[1]);
    if (value->ne[0] % kStateMultiple == 0 && keys % kStateMultiple == 0) {
        const RecurrentLayer layer = {Recurrence::Mamba2,  heads, keys, int(value->ne[0]), int(weights->ne[0]),
                                      floats_of(weights)};
        const int repeat = heads / groups;
        return Found{
            layer,
            {by_head(query, repeat), by_head(key, repeat), by_head(value), {}, in_pieces(rate, rate->nb[1], layer, 1)},
            state};
    }
    const int values = channels_per_head(heads);
    if (value->ne[0] != 1 || value->nb[1] != sizeof(float) || heads % values != 0) return {};
    if (groups != 1 || weights->ne[0] != keys) return {};
    const RecurrentLayer layer = {Recurrence::Mamba, heads / values, keys, values, keys, floats_of(weights)};
    return Found{layer,
                 {by_head(query), by_head(key), in_pieces(value, value->nb[2], layer, values), {},
                  in_pieces(rate, rate->nb[1], layer, values)},
                 state};
}

std::optional<Found> layer_of(const Tensor* node) {
    switch (node->op) {
        case Op::SsmConv:
            return convolution(node);
        case Op::Cont:
            return earlier_inputs(node);
        case Op::Concat:
            return token_shift(node);
        case Op::DeltaNet:
            return delta_net(node);
        case Op::SsmScan:
            return scan(node);
        case Op::GatedLinear:
        case Op::Rwkv6:
        case Op::Rwkv7:
            return rwkv(node);
        default:
            return {};
    }
}

}  // namespace

States::States(const Isa& isa, RecurrentMemory& stock) : isa_(isa) {
    for (const std::vector<Tensor*>& tensors : {stock.convolutions, stock.matrices}) {
        for (Tensor* tensor : tensors) {
            if (tensor) tensor->extra = &stored_mark;
        }
    }
}

// Whoever keeps the states: llama.cpp plans its graphs' memory before we can take them over.
void States::keep_inputs(Graph& graph) {
    for (Tensor** node = graph.nodes; node != graph.nodes + graph.n_nodes; node++) {
        if ((*node)->op != Op::SsmConv && (*node)->op != Op::Cont) continue;
        const Tensor* window = storage_of((*node)->src[0]);
        if (window->op == Op::Concat && storage_of(window->src[0])->op == Op::GetRows) (*node)->src[2] = window->src[1];
    }
}

bool States::is_involved(const Tensor* node) {
    return holds_state(node) || std::any_of(std::begin(node->src), std::end(node->src), holds_state);
}

States::Work States::translate(const Tensor* node, int threads) {
    if (only_moves_state(node)) return {};
    std::optional<Found> found = layer_of(node);
    if (!found) {
        knows_all_ = false;
        return {};
    }
    const RecurrentLayer& layer = place(found->layer, found->state);
    found->inputs.out = {static_cast<float*>(node->data), layer.heads * layer.values, layer.values, layer.heads};
    Access access = {{}, {bytes_of(node)}};
    for (const Tensor* source : node->src) {
        if (source && !holds_state(source)) access.reads.add(bytes_of(storage_of(source)));
    }
    return {std::make_unique<RecurrentJob>(isa_, layer, found->inputs, runs, threads), access};
}

const RecurrentLayer& States::place(RecurrentLayer layer, const Tensor* state) {
    const Tensor* stored = is_stored(state) ? storage_of(state) : storage_of(storage_of(state)->src[0]);
    Layer& placed = layers_[{stored, state->view_offs, layer.kind, layer.keys}];
    if (!placed.memory) {
        placed.memory.reset(new float[kLogEntries * layer.entry_floats()]);  // untouched until an entry is used
        layer.log = placed.memory.get();
        layer.offset = state_floats_;
        state_floats_ += layer.state_floats();
        log_floats_ += kLogEntries * layer.entry_floats();
        static_cast<RecurrentLayer&>(placed) = layer;
    }
    return placed;
}

void States::replay(const StateRun& run) const {
    for (const auto& [where, layer] : layers_) edgespec::replay(isa_, layer, run);
}

}  // namespace edgespec

#include "compute/experts.h"

namespace edgespec {

RouteJob::RouteJob(Rows<const int32_t> ids, int used, int experts)
    : ids_(ids), used_(used), choices_(ids.size() * used), ends_(experts + 1) {
    routes_.reserve(most_routes());
}

// A counting sort. The last bucket is for the choices that name no expert.
void RouteJob::run(int, float*) const {
    const uint32_t experts = ends_.size() - 1;
    const auto each_choice = [&](auto visit) {
        for (int token = 0, choice = 0; token < tokens(); token++) {
            const int32_t* ids = ids_.row(token);
            for (int i = 0; i < used_; i++) visit(choice++, ends_[std::min(uint32_t(ids[i]), experts)]);
        }
    };
    std::fill(ends_.begin(), ends_.end(), 0);
    each_choice([](int, int32_t& count) { count++; });
    routes_.clear();
    for (uint32_t expert = 0, first = 0; expert <= experts; expert++) {
        const int count = ends_[expert];
        if (count) routes_.push_back({expert < experts ? int(expert) : kNoExpert, choices_.data() + first, count});
        ends_[expert] = first;
        first += count;
    }
    each_choice([&](int choice, int32_t& end) { choices_[end++] = choice; });
}

ExpertsJob::ExpertsJob(const Isa& isa, std::vector<Product> products, const RouteJob& routing, bool routed_before,
                       int threads)
    : isa_(isa), products_(std::move(products)), routing_(routing), routed_before_(routed_before) {
    const PackedMatrix& matrix = products_[0].matrix;
    tiles_ = matrix.tiles;
    const int64_t most_tiles = products_.size() * routing.most_routes() * tiles_;
    // An item gathers its tokens first, so it should be larger than one of a plain product.
    tiles_per_item_ = 2 * pieces_per_item(most_tiles / 2, matrix.tile_bytes, isa.tile_rows, routing.tokens(), threads);
    parts_ = divide_up(tiles_, tiles_per_item_);
    tiles_ahead_ = std::min<int64_t>(divide_up(2 * kAheadBytes, matrix.tile_bytes), tiles_);
    items = threads;
}

size_t ExpertsJob::scratch_floats() const {
    return kMaxTokens * products_[0].input.blocks * sizeof(Activation) / sizeof(float);
}

ExpertsJob::Expert ExpertsJob::expert_at(int index) const {
    const std::vector<Route>& routes = routing_.routes();
    const Product* product = products_.data();
    for (; index >= int(routes.size()); index -= routes.size()) product++;
    return {*product, routes[index], std::max(routes[index].expert, 0) * product->matrix.tiles};
}

void ExpertsJob::run(int item, float* scratch) const {
    const int index = item / parts_, begin = item % parts_ * tiles_per_item_;
    const int end = std::min(begin + tiles_per_item_, tiles_);
    const Expert expert = expert_at(index), next = expert_at(item + parts_ < items_in_this_pass() ? index + 1 : index);
    const Route& route = expert.route;
    const PackedMatrix& matrix = expert.product.matrix;
    const Quantized& input = expert.product.input;
    Activation* const gathered = reinterpret_cast<Activation*>(scratch);  // [block][token]

    for (int first = 0, groups = int(divide_up(route.count, kMaxTokens)); groups > 0; groups--) {
        const int width = int(divide_up(route.count - first, groups));
        float* tokens[kMaxTokens];
        for (int t = 0; t < width; t++) {
            const int choice = route.choices[first++];
            const int64_t row = routing_.input_row(choice, input.tokens), stride = input.width(row);
            const Activation* from = input.at(row);
            for (int64_t block = 0; block < input.blocks; block++) gathered[block * width + t] = from[block * stride];
            tokens[t] = expert.product.out + choice * matrix.rows;
        }
        if (isa_.arrange) isa_.arrange(gathered, input.blocks, width);
        for (int tile = begin; tile < end; tile++) {
            const Output part = {tokens, tile * matrix.tile_rows, matrix.rows_in(tile)};
            if (route.expert == kNoExpert) {
                for (int t = 0; t < width; t++) std::fill_n(tokens[t] + part.first_row, part.rows, 0.0f);
            } else {
                const int later = tile + tiles_ahead_;
                const Tile ahead = later < tiles_ ? expert.tile(later) : next.tile(later - tiles_);
                isa_.matrix[matrix.format].multiply(expert.tile(tile), ahead, input.blocks, gathered, width, part);
            }
        }
    }
}

Weights ExpertsJob::first_weights(int thread, int threads) const {
    if (!routed_before_) return {};
    const int item = Team::first_item(items_in_this_pass(), thread, threads);
    if (item >= items_in_this_pass()) return {};
    const Expert expert = expert_at(item / parts_);
    const int tile = item % parts_ * tiles_per_item_;
    return {expert.tile(tile), (tiles_ - tile) * expert.product.matrix.tile_bytes / 2};
}

ScaleRowsJob::ScaleRowsJob(Rows<const float> input, Rows<const float> factors, Rows<float> out, int64_t columns,
                           int threads)
    : input_(input), factors_(factors), out_(out), columns_(columns) {
    items = out.counts[1] * out.counts[2] == 1 ? 1 : threads;  // one token's rows are then added on one thread
}

void ScaleRowsJob::run(int item, float*) const {
    const int64_t *counts = out_.counts, *own = factors_.counts, end = out_.size() * (item + 1) / items;
    for (int64_t row = out_.size() * item / items; row < end;) {
        const int64_t j = row / counts[0] % counts[1], k = row / counts[0] / counts[1];
        const int64_t own_j = j % own[1], own_k = k % own[2];
        for (int64_t i = row % counts[0]; i < counts[0] && row < end; i++, row++) {
            const float factor = *factors_.at(i < own[0] ? i : i % own[0], own_j, own_k), *input = input_.at(i, j, k);
            std::transform(input, input + columns_, out_.at(i, j, k), [factor](float value) { return value * factor; });
        }
    }
}

}  // namespace edgespec

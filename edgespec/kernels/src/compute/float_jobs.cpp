#include "compute/float_jobs.h"

#include <tuple>

namespace edgespec {
namespace {

constexpr int kRowsAtOnce = 4;  // as in matmul_floats.h

int64_t rows_per_item(const FloatMatrix& matrix, int64_t slices, int64_t tokens, int threads) {
    const int64_t pieces = slices * divide_up(matrix.rows, kRowsAtOnce);
    const int64_t piece_bytes = kRowsAtOnce * std::max<int64_t>(matrix.row_stride, 1);
    return kRowsAtOnce * pieces_per_item(pieces, piece_bytes, kRowsAtOnce, tokens, threads);
}

// Multiplies some rows by `count` tokens. ends_of(token) gives its input and its output.
template <class Ends>
void multiply_rows(const Isa& isa, const FloatMatrix& matrix, int64_t first_row, int64_t most_rows, int64_t count,
                   Ends ends_of) {
    const int rows = int(std::min(most_rows, matrix.rows - first_row));
    for (int64_t first = 0; first < count; first += kMaxTokens) {
        const int width = int(std::min<int64_t>(kMaxTokens, count - first));
        const float* inputs[kMaxTokens];
        float* outputs[kMaxTokens];
        for (int t = 0; t < width; t++) std::tie(inputs[t], outputs[t]) = ends_of(first + t);
        isa.multiply_floats(matrix, inputs, width, {outputs, first_row, rows});
    }
}

}  // namespace

FloatJob::FloatJob(const Isa& isa, const FloatProduct& product, int threads) : isa_(isa), product_(product) {
    const int64_t* counts = product.input.counts;
    rows_per_item_ = rows_per_item(product.matrix, counts[1] * counts[2], counts[0], threads);
    parts_ = divide_up(product.matrix.rows, rows_per_item_);
    items = int(counts[1] * counts[2] * parts_);
}

void FloatJob::run(int item, float*) const {
    const Rows<const float>& input = product_.input;
    const int64_t *counts = input.counts, *matrices = product_.slices.counts;
    const int64_t j = item / parts_ % counts[1], k = item / parts_ / counts[1];
    FloatMatrix matrix = product_.matrix;
    matrix.data = product_.slices.at(0, j / (counts[1] / matrices[1]), k / (counts[2] / matrices[2]));
    multiply_rows(isa_, matrix, item % parts_ * rows_per_item_, rows_per_item_, counts[0],
                  [&](int64_t token) { return std::pair(input.at(token, j, k), product_.out.at(token, j, k)); });
}

Weights FloatJob::first_weights(int thread, int threads) const {
    const int item = Team::first_item(items, thread, threads);
    if (item >= parts_) return {};
    const FloatMatrix& matrix = product_.matrix;
    const uint8_t* start = matrix.data + item * rows_per_item_ * matrix.row_stride;
    const size_t half = std::min<size_t>((matrix.rows - item * rows_per_item_) * matrix.row_stride, kEarlyBytes) / 2;
    return {{start, start + half}, half};
}

FloatExpertsJob::FloatExpertsJob(const Isa& isa, const FloatProduct& product, const RouteJob& routing, int threads)
    : isa_(isa), product_(product), routing_(routing) {
    rows_per_item_ = rows_per_item(product.matrix, routing.most_routes(), routing.tokens(), threads);
    parts_ = divide_up(product.matrix.rows, rows_per_item_);
    items = threads;
}

void FloatExpertsJob::run(int item, float*) const {
    const Route& route = routing_.routes()[item / parts_];
    const int64_t first_row = item % parts_ * rows_per_item_;
    FloatMatrix matrix = product_.matrix;
    if (route.expert == kNoExpert) {
        const int64_t rows = std::min(rows_per_item_, matrix.rows - first_row);
        for (int i = 0; i < route.count; i++) std::fill_n(product_.out.row(route.choices[i]) + first_row, rows, 0.0f);
        return;
    }
    matrix.data = product_.slices.at(0, route.expert, 0);
    multiply_rows(isa_, matrix, first_row, rows_per_item_, route.count, [&](int64_t i) {
        const int choice = route.choices[i];
        return std::pair(product_.input.row(routing_.input_row(choice, product_.input.size())),
                         product_.out.row(choice));
    });
}

}  // namespace edgespec

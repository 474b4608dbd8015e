#include "compute/jobs.h"

#include <algorithm>
#include <cmath>

namespace edgespec {
namespace {

constexpr int64_t kItemBytes = 16 << 10;  // of weights, at least, so that taking an item costs next to nothing
constexpr int64_t kPromptItemRows = 128;  // rows that reuse a group's activations while those are in the cache

int64_t tiles_of(const Product& product) { return divide_up(product.rows, product.matrix.tile_rows); }

void multiply_tiles(const Isa& isa, const Product& product, int64_t begin, int64_t end) {
    const PackedMatrix& matrix = product.matrix;
    const Quantized& input = product.input;
    for (int64_t first = 0; first < input.tokens; first += kMaxTokens) {
        const int width = input.width(first);
        float* tokens[kMaxTokens];
        for (int t = 0; t < width; t++) tokens[t] = product.out + (first + t) * matrix.rows;
        for (int64_t index = begin; index < end; index++) {
            const Tile tile = matrix.tile(index), ahead = {tile.unit + kAheadBytes, tile.next + kAheadBytes};
            const Output out = {tokens, index * matrix.tile_rows, matrix.rows_in(index)};
            isa.matrix[matrix.format].multiply(tile, ahead, input.blocks, input.at(first), width, out);
        }
    }
}

}  // namespace

int64_t pieces_per_item(int64_t pieces, int64_t piece_bytes, int64_t piece_rows, int64_t tokens, int threads) {
    const int64_t wanted = tokens > kMaxTokens ? kPromptItemRows / piece_rows : divide_up(kItemBytes, piece_bytes);
    return std::clamp<int64_t>(pieces / (8 * threads), 1, wanted);
}

QuantizeJob::QuantizeJob(const MatrixKernels& kernels, Arrange arrange, Rows<const float> input, const Quantized& out,
                         int threads)
    : kernels_(kernels), arrange_(arrange), input_(input), out_(out) {
    items = out.tokens == 1 || out.tokens * out.blocks * kBlock <= kSoloFloats ? 1 : threads;
    parts_ = int(divide_up(items, divide_up(out.tokens, kMaxTokens)));
    if (items > 1) items = int(parts_ * divide_up(out.tokens, kMaxTokens));
}

// Within a group, items are runs of units, not of tokens: the tokens of a block share cache lines.
void QuantizeJob::run(int item, float*) const {
    const int64_t units = divide_up(out_.blocks, kUnitBlocks), part = item % parts_;
    const int64_t begin = units * part / parts_ * kUnitBlocks;
    const int64_t end = std::min(units * (part + 1) / parts_ * kUnitBlocks, out_.blocks);
    const int64_t stop = items == 1 ? out_.tokens : std::min<int64_t>((item / parts_ + 1) * kMaxTokens, out_.tokens);
    for (int64_t first = item / parts_ * kMaxTokens; first < stop; first += kMaxTokens) {
        const int width = out_.width(first);
        Activation* const out = out_.at(first) + begin * width;
        for (int t = 0; t < width; t++)
            kernels_.quantize(input_.row(first + t) + begin * kBlock, end - begin, out + t, width);
        if (arrange_) arrange_(out, end - begin, width);
    }
}

MultiplyJob::MultiplyJob(const Isa& isa, std::vector<Product> products, int threads)
    : isa_(isa), products_(std::move(products)) {
    int64_t tiles = 0;
    for (const Product& product : products_) tiles += tiles_of(product);
    const Product& first = products_[0];
    tiles_per_item_ = pieces_per_item(tiles, first.matrix.tile_bytes, isa.tile_rows, first.input.tokens, threads);
    items = 0;
    for (const Product& product : products_) items += items_of(product);
}

int MultiplyJob::items_of(const Product& product) const { return int(divide_up(tiles_of(product), tiles_per_item_)); }

const Product& MultiplyJob::locate(int& item) const {
    const Product* product = products_.data();
    for (; item >= items_of(*product); product++) item -= items_of(*product);
    return *product;
}

void MultiplyJob::run(int item, float*) const {
    const Product& product = locate(item);
    const int64_t begin = item * tiles_per_item_;
    multiply_tiles(isa_, product, begin, std::min(begin + tiles_per_item_, tiles_of(product)));
}

Weights MultiplyJob::first_weights(int thread, int threads) const {
    int item = Team::first_item(items, thread, threads);
    if (item >= items) return {};
    const PackedMatrix& matrix = locate(item).matrix;
    const int64_t tile = item * tiles_per_item_;
    return {matrix.tile(tile), (matrix.tiles - tile) * matrix.tile_bytes / 2};
}

ShortlistJob::ShortlistJob(const Isa& isa, const Product& product, const uint8_t* wanted, int threads)
    : isa_(isa), product_(product), wanted_(wanted) {
    items = 4 * threads;
}

void ShortlistJob::run(int item, float*) const {
    const PackedMatrix& matrix = product_.matrix;
    const int64_t first = tiles_of(product_), tiles = matrix.tiles - first;
    for (int64_t tile = first + tiles * item / items; tile < first + tiles * (item + 1) / items; tile++) {
        const int64_t row = tile * matrix.tile_rows, rows = matrix.rows_in(tile);
        if (wanted_[row / kShortlistGroup]) {
            multiply_tiles(isa_, product_, tile, tile + 1);
        } else {
            for (int64_t token = 0; token < product_.input.tokens; token++)
                std::fill_n(product_.out + token * matrix.rows + row, rows, -INFINITY);
        }
    }
}

EmbedJob::EmbedJob(const Isa& isa, PackedMatrix matrix, const int32_t* ids, int count, float* out)
    : isa_(isa), matrix_(matrix), ids_(ids), out_(out) {
    items = count;
}

void EmbedJob::run(int item, float*) const {
    const int32_t id = ids_[item];
    isa_.matrix[matrix_.format].read_row(matrix_.tile(id / matrix_.tile_rows), matrix_.columns / kBlock,
                                         id % matrix_.tile_rows, out_ + item * matrix_.columns);
}

}  // namespace edgespec

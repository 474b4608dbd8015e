#include "compute/jobs.h"

#include <algorithm>
#include <cmath>

namespace edgespec {
namespace {

constexpr int64_t kItemBytes = 16 << 10;  // of weights, at least, so that taking an item costs next to nothing
constexpr int64_t kPromptItemRows = 128;  // rows that reuse a group's activations while those are in the cache

int64_t tiles_of(const Product& product) { return divide_up(product.rows, product.matrix.tile_rows); }

void multiply_tiles(const Isa& isa, const Product& product, int64_t begin, int64_t end, int64_t tokens) {
    const PackedMatrix& matrix = product.matrix;
    const int64_t blocks = matrix.columns / kBlock, tile_rows = matrix.tile_rows;
    for (int64_t first = 0; first < tokens; first += kMaxTokens) {
        const int width = int(std::min<int64_t>(kMaxTokens, tokens - first));
        for (int64_t tile = begin; tile < end; tile++) {
            const int64_t row = tile * tile_rows;
            const Output out = {product.out + first * matrix.rows + row, matrix.rows,
                                int(std::min(tile_rows, matrix.rows - row))};
            isa.matrix[matrix.format].multiply(matrix.tile(tile), blocks, product.input + first * blocks, width, out);
        }
    }
}

}  // namespace

QuantizeJob::QuantizeJob(const MatrixKernels& kernels, Rows<const float> input, int64_t columns, Activation* out,
                         int threads)
    : kernels_(kernels), input_(input), blocks_(columns / kBlock), out_(out) {
    items = input.size() == 1 || input.size() * columns <= kSoloFloats ? 1 : threads;
}

// Items are runs of blocks, not of tokens: the tokens of a block share cache lines.
void QuantizeJob::run(int item, float*) const {
    const int64_t tokens = input_.size(), begin = blocks_ * item / items, end = blocks_ * (item + 1) / items;
    for (int64_t token = 0; token < tokens; token++) {
        const int64_t first = token - token % kMaxTokens, width = std::min<int64_t>(kMaxTokens, tokens - first);
        Activation* out = out_ + first * blocks_ + begin * width + (token - first);
        kernels_.quantize(input_.row(token) + begin * kBlock, end - begin, out, int(width));
    }
}

MultiplyJob::MultiplyJob(const Isa& isa, std::vector<Product> products, int64_t tokens, int threads)
    : isa_(isa), products_(std::move(products)), tokens_(tokens) {
    int64_t tiles = 0;
    for (const Product& product : products_) tiles += tiles_of(product);
    const int64_t wanted =
        tokens > kMaxTokens ? kPromptItemRows / isa.tile_rows : divide_up(kItemBytes, products_[0].matrix.tile_bytes());
    tiles_per_item_ = std::clamp<int64_t>(tiles / (8 * threads), 1, wanted);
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
    multiply_tiles(isa_, product, begin, std::min(begin + tiles_per_item_, tiles_of(product)), tokens_);
}

Weights MultiplyJob::weights_from(int item) const {
    if (item >= items) return {};
    const PackedMatrix& matrix = locate(item).matrix;
    const int64_t tile = item * tiles_per_item_;
    return {matrix.tile(tile), (matrix.tiles() - tile) * matrix.tile_bytes() / 2};
}

ShortlistJob::ShortlistJob(const Isa& isa, const Product& product, const uint8_t* wanted, int64_t tokens, int threads)
    : isa_(isa), product_(product), wanted_(wanted), tokens_(tokens) {
    items = 4 * threads;
}

void ShortlistJob::run(int item, float*) const {
    const PackedMatrix& matrix = product_.matrix;
    const int64_t first = tiles_of(product_), tiles = matrix.tiles() - first;
    for (int64_t tile = first + tiles * item / items; tile < first + tiles * (item + 1) / items; tile++) {
        const int64_t row = tile * matrix.tile_rows, rows = std::min<int64_t>(matrix.tile_rows, matrix.rows - row);
        if (wanted_[row / kShortlistGroup]) {
            multiply_tiles(isa_, product_, tile, tile + 1, tokens_);
        } else {
            for (int64_t token = 0; token < tokens_; token++)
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

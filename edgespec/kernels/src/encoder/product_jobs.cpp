#include "encoder/product_jobs.h"

#include <numeric>

namespace edgespec {
namespace {

constexpr size_t kPanelBytes = 256 << 10;  // up to which an item takes twice the rows; half of a small L2 cache
constexpr int kItemsPerThread = 4;
constexpr int kFewestGroups = 4;  // for which it pays to prepare an item's rows once more

}  // namespace

RoundedTokens::RoundedTokens(const Isa& isa, uint32_t* data, int64_t tokens, int64_t columns)
    : data(data),
      tokens(tokens),
      columns(columns),
      row_words(divide_up(columns, kSpanColumns) * (kSpanColumns / isa.encoder->term_depth + 1)) {}

RoundTokensJob::RoundTokensJob(const Isa& isa, Type type, Rows<const uint8_t> input, const RoundedTokens& out)
    : isa_(isa), type_(type), input_(input), out_(out) {
    items = int(out.groups());
}

void RoundTokensJob::run(int item, float*) const {
    const uint8_t* rows[kGroupTokens];
    for (int t = 0; t < out_.count(item); t++) rows[t] = input_.row(int64_t(item) * kGroupTokens + t);
    isa_.encoder->round_tokens(type_, rows, out_.count(item), out_.columns, out_.at(item));
}

Panels::Panels(const FloatMatrix& matrix, int64_t groups, int threads) : matrix_rows(matrix.rows), groups(groups) {
    const int wanted = threads == 1 ? 1 : kItemsPerThread * threads;
    const bool can_double = 2 * kPanelRows * matrix.row_stride <= kPanelBytes && matrix.rows >= 2 * kPanelRows * wanted;
    rows = can_double ? 2 * kPanelRows : kPanelRows;
    parts = std::min(divide_up(wanted, divide_up(matrix.rows, rows)), divide_up(groups, kFewestGroups));
}

Panels::Item Panels::operator[](int item) const {
    const int64_t first_row = item / parts * rows, part = item % parts;
    return {first_row, int(std::min<int64_t>(rows, matrix_rows - first_row)), groups * part / parts,
            groups * (part + 1) / parts};
}

RoundedProductJob::RoundedProductJob(const Isa& isa, const FloatMatrix& matrix, const RoundedTokens& input, float* out,
                                     int threads)
    : isa_(isa), matrix_(matrix), input_(input), out_(out), panels_(matrix, input.groups(), threads) {
    items = panels_.size();
}

void RoundedProductJob::run(int item, float* scratch) const {
    const auto [first_row, rows, first_group, end_group] = panels_[item];
    uint32_t* const weights = reinterpret_cast<uint32_t*>(scratch);
    isa_.encoder->round_weights(matrix_, first_row, rows, weights);
    for (int64_t group = first_group; group < end_group; group++) {
        float* const out = out_ + group * kGroupTokens * matrix_.rows + first_row;
        isa_.encoder->multiply(weights, rows, input_.at(group), input_.count(group), matrix_.columns, out,
                               matrix_.rows);
    }
}

PackingProductJob::PackingProductJob(const Isa& isa, const FloatMatrix& matrix, const uint8_t* codebook,
                                     const Quantized& input, float* out, int threads)
    : isa_(isa),
      matrix_(matrix),
      codebook_(codebook),
      input_(input),
      out_(out),
      panels_(matrix, divide_up(input.tokens, kMaxTokens), threads) {
    items = panels_.size();
}

PackedMatrix PackingProductJob::panel(int rows, float* memory) const {
    return {format_of(matrix_.type), rows, matrix_.columns, isa_.tile_rows, reinterpret_cast<uint8_t*>(memory)};
}

void PackingProductJob::run(int item, float* scratch) const {
    const auto [first_row, rows, first_group, end_group] = panels_[item];
    const PackedMatrix packed = panel(rows, scratch);
    const uint8_t* const file = matrix_.data + first_row * matrix_.row_stride;
    for (size_t at = 0; at < rows * matrix_.row_stride; at += 64) __builtin_prefetch(file + at, 0, 2);
    pack(packed, file, codebook_, 1);
    for (int64_t first = first_group * kMaxTokens; first < end_group * kMaxTokens; first += kMaxTokens) {
        const int width = input_.width(first);
        float* tokens[kMaxTokens];
        for (int t = 0; t < width; t++) tokens[t] = out_ + (first + t) * matrix_.rows + first_row;
        for (int64_t index = 0; index < packed.tiles; index++) {
            const Tile tile = packed.tile(index);
            const Output out = {tokens, index * packed.tile_rows, packed.rows_in(index)};
            isa_.matrix[packed.format].multiply(tile, tile, input_.blocks, input_.at(first), width, out);
        }
    }
}

PoolJob::PoolJob(Rows<const float> states, Rows<const float> weights, int64_t tokens, Rows<float> out)
    : states_(states), weights_(weights), tokens_(tokens), out_(out) {
    items = int(weights.size());
}

void PoolJob::run(int item, float*) const {
    const float* const weights = weights_.row(item);
    int64_t begin = 0, end = tokens_;
    while (begin < end && weights[begin] == 0) begin++;
    while (begin < end && weights[end - 1] == 0) end--;
    for (int64_t i = 0; i < states_.size(); i++)
        out_.row(item)[i] = std::inner_product(weights + begin, weights + end, states_.row(i) + begin, 0.0f);
}

}  // namespace edgespec

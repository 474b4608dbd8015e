#include "compute/slices.h"

namespace edgespec {

SlicesJob::SlicesJob(const Isa& isa, const PackedMatrix& matrix, Rows<const float> input, Rows<float> out, int threads)
    : isa_(isa), matrix_(matrix), input_(input), out_(out) {
    const int64_t heads = input.counts[1] * input.counts[2];
    parts_ = std::min(divide_up(2 * threads, heads), matrix.tiles);
    items = int(heads * parts_);
}

size_t SlicesJob::scratch_floats() const {
    return kMaxTokens * (matrix_.columns / kBlock) * sizeof(Activation) / sizeof(float);
}

void SlicesJob::run(int item, float* scratch) const {
    const MatrixKernels& kernels = isa_.matrix[matrix_.format];
    const int64_t blocks = matrix_.columns / kBlock, tokens = input_.counts[0];
    const int64_t head = head_of(item), group = item / parts_ / input_.counts[1], slice = first_tile(item);
    const int64_t begin = part_begin(item % parts_), end = part_begin(item % parts_ + 1);
    Activation* const quantized = reinterpret_cast<Activation*>(scratch);  // [block][token]

    for (int64_t first = 0; first < tokens; first += kMaxTokens) {
        const int width = int(std::min<int64_t>(kMaxTokens, tokens - first));
        float* outputs[kMaxTokens];
        for (int t = 0; t < width; t++) {
            kernels.quantize(input_.at(first + t, head, group), blocks, quantized + t, width);
            outputs[t] = out_.at(first + t, head, group);
        }
        if (isa_.arrange) isa_.arrange(quantized, blocks, width);
        for (int64_t index = begin; index < end; index++) {
            const Tile tile = matrix_.tile(slice + index), ahead = {tile.unit + kAheadBytes, tile.next + kAheadBytes};
            const Output out = {outputs, index * matrix_.tile_rows, matrix_.rows_in(index)};
            kernels.multiply(tile, ahead, blocks, quantized, width, out);
        }
    }
}

Weights SlicesJob::first_weights(int thread, int threads) const {
    const int item = Team::first_item(items, thread, threads);
    if (item >= items) return {};
    const int64_t tile = first_tile(item) + part_begin(item % parts_);
    return {matrix_.tile(tile), (matrix_.experts * matrix_.tiles - tile) * matrix_.tile_bytes / 2};
}

}  // namespace edgespec

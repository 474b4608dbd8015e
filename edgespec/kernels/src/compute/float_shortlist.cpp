#include "compute/float_shortlist.h"

#include <algorithm>
#include <cmath>

namespace edgespec {

FloatShortlistJob::FloatShortlistJob(const Isa& isa, const FloatProduct& product, const uint8_t* wanted, int threads)
    : isa_(isa), product_(product), wanted_(wanted) {
    items = 4 * threads;
}

// The wanted groups are mostly the first ones, so the items take turns.
void FloatShortlistJob::run(int item, float*) const {
    const FloatMatrix& matrix = product_.matrix;
    const int64_t tokens = product_.input.size();
    for (int64_t group = item; group * kShortlistGroup < matrix.rows; group += items) {
        const int64_t row = group * kShortlistGroup;
        const int rows = int(std::min<int64_t>(kShortlistGroup, matrix.rows - row));
        for (int64_t first = 0; first < tokens; first += kMaxTokens) {
            const int width = int(std::min<int64_t>(kMaxTokens, tokens - first));
            const float* inputs[kMaxTokens];
            float* outputs[kMaxTokens];
            for (int t = 0; t < width; t++) {
                inputs[t] = product_.input.row(first + t);
                outputs[t] = product_.out.row(first + t);
                if (!wanted_[group]) std::fill_n(outputs[t] + row, rows, -INFINITY);
            }
            if (wanted_[group]) isa_.multiply_floats(matrix, inputs, width, {outputs, row, rows});
        }
    }
}

}  // namespace edgespec

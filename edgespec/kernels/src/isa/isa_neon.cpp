// NEON without the dot product extension (Raspberry Pi 4). arm.h draws the tile.
// smlal keeps one int16 a weight:   low  | row 0: 4 products | row 1 |     high  | row 2 | row 3 |
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#include "compute/vectors.h"
#include "isa/arm.h"

namespace edgespec {
namespace {

template <int Bits, int Groups>
struct Dot {
    // Groups whose products fit in int16, before they must be widened: 127 * largest weight each.
    static constexpr int kRun = Bits <= 5 ? Groups : Bits == 6 ? 4 : 2;
    Ints sum;
    int16x8_t low, high;

    template <int Group>
    void add(Words words, const int8_t* activations) {
        const int8x16_t weights = int8x16_t(words), four = int8x16_t(splat(load<int32_t>(activations + 4 * Group)));
        if (Group % kRun == 0) {
            low = vmull_s8(vget_low_s8(weights), vget_low_s8(four));
            high = vmull_high_s8(weights, four);
        } else {
            low = vmlal_s8(low, vget_low_s8(weights), vget_low_s8(four));
            high = vmlal_high_s8(high, weights, four);
        }
        if ((Group + 1) % kRun != 0) return;
        // With 4 bits or fewer, neighbours can still be added in int16.
        sum =
            Bits <= 4 ? vpadalq_s16(sum, vpaddq_s16(low, high)) : sum + vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
    }
};

}  // namespace
}  // namespace edgespec

#include "isa/isa_table.h"

const edgespec::Isa edgespec::kNeon = make_isa<ByBlocks>("neon", kNeonEncoder);

// NEON with the dot product extension (Raspberry Pi 5, Apple, most phones). arm.h draws the tile.
// sdot adds four products to each lane, and takes its four activations from a lane of a vector.
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#include "compute/vectors.h"
#include "isa/arm.h"

namespace edgespec {
namespace {

template <int Bits>
struct Dot {
    Ints sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        sum = vdotq_laneq_s32(sum, int8x16_t(weights), vld1q_s8(activations + Group / 4 * 16), Group % 4);
    }
};

}  // namespace
}  // namespace edgespec

#include "isa/isa_table.h"

const edgespec::Isa edgespec::kNeonDot = make_isa("neon-dot");

// AVX-VNNI. A tile is one vector of 8 rows:   | row 0: 4 weights | ... | row 7: 4 weights |
// vpdpbusd adds four products to each lane. It wants unsigned weights.
#include <immintrin.h>

#define EDGESPEC_LANES 8
#include "compute/vectors.h"
#include "isa/x86.h"

namespace edgespec {
namespace {

constexpr int kVectors = 1;
constexpr int kTokensAtOnce = 4;
constexpr bool kUnsignedWeights = true, kDotHasFactor = false;

template <int Bits, int Groups>
struct Dot {
    Ints sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        const __m256i four = _mm256_set1_epi32(load<int32_t>(activations + 4 * Group));
        sum = Ints(_mm256_dpbusd_epi32(__m256i(sum), __m256i(weights), four));
    }
};

}  // namespace
}  // namespace edgespec

#include "isa/isa_table.h"

const edgespec::Isa edgespec::kAvxVnni = make_isa<ByBlocks>("avx-vnni", kAvxVnniEncoder);

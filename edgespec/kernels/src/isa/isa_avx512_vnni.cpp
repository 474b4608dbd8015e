// AVX-512 with VNNI. A tile is two vectors of 16 rows, which share each broadcast of activations:
//   | row 0: 4 weights | ... | row 15 |   | row 16 | ... | row 31 |
// vpdpbusd adds four products to each lane. It wants unsigned weights.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"
#include "isa/x86_512.h"

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 2;
constexpr bool kUnsignedWeights = true, kDotHasFactor = false;

template <int Bits, int Groups>
struct Dot {
    Ints sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        const __m512i four = _mm512_set1_epi32(load<int32_t>(activations + 4 * Group));
        sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), four));
    }
};

}  // namespace
}  // namespace edgespec

#include "isa/isa_table.h"

const edgespec::Isa edgespec::kAvx512Vnni = make_isa<ByBlocks>("avx512-vnni", kAvx512VnniEncoder);

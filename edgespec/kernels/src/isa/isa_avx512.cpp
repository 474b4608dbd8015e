// AVX-512 without VNNI, as on Skylake servers. A tile is two vectors of 16 rows, which share each broadcast:
//   | row 0: 4 weights | ... | row 15 |   | row 16 | ... | row 31 |
// vpmaddubsw multiplies by four broadcast activations and leaves two int16 a lane.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"
#include "isa/x86_512.h"

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 8;
constexpr bool kUnsignedWeights = false, kDotHasFactor = false;

template <int Bits, int Groups>
struct Dot {
    static constexpr int kRun = groups_in_int16(Bits, Groups);
    Ints sum;
    __m512i pairs;

    template <int Group>
    void add(Words words, const int8_t* activations) {
        __m512i weights = __m512i(words), four = _mm512_set1_epi32(load<int32_t>(activations + 4 * Group));
        if constexpr (Bits == 8) {  // the weights' signs move to the activations
            four = _mm512_mask_sub_epi8(four, _mm512_movepi8_mask(weights), __m512i{}, four);
            weights = _mm512_abs_epi8(weights);
        }
        const __m512i products = _mm512_maddubs_epi16(weights, four);
        pairs = Group % kRun == 0 ? products : _mm512_add_epi16(pairs, products);
        asm("" : "+v"(pairs));  // or the compiler puts off the additions, and runs out of registers
        if ((Group + 1) % kRun == 0) sum += Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
    }
};

}  // namespace
}  // namespace edgespec

#include "compute/matmul_in_registers.h"
#include "isa/isa_table.h"

const edgespec::Isa edgespec::kAvx512 = make_isa<InRegisters>("avx512", kAvx512Encoder);

// AVX2. A tile is two vectors of 8 rows, which share each broadcast of activations:
//   | row 0: 4 weights | ... | row 7 |   | row 8 | ... | row 15 |
// vpmaddubsw multiplies by four broadcast activations and leaves two int16 a lane.
#include <immintrin.h>

#define EDGESPEC_LANES 8
#include "compute/vectors.h"
#include "isa/x86.h"

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 6;
constexpr bool kUnsignedWeights = false, kDotHasFactor = true;
constexpr int32_t kOnes = 0x00010001;

template <int Bits, int Groups>
struct Dot {
    static constexpr int kRun = groups_in_int16(Bits, Groups);
    Ints sum;
    __m256i pairs;
    const int32_t* factor = &kOnes;

    template <int Group>
    void add(Words words, const int8_t* activations) {
        const __m256i weights = __m256i(words), four = _mm256_set1_epi32(load<int32_t>(activations + 4 * Group));
        const __m256i products = Bits == 8
                                     ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(four, weights))
                                     : _mm256_maddubs_epi16(weights, four);
        pairs = Group % kRun == 0 ? products : _mm256_add_epi16(pairs, products);
        asm("" : "+x"(pairs));  // or the compiler puts off the additions, and runs out of registers
        if ((Group + 1) % kRun == 0) sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi32(*factor)));
    }
};

}  // namespace
}  // namespace edgespec

#include "compute/matmul_in_registers.h"
#include "isa/avx2_units.h"
#include "isa/isa_table.h"

namespace edgespec {
namespace {

template <int F>
using Loops = std::conditional_t<sums_units(kFormats[F]), ByUnits<F>, InRegisters<F>>;

template <int F>
constexpr void choose_quantizer(MatrixKernels& kernels) {
    if constexpr (sums_units(kFormats[F])) kernels.quantize = quantize_units<F>;
}

template <int... F>
constexpr Isa make_avx2(std::integer_sequence<int, F...>) {
    Isa isa = make_isa<Loops>("avx2", kAvx2Encoder);
    (choose_quantizer<F>(isa.matrix[F]), ...);
    return isa;
}

}  // namespace
}  // namespace edgespec

const edgespec::Isa edgespec::kAvx2 = make_avx2(std::make_integer_sequence<int, kFormatCount>());

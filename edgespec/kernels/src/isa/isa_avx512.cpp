// AVX-512 with VNNI. A tile is two vectors of 16 rows, which share each broadcast of activations:
//   | row 0: 4 weights | ... | row 15 |   | row 16 | ... | row 31 |
// vpdpbusd adds four products to each lane. It wants unsigned weights.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 2;
constexpr bool kBlockFits = true;
constexpr bool kUnsignedWeights = true;

template <int Bits>
struct Dot {
    Ints sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        const __m512i four = _mm512_set1_epi32(load<int32_t>(activations + 4 * Group));
        sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), four));
    }
};

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats from_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
inline Floats from_bytes(const void* from) { return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)))); }

inline Words look_up(Table table, Words indices) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(indices)));
}

// Lane i is the sum of vectors[i]. Every lane adds in the same order.
inline Floats sum_each(const Floats (&vectors)[16]) {
    const auto fold_quarters = [](Floats a, Floats b) {
        return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
    };
    Floats twos[8], fours[4];
    unroll<8>([&](auto i) {
        const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
        twos[i] = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    });
    unroll<4>([&](auto i) {
        const Floats a = twos[2 * i], b = twos[2 * i + 1];
        fours[i] = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
    });
    return fold_quarters(fold_quarters(fours[0], fours[1]), fold_quarters(fours[2], fours[3]));
}

}  // namespace
}  // namespace edgespec

#include "isa/isa_table.h"

const edgespec::Isa edgespec::kAvx512 = make_isa("avx512-vnni");

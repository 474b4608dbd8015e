// Primitives that all x86 sets share: quantising, and the 256-bit ones where kLanes is 8.
#pragma once

namespace edgespec {
namespace {

using Table = __v16qi;
using TermSums = Ints;
constexpr int kTermDepth = 2;

// How many groups of vpmaddubsw's products fit in int16, before they must be widened: 2 * 127 * largest weight each.
constexpr int groups_in_int16(int bits, int groups) { return bits <= 4 ? groups : bits == 5 ? 4 : bits == 6 ? 2 : 1; }

// Given the intrinsics, GCC multiplies all first, or copies the sums, and then spills them.
inline TermSums add_terms(TermSums sums, Words a, Words b) {
#if defined(__AVXVNNI__)
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sums;
}

inline float from_half(uint16_t half) { return _cvtsh_ss(half); }

inline uint32_t low_bits(const void* integers) {
    return _mm_movemask_epi8(_mm_packs_epi16(_mm_slli_epi16(load<__m128i>(integers), 15), __m128i{}));
}

inline float largest_of_eight(__m256 peaks) {
    __m128 folded = _mm_max_ps(_mm256_castps256_ps128(peaks), _mm256_extractf128_ps(peaks, 1));
    folded = _mm_max_ps(folded, _mm_movehl_ps(folded, folded));
    return _mm_cvtss_f32(_mm_max_ss(folded, _mm_movehdup_ps(folded)));
}

inline float peak_of_block(const float* input) {
    const auto size = [&](int i) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(input + 8 * i)); };
    return largest_of_eight(_mm256_max_ps(_mm256_max_ps(size(0), size(1)), _mm256_max_ps(size(2), size(3))));
}

inline void round_block(const float* input, float factor, int8_t* values, int32_t (&sums)[2]) {
    __m256i ints[4];
    unroll<4>([&](auto i) { ints[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(input + 8 * i) * factor); });
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(ints[0], ints[1]), _mm256_packs_epi32(ints[2], ints[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    store(values, bytes);
    const __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    unroll<2>([&](auto half) { sums[half] = int32_t(eights[2 * half] + eights[2 * half + 1]) - 16 * 128; });
}

#if EDGESPEC_LANES == 8
constexpr int kFloatRows = 3, kTermRows = 6, kTermVectors = 2;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
inline __m128i to_halves(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
inline Floats from_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline Floats from_bytes(const void* from) {
    return to_floats(Ints(_mm256_cvtepi8_epi32(__m128i{load<long long>(from), 0})));
}

inline Floats from_bfloats(const void* from) { return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16); }
inline Floats from_exponents(const void* from) {
    return Floats(Words(_mm256_cvtepu8_epi32(__m128i{load<long long>(from), 0})) << 23);
}
inline __v8hu widen_bytes(const void* from) { return __v8hu(_mm_cvtepi8_epi16(__m128i{load<long long>(from), 0})); }

inline float largest_lane(Floats lanes) { return largest_of_eight(lanes); }

inline Words to_terms(const Floats (&numbers)[2]) {
    const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(numbers[0]), _mm256_cvtps_epi32(numbers[1]));
    return Words(_mm256_permute4x64_epi64(packed, 0xd8));
}

inline void interleave(Floats (&vectors)[2]) {
    const __m256i a = __m256i(vectors[0]), b = __m256i(vectors[1]);
    vectors[0] = Floats(_mm256_unpacklo_epi16(a, b)), vectors[1] = Floats(_mm256_unpackhi_epi16(a, b));
}

inline Words look_up(Table table, Words indices) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(indices)));
}

inline void transpose_in_quads(Floats (&vectors)[4]) {
    unroll<2>([&](auto) {
        const Floats a = vectors[0], b = vectors[1], c = vectors[2], d = vectors[3];
        vectors[0] = _mm256_shuffle_ps(a, b, 0x88);
        vectors[1] = _mm256_shuffle_ps(c, d, 0x88);
        vectors[2] = _mm256_shuffle_ps(a, b, 0xdd);
        vectors[3] = _mm256_shuffle_ps(c, d, 0xdd);
    });
}

inline void transpose_quads(Floats (&vectors)[2]) {
    const Floats a = vectors[0], b = vectors[1];
    vectors[0] = _mm256_permute2f128_ps(a, b, 0x20);
    vectors[1] = _mm256_permute2f128_ps(a, b, 0x31);
}

inline Floats sum_quads(const Floats (&vectors)[4]) {
    const auto fold = [](Floats a, Floats b) { return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b); };
    const Floats a = fold(vectors[0], vectors[1]), b = fold(vectors[2], vectors[3]);
    return _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
}
#endif

}  // namespace
}  // namespace edgespec

// The 512-bit primitives that all AVX-512 sets share.
#pragma once

namespace edgespec {
namespace {

constexpr int kFloatRows = 4, kTermRows = 6, kTermVectors = 4;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
inline __m256i to_halves(Floats x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
inline Floats from_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
inline Floats from_bytes(const void* from) { return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)))); }
inline Floats from_bfloats(const void* from) { return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16); }
inline Floats from_exponents(const void* from) {
    return Floats(Words(_mm512_cvtepu8_epi32(load<__m128i>(from))) << 23);
}
inline __v16hu widen_bytes(const void* from) { return __v16hu(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

inline float largest_lane(Floats lanes) { return _mm512_reduce_max_ps(lanes); }

inline Words to_terms(const Floats (&numbers)[2]) {
    const __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(numbers[0]), _mm512_cvtps_epi32(numbers[1]));
    return Words(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

inline void interleave(Floats (&vectors)[2]) {
    const __m512i a = __m512i(vectors[0]), b = __m512i(vectors[1]);
    vectors[0] = Floats(_mm512_unpacklo_epi16(a, b)), vectors[1] = Floats(_mm512_unpackhi_epi16(a, b));
}

inline Words look_up(Table table, Words indices) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(indices)));
}

inline void transpose_in_quads(Floats (&vectors)[4]) {
    unroll<2>([&](auto) {
        const Floats a = vectors[0], b = vectors[1], c = vectors[2], d = vectors[3];
        vectors[0] = _mm512_shuffle_ps(a, b, 0x88);
        vectors[1] = _mm512_shuffle_ps(c, d, 0x88);
        vectors[2] = _mm512_shuffle_ps(a, b, 0xdd);
        vectors[3] = _mm512_shuffle_ps(c, d, 0xdd);
    });
}

inline void transpose_quads(Floats (&vectors)[4]) {
    unroll<2>([&](auto) {
        const Floats a = vectors[0], b = vectors[1], c = vectors[2], d = vectors[3];
        vectors[0] = _mm512_shuffle_f32x4(a, b, 0x88);
        vectors[1] = _mm512_shuffle_f32x4(c, d, 0x88);
        vectors[2] = _mm512_shuffle_f32x4(a, b, 0xdd);
        vectors[3] = _mm512_shuffle_f32x4(c, d, 0xdd);
    });
}

inline Floats sum_quads(const Floats (&vectors)[4]) {
    const auto fold = [](Floats a, Floats b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); };
    const Floats a = fold(vectors[0], vectors[1]), b = fold(vectors[2], vectors[3]);
    return _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
}

}  // namespace
}  // namespace edgespec

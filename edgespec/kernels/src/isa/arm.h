// Primitives that all 64-bit ARM sets share. A tile is two vectors of 4 rows:
//   | row 0: 4 weights | ... | row 3 |   | row 4 | ... | row 7 |
#pragma once

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 1;
constexpr int kFloatRows = 4;
constexpr int kTermDepth = 1, kTermRows = 4, kTermVectors = 4;
constexpr bool kUnsignedWeights = false, kDotHasFactor = false;

using Table = int8x16_t;
using TermSums = Floats;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats square_root(Floats x) { return vsqrtq_f32(x); }
inline float16x4_t to_halves(Floats x) { return vcvt_f16_f32(x); }
inline float from_half(uint16_t half) { return load<__fp16>(&half); }
inline Floats from_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
inline Words look_up(Table table, Words indices) { return Words(vqtbl1q_s8(table, uint8x16_t(indices))); }

inline Floats from_bytes(const void* from) {
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
}

inline Floats from_bfloats(const void* from) { return Floats(vshll_n_u16(load<uint16x4_t>(from), 16)); }
inline Floats from_exponents(const void* from) {
    return Floats(Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))))) << 23);
}
inline uint16x4_t widen_bytes(const void* from) {
    return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

inline float largest_lane(Floats lanes) { return vmaxvq_f32(lanes); }
inline Words to_terms(const Floats (&numbers)[1]) { return Words(numbers[0]); }
inline void interleave(Floats (&)[1]) {}
inline TermSums add_terms(TermSums sums, Words a, Words b) { return fma(Floats(a), Floats(b), sums); }

inline void transpose_in_quads(Floats (&vectors)[4]) {
    unroll<2>([&](auto) {
        const Floats a = vectors[0], b = vectors[1], c = vectors[2], d = vectors[3];
        vectors[0] = vuzp1q_f32(a, b), vectors[1] = vuzp1q_f32(c, d);
        vectors[2] = vuzp2q_f32(a, b), vectors[3] = vuzp2q_f32(c, d);
    });
}

inline void transpose_quads(Floats (&)[1]) {}

inline Floats sum_quads(const Floats (&vectors)[4]) {
    return vpaddq_f32(vpaddq_f32(vectors[0], vectors[1]), vpaddq_f32(vectors[2], vectors[3]));
}

inline float peak_of_block(const float* input) {
    Floats peaks = {};
    unroll<8>([&](auto i) { peaks = max(peaks, vabsq_f32(vld1q_f32(input + 4 * i))); });
    return vmaxvq_f32(peaks);
}

inline void round_block(const float* input, float factor, int8_t* values, int32_t (&sums)[2]) {
    const auto four = [&](int i) { return vcvtnq_s32_f32(vld1q_f32(input + 4 * i) * factor); };
    const auto eight = [&](int i) { return vmovn_s16(vmovn_high_s32(vmovn_s32(four(i)), four(i + 1))); };
    unroll<2>([&](auto half) {
        const int8x16_t bytes = vcombine_s8(eight(4 * half), eight(4 * half + 2));
        vst1q_s8(values + 16 * half, bytes);
        sums[half] = vaddlvq_s8(bytes);
    });
}

#ifdef EDGESPEC_SDOT
// sdot adds four products to each lane, and takes its four activations from a lane of a vector.
template <int Bits, int Groups>
struct Dot {
    Ints sum;

    template <int Group>
    void add(Words weights, const int8_t* activations) {
        sum = vdotq_laneq_s32(sum, int8x16_t(weights), vld1q_s8(activations + Group / 4 * 16), Group % 4);
    }
};
#endif

}  // namespace
}  // namespace edgespec

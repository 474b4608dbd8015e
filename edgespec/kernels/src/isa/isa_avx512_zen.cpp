// AVX-512 with VNNI, for AMD's Zen, which has four pipes that add but only two that multiply. Winograd's inner product
// trades one multiplication in two for two additions:
//
//   (w0 + a1) * (w1 + a0)  =  w0 * a0 + w1 * a1  +  w0 * w1  +  a0 * a1
//
// w0 * w1 is the same for all tokens, and a0 * a1 for all rows, so both are taken off at next to no cost. The sums of
// weights and activations must fit in a byte, so activations are rounded a little more coarsely. Formats of more than 5
// bits would leave them too few, and run as in isa_avx512_vnni.cpp, whose tile this set shares.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"
#include "isa/x86_512.h"

namespace edgespec {
namespace {

constexpr int kVectors = 2;
constexpr int kTokensAtOnce = 3;
constexpr bool kUnsignedWeights = true, kDotHasFactor = false;

template <int Bits, int Groups>
struct Dot;

}  // namespace
}  // namespace edgespec

#include "compute/matmul_by_blocks.h"

namespace edgespec {
namespace {

typedef uint8_t Octets __attribute__((vector_size(4 * kLanes)));

constexpr int kPairs = 2;          // group g is paired with group g + 4. With more, the additions would be the limit
constexpr int kFewestTokens = 16;  // for which pairing up the weights pays. The integers are the same without it

constexpr bool has_pairs(const Format& format) {
    return format.parts() == 1 && format.value_bits() <= 5 && !format.guarded_value();
}

// vpdpbusd wants one factor unsigned and one signed. With half of the weights' range taken from w1, and the peak of
// the activations added to w0, both sums fill their bytes exactly.
template <int F>
constexpr int kCentre = kFormats[F].value_bits() == 5 ? 16 : 8;
template <int F>
constexpr int kPeak = 128 - kCentre<F>;

inline Words add_bytes(Words a, Words b) { return Words(Octets(a) + Octets(b)); }

inline Ints add_products(Ints sum, Words a, Words b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// A format with pairs has one part, so start[1] is free. It gets all that a token's dot product begins from.
template <int F>
__attribute__((flatten)) void quantize_for_pairs(const float* input, int64_t blocks, Activation* out, int stride) {
    quantize<F, kPeak<F>>(input, blocks, out, stride);
    for (; blocks > 0; blocks--, out += stride) {
        const __m128i a0 = _mm_sub_epi8(load<__m128i>(out->values), _mm_set1_epi8(kCentre<F>));
        const __m128i a1 = _mm_add_epi8(load<__m128i>(out->values + 16), _mm_set1_epi8(kPeak<F>));
        const __v4si products = __v4si(_mm_dpbusd_epi32(__m128i{}, a1, a0));
        uint32_t start = start_of<F>(*out, 0)[0] - 4 * kPairs * kPeak<F> * kCentre<F>;
        repeat<kPairs>([&](int g) { start -= products[g]; });
        out->start[1] = int32_t(start);
    }
}

// One block of kLanes rows, with its paired groups moved into their ranges.
struct Paired : Unpacked {
    Ints products;  // of w0 and w1
};

template <int F>
inline Paired pair_up(const Unpacked& weights) {
    Paired paired = {weights, {}};
    repeat<kPairs>([&](int g) {
        paired.groups[g] = Words(Octets(weights.groups[g]) + uint8_t(kPeak<F>));
        paired.groups[g + 4] = Words(Octets(weights.groups[g + 4]) - uint8_t(kCentre<F>));
        paired.products = add_products(paired.products, paired.groups[g], paired.groups[g + 4]);
    });
    return paired;
}

// Adds one block's share to the totals of N tokens.
template <int F, int N>
inline void accumulate_pairs(const Paired (&weights)[kVectors], const Activation* input, float* totals) {
    Ints dots[N][kVectors];
    const auto each = [&](auto body) { repeat<N * kVectors>([&](int i) { body(i / kVectors, i % kVectors); }); };
    each([&](int t, int v) { dots[t][v] = Ints(Words(splat(input[t].start[1])) - Words(weights[v].products)); });
    repeat<4>([&](int g) {
        each([&](int t, int v) {
            const auto four = [&](int group) { return Words(splat(load<int32_t>(input[t].values + 4 * group))); };
            const Words w0 = weights[v].groups[g], w1 = weights[v].groups[g + 4], a0 = four(g), a1 = four(g + 4);
            dots[t][v] = g < kPairs ? add_products(dots[t][v], add_bytes(w0, a1), add_bytes(w1, a0))
                                    : add_products(add_products(dots[t][v], w0, a0), w1, a1);
        });
    });
    each([&](int t, int v) {
        float* const total = totals + kTileRows * t + kLanes * v;
        store(total, add_part<F>(load<Floats>(total), dots[t][v], weights[v], input[t], 0));
    });
}

template <int F>
__attribute__((flatten)) void multiply_pairs(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens,
                                             const Output& out) {
    if (tokens < kFewestTokens) return kAvx512Vnni.matrix[F].multiply(tile, ahead, blocks, input, tokens, out);
    const auto add = [tokens](const Unpacked(&weights)[kVectors], const Activation* block, float* totals) {
        const Paired paired[kVectors] = {pair_up<F>(weights[0]), pair_up<F>(weights[1])};
        in_full_runs<kTokensAtOnce>(
            tokens, [&](int t, auto n) { accumulate_pairs<F, n>(paired, block + t, totals + kTileRows * t); });
    };
    alignas(64) float totals[kMaxTokens * kTileRows];
    sweep_blocks<F>(tile, ahead, blocks, input, tokens, out, totals, add);
    for (int t = 0; t < tokens; t++) write_rows(out, t, totals + kTileRows * t);
}

Isa with_pairs(Isa isa) {
    isa.name = "avx512-zen";
    unroll<kFormatCount>([&](auto f) {
        if constexpr (has_pairs(kFormats[f])) {
            isa.matrix[f].quantize = quantize_for_pairs<loops_of(f)>;
            isa.matrix[f].multiply = multiply_pairs<loops_of(f)>;
        }
    });
    return isa;
}

}  // namespace
}  // namespace edgespec

const edgespec::Isa& edgespec::avx512_zen() {
    static const Isa isa = with_pairs(kAvx512Vnni);
    return isa;
}

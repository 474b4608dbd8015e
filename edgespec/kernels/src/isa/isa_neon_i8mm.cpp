// NEON with the int8 matrix extension (Apple M2 and later, Graviton 3, recent phones). arm.h draws the tile.
// smmla multiplies two tokens by two rows, over eight columns, which is twice the work of an sdot:
//
//   | token 0: 8 activations | token 1 |  x  | row 0: 8 weights | row 1 |  ->  | t0 r0 | t0 r1 | t1 r0 | t1 r1 |
//
// A block is brought into that shape in registers, once for all tokens. So the tile stays the one that suits sdot,
// which takes a lone token. The sums are exact, and this set gives the same bits as neon-dot.
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#define EDGESPEC_SDOT
#include "compute/vectors.h"
#include "isa/arm.h"
#include "isa/isa_table.h"

namespace edgespec {
namespace {

inline Ints low_halves(Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }
inline Ints high_halves(Ints a, Ints b) { return Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b))); }

// [vector][pair of rows][eight columns]
using RowPairs = int8x16_t[kVectors][2][4];

// Adds one block's share to the totals of two tokens.
template <int F>
inline void accumulate_pair(const RowPairs& pairs, const Unpacked (&weights)[kVectors], const Activation* input,
                            float* totals) {
    constexpr int parts = kFormats[F].parts(), sixteens = 2 / parts;
    unroll<parts>([&](auto part) {
        const Ints start = low_halves(start_of<F>(input[0], part), start_of<F>(input[1], part));
        Ints dots[kVectors][2] = {{start, start}, {start, start}};
        unroll<sixteens>([&](auto step) {
            constexpr int sixteen = decltype(part)::value * sixteens + decltype(step)::value;
            const Ints a = load<Ints>(input[0].values + 16 * sixteen), b = load<Ints>(input[1].values + 16 * sixteen);
            const Ints eights[2] = {low_halves(a, b), high_halves(a, b)};
            unroll<4 * kVectors>([&](auto i) {
                constexpr int eight = i / (2 * kVectors), v = i / 2 % kVectors, pair = i % 2;
                dots[v][pair] =
                    vmmlaq_s32(dots[v][pair], int8x16_t(eights[eight]), pairs[v][pair][2 * sixteen + eight]);
            });
        });
        unroll<2 * kVectors>([&](auto i) {
            constexpr int t = i / kVectors, v = i % kVectors;
            const Ints dot = t == 0 ? low_halves(dots[v][0], dots[v][1]) : high_halves(dots[v][0], dots[v][1]);
            float* total = totals + kTileRows * t + kLanes * v;
            store(total, add_part<F>(load<Floats>(total), dot, weights[v], input[t], part));
        });
    });
}

template <int F>
struct InPairs {
    __attribute__((flatten)) static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input,
                                                  int tokens, const Output& out) {
        const auto add = [tokens](const Unpacked(&weights)[kVectors], const Activation* block, float* totals) {
            const int odd = tokens % 2;
            if (odd) accumulate<F, 1>(weights, block, totals);
            if (tokens == 1) return;
            RowPairs pairs;
            unroll<4 * kVectors>([&](auto i) {
                const Words a = weights[i / 4].groups[2 * (i % 4)], b = weights[i / 4].groups[2 * (i % 4) + 1];
                pairs[i / 4][0][i % 4] = int8x16_t(vzip1q_u32(a, b));
                pairs[i / 4][1][i % 4] = int8x16_t(vzip2q_u32(a, b));
            });
            for (int t = odd; t < tokens; t += 2) accumulate_pair<F>(pairs, weights, block + t, totals + kTileRows * t);
        };
        sweep_blocks<F>(tile, ahead, blocks, input, tokens, out, add);
    }
};

}  // namespace
}  // namespace edgespec

const edgespec::Isa edgespec::kNeonI8mm = make_isa<InPairs>("neon-i8mm");

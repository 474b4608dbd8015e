// NEON with the int8 matrix extension (Apple M2 and later, Graviton 3, recent phones). arm.h draws the tile.
// smmla multiplies two rows by two tokens, over eight columns, which is twice the work of an sdot:
//
//   | row 0: 8 weights | row 1 |  x  | token 0: 8 activations | token 1 |  ->  | r0 t0 | r0 t1 | r1 t0 | r1 t1 |
//
// So this set packs the activations of neighbouring tokens in pairs, and keeps their totals in the shape on the right.
// Weights are brought into shape in registers, once for all tokens. The tile thus stays the one that suits sdot, which
// takes the first token if their number is odd. The arithmetic is that of matmul.h, and gives the same bits.
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#define EDGESPEC_SDOT
#include "compute/vectors.h"
#include "isa/arm.h"
#include "isa/isa_table.h"

namespace edgespec {
namespace {

constexpr int kRowPairs = kTileRows / 2;

// Two Activations, in the memory that they had.
struct __attribute__((aligned(16), may_alias)) TokenPair {
    int8_t values[4][2][8];
    float scale[2];
    int32_t start_or_sum[2][2];  // [part][token]
};
static_assert(sizeof(TokenPair) == 2 * sizeof(Activation));

void pair_tokens(Activation* input, int64_t blocks, int tokens) {
    for (; blocks > 0; blocks--, input += tokens) {
        for (int first = tokens % 2; first < tokens; first += 2) {
            TokenPair pair = {};
            repeat<2>([&](int t) {
                const Activation& token = input[first + t];
                repeat<4>([&](int eight) { __builtin_memcpy(pair.values[eight][t], token.values + 8 * eight, 8); });
                pair.scale[t] = token.scale;
                repeat<2>([&](int part) { pair.start_or_sum[part][t] = load<int32_t>(token.start + part); });
            });
            store(input + first, pair);
        }
    }
}

// One block of two rows.
struct RowPair {
    int8x16_t eights[4];
    Floats scale[2], min[2];
};

inline RowPair row_pair(const Unpacked& weights, bool is_second) {
    const auto zip = [=](auto a, auto b) {
        return is_second ? vzip2q_u32(Words(a), Words(b)) : vzip1q_u32(Words(a), Words(b));
    };
    RowPair pair;
    repeat<4>([&](int i) { pair.eights[i] = int8x16_t(zip(weights.groups[2 * i], weights.groups[2 * i + 1])); });
    repeat<2>([&](int part) {
        pair.scale[part] = Floats(zip(weights.scale[part], weights.scale[part]));
        pair.min[part] = Floats(zip(weights.min[part], weights.min[part]));
    });
    return pair;
}

// Adds one block's share to the totals of two tokens.
template <int F>
inline void accumulate_pair(const RowPair (&rows)[kRowPairs], const TokenPair& input, float* totals) {
    constexpr int parts = kFormats[F].parts(), eights = 4 / parts;
    constexpr bool has_min = kFormats[F].has_min, is_binary = kFormats[F].binary_scales();
    const auto for_both_rows = [](const void* tokens) { return Ints(vdupq_n_s64(load<int64_t>(tokens))); };
    const Floats scale = Floats(for_both_rows(input.scale));
    repeat<kRowPairs>([&](int r) {
        Floats total = load<Floats>(totals + kLanes * r);
        repeat<parts>([&](int part) {
            const Ints start_or_sum = for_both_rows(input.start_or_sum[part]);
            Ints dot = !has_min ? start_or_sum : is_binary ? Ints(scale) : Ints{};
            repeat<eights>([&](int step) {
                const int i = part * eights + step;
                dot = vmmlaq_s32(dot, rows[r].eights[i], load<int8x16_t>(input.values[i]));
            });
            total = fma(is_binary ? Floats(dot) - scale : to_floats(dot) * scale, rows[r].scale[part], total);
            if (has_min) total = fma(rows[r].min[part], Floats(start_or_sum), total);
        });
        store(totals + kLanes * r, total);
    });
}

template <int F>
struct InPairs {
    __attribute__((flatten)) static void multiply(Tile tile, Tile ahead, int64_t blocks, const Activation* input,
                                                  int tokens, const Output& out) {
        const int odd = tokens % 2;
        const auto add = [=](const Unpacked(&weights)[kVectors], const Activation* block, float* totals) {
            if (odd) accumulate<F, 1>(weights, block, totals);
            if (tokens == 1) return;
            RowPair rows[kRowPairs];
            repeat<kRowPairs>([&](int r) { rows[r] = row_pair(weights[r / 2], r % 2); });
            for (int t = odd; t < tokens; t += 2)
                accumulate_pair<F>(rows, *reinterpret_cast<const TokenPair*>(block + t), totals + kTileRows * t);
        };
        alignas(64) float totals[kMaxTokens * kTileRows];
        sweep_blocks<F>(tile, ahead, blocks, input, tokens, out, totals, add);
        if (odd) write_rows(out, 0, totals);
        for (int t = odd; t < tokens; t += 2) {
            const float32x4x2_t low = vld2q_f32(totals + kTileRows * t), high = vld2q_f32(totals + kTileRows * (t + 1));
            repeat<2>([&](int i) {
                const Floats rows[kVectors] = {low.val[i], high.val[i]};
                write_rows(out, t + i, rows);
            });
        }
    }
};

}  // namespace
}  // namespace edgespec

const edgespec::Isa edgespec::kNeonI8mm = make_isa<InPairs>("neon-i8mm", kNeonEncoder, pair_tokens);

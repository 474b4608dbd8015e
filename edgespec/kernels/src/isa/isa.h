// What an instruction set provides. Each isa_*.cpp defines a few vector primitives, and
// isa_table.h builds these functions from them. None of them knows about threads or ggml.
#pragma once

#include "compute/formats.h"
#include "compute/recurrence.h"

namespace edgespec {

// 32 activations of one token as int8. A pass's activations are stored [block][token].
//
// With binary scales, `scale` holds a bias instead: 1.5 * 2^23 times the scale, so that its last bit is worth the
// scale. The integer dot product starts from the bias's bits. Read as a float, less the bias, it is then already
// scaled. Where a set can multiply the dot product by an integer for free, that is `mantissa`, and the bias stands for
// the scale's exponent alone.
struct alignas(16) Activation {
    int8_t values[kBlock];
    float scale;
    // For each of the format's parts:
    union {
        float sum[2];      // if it has a min: the sum of the activations as rounded, which the min multiplies
        int32_t start[2];  // if not: the start of the integer dot product, less zero * the sum of the values
    };
    int32_t mantissa;  // as an int16, twice
};

constexpr int kMaxTokens = 64;  // that one call to multiply takes

// Where results go: tokens[token][first_row + row], for `rows` rows.
struct Output {
    float* const* tokens;
    int64_t first_row;
    int rows;
};

// Rewrites activations [block][token] in place, for a set whose multiply wants them in an order of its own.
using Arrange = void (*)(Activation* input, int64_t blocks, int tokens);

struct MatrixKernels {
    // Quantises `blocks` blocks of one token, which are whole units, into out[0], out[stride], ...
    void (*quantize)(const float* input, int64_t blocks, Activation* out, int stride);
    // One tile times `tokens` tokens. Meanwhile it prefetches as many units from `ahead` on, which need not exist.
    void (*multiply)(Tile tile, Tile ahead, int64_t blocks, const Activation* input, int tokens, const Output& out);
    // Dequantises one row of a tile.
    void (*read_row)(Tile tile, int64_t blocks, int row, float* out);
};

// Turns `count` weights, which are whole blocks of their type, into floats.
using Dequantize = void (*)(const void* blocks, float* out, int64_t count);
constexpr int kDequantizedColumns = 1024;  // of a row at a time; a multiple of every type's block

// A matrix in rows as the file has them: of floats, or of any other type with a function that makes floats.
struct FloatMatrix {
    Type type;
    int64_t rows, columns;
    const uint8_t* data;
    size_t row_stride;
    Dequantize dequantize = nullptr;
    size_t span_bytes = 0;  // of kDequantizedColumns weights
};

// The keys or the values of a layer, F16 or Q8_0.
struct CacheView {
    Type type;
    int size;  // of a head
    const uint8_t* data;
    size_t cell_stride, head_stride;
    size_t dimension_stride = 0;  // for F16 that is transposed; 0 if a head's numbers are neighbours
    bool is_rounded = false;      // for F16 whose heads were written by round_cell
};
constexpr int kScaleBits = 8;  // of a rounded head, which needs as many numbers

constexpr int kSpanPositions = 64;        // whose cells are summed together; see compute/attention.h
constexpr int kSegmentPositions = 256;    // whose spans have one tally
constexpr int kColumnPadding = 32;        // hidden columns after the last span, which are read too
constexpr int kMaxAttentionRows = 256;    // that one call to attend takes
constexpr uint16_t kHiddenHalf = 0xfc00;  // -infinity

// What a query sees of a span. All means kSpanPositions columns, with a mask of zeros.
enum class Sight : uint8_t { None, Some, All };

// One query of one head.
struct AttentionRow {
    const float* query;
    const uint16_t* mask;  // a half-precision float for each column; -infinity hides it
    const Sight* sights;   // of each span
    float* out;
    float sink;   // a logit that takes part in the softmax and has no value; -infinity if there is none
    float slope;  // by which the mask is multiplied: ALiBi's, or 1
    int kv_head;
};

// Without keys, it only adds up values. A row's `query` then holds a weight for each cell.
struct Attention {
    CacheView keys, values;
    const int32_t* cells;           // the cell of each column
    const int32_t* span_starts;     // the first column of each span, and then the end of the last
    const int32_t* segment_starts;  // the same, of spans in segments
    int segments, widest_span;
    float scale, softcap;
};

// The segments for one call. Unless it has all, it writes no output, but leaves each one's tally to be joined.
struct SegmentRange {
    int begin, end;
    float* tallies;  // of all segments; null if it has all
};

// For values of this size. It is a multiple of a cache line.
constexpr size_t tally_floats(int rows, int size) {
    return size_t(rows) * ((size + 31) / 32 * 32) + rows / 16 * 32 + 64;
}

// Floats of scratch memory that one call to attend needs, for keys and values of these sizes together.
constexpr size_t attention_scratch(int widest_span, int sizes) {
    const size_t columns = widest_span + kColumnPadding, padded = sizes + 2 * kColumnPadding;
    return 6 * kMaxAttentionRows * padded + columns * (2 * padded + 3 + 3 * kMaxAttentionRows);
}

struct EncoderKernels;  // see encoder/kernels.h
extern const EncoderKernels kAvx2Encoder, kAvxVnniEncoder, kAvx512Encoder, kAvx512VnniEncoder, kNeonEncoder;

struct Isa {
    const char* name;
    int tile_rows;
    MatrixKernels matrix[kFormatCount];
    Arrange arrange;  // null for most sets
    // The rows of `matrix` that `out` names, times each token's input.
    void (*multiply_floats)(const FloatMatrix& matrix, const float* const* inputs, int tokens, const Output& out);
    // Rows are in the order of their kv_heads, which are neighbours and have equally many.
    void (*attend)(const Attention& attention, const AttentionRow* rows, int count, const SegmentRange& range,
                   float* scratch);
    void (*join_tallies)(const Attention& attention, const AttentionRow* rows, int count, float* tallies);
    // Writes one head into the KV cache, in the form that attend reads fastest. Null if that is F16.
    void (*round_cell)(const float* floats, int size, int16_t* out, float* scratch);
    Recur recur[kRecurrenceCount];
    const EncoderKernels* encoder;
    // For measuring the machine: reads in one of 5 ways; returns the multiply-adds that it did.
    void (*read_memory)(const uint8_t* data, size_t size, int way);
    int64_t (*multiply_add)(int64_t rounds);
};

extern const Isa kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot, kNeonI8mm;
const Isa& avx512_zen();  // a variant of kAvx512Vnni, so it is made only on a CPU that runs that

// Whether weights are fetched from several pages at once; see compute/prefetch.h.
#if defined(__x86_64__)
extern const bool kSpreadsPrefetches;
#else
constexpr bool kSpreadsPrefetches = false;
#endif

// The index-th set that this CPU runs, fastest first; null past the last.
const Isa* supported_isa(int index);

}  // namespace edgespec

// What an instruction set provides for encoders, whose passes are wide and have no KV cache. Each isa/encoder_*.cpp
// builds these functions from its primitives, with table.h.
#pragma once

#include "isa/isa.h"

namespace edgespec {

constexpr int kSpanColumns = 128;  // of a product, that share a scale; see product.h
constexpr int kGroupTokens = 48;   // that one call to round_tokens or multiply takes
constexpr int kPanelRows = 64;     // a multiple of the rows that any set multiplies at once

constexpr int kSpanKeys = 64;      // that are weighed together; see attention.h
constexpr int kBlockQueries = 64;  // a multiple of the queries that any set scores at once

// Rows of F32, F16 or BF16.
struct FloatRows {
    Type type;
    const uint8_t* data;
    size_t stride;
    int size;
};

// The keys from the first that a query sees to the last. It is plain if the mask is zero for all of them.
struct KeyRange {
    int begin, end;
    bool is_plain;
};

// One head of one text.
struct TextHead {
    FloatRows keys, values;  // from the text's first key on
    int first_key, key_count;
    float scale, softcap;
};

// Some of a text's queries, for one head.
struct HeadQueries {
    FloatRows rows;
    int count;
    const KeyRange* ranges;  // of each; null without a mask
    const uint8_t* mask;     // [query][key of the pass], half-precision
    size_t mask_stride;
    float slope, sink;  // as in AttentionRow
    float* out;
    size_t out_stride;  // in floats
};

// Floats of scratch memory for a head of this many keys, whose key and value have these sizes together.
constexpr size_t text_head_floats(int keys, int sizes, int term_depth) {
    const size_t padded = sizes + 64, spans = keys / kSpanKeys + 1;
    return spans * (kSpanKeys * padded / term_depth + kSpanKeys + padded) + 2 * kBlockQueries * (padded + kSpanKeys);
}

enum class RowOperation { Add, Multiply, Norm, Gelu, GeluErf, GeluQuick, ToHalves, Count };

// `other` is the second term or factor. A GELU may have one too, which multiplies its result. `out` may be an input.
using RowFunction = void (*)(const float* input, const float* other, void* out, int64_t columns, float epsilon);

struct EncoderKernels {
    int term_depth;  // numbers in a word of rounded rows
    // Whether Q8_0 is best multiplied as floats are. It is where products of bytes cannot be summed in one instruction.
    bool rounds_q8_0;

    // Rounds up to kGroupTokens rows of input.
    void (*round_tokens)(Type type, const uint8_t* const* rows, int count, int64_t columns, uint32_t* rounded);
    // Rounds `rows` rows of a matrix from `first` on. They are padded to a multiple of kPanelRows.
    void (*round_weights)(const FloatMatrix& matrix, int64_t first, int rows, uint32_t* rounded);
    // Rounded weights times `count` rounded tokens, into out[token * stride + row].
    void (*multiply)(const uint32_t* weights, int rows, const uint32_t* tokens, int count, int64_t columns, float* out,
                     size_t stride);

    // Rounds a head's keys and values into scratch memory, for any number of calls to attend.
    void (*round_head)(const TextHead& head, float* scratch);
    void (*attend)(const TextHead& head, const HeadQueries& queries, float* scratch);

    RowFunction row_functions[int(RowOperation::Count)];
};

}  // namespace edgespec

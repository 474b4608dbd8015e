// Builds an instruction set's functions for encoders from its primitives, which isa/isa_table.h lists.
#pragma once

#include "encoder/attention.h"
#include "encoder/product.h"
#include "encoder/rows.h"

namespace edgespec {
namespace {

constexpr EncoderKernels make_encoder(bool rounds_q8_0) {
    return {kTermDepth,
            rounds_q8_0,
            round_tokens,
            round_weights,
            multiply_rounded,
            round_head,
            attend_in_text,
            {add_row, multiply_row, norm_row, activate_row<gelu>, activate_row<gelu_erf>, activate_row<gelu_quick>,
             halve_row}};
}

}  // namespace
}  // namespace edgespec

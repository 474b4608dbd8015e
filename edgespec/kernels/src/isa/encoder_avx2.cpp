// The encoders' kernels for AVX2.
#include <immintrin.h>

#define EDGESPEC_LANES 8
#include "compute/vectors.h"
#include "isa/x86.h"
#include "encoder/table.h"

const edgespec::EncoderKernels edgespec::kAvx2Encoder = make_encoder(/*rounds_q8_0=*/true);

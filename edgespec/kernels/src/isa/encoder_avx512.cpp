// The encoders' kernels for AVX-512 without VNNI.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"
#include "isa/x86_512.h"
#include "encoder/table.h"

const edgespec::EncoderKernels edgespec::kAvx512Encoder = make_encoder(/*rounds_q8_0=*/true);

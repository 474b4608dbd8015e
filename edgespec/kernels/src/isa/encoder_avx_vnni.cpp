// The encoders' kernels for AVX-VNNI.
#include <immintrin.h>

#define EDGESPEC_LANES 8
#include "compute/vectors.h"
#include "isa/x86.h"
#include "encoder/table.h"

const edgespec::EncoderKernels edgespec::kAvxVnniEncoder = make_encoder(/*rounds_q8_0=*/false);

// The encoders' kernels for AVX-512 with VNNI.
#include <immintrin.h>

#define EDGESPEC_LANES 16
#include "compute/vectors.h"
#include "isa/x86.h"
#include "isa/x86_512.h"
#include "encoder/table.h"

const edgespec::EncoderKernels edgespec::kAvx512VnniEncoder = make_encoder(/*rounds_q8_0=*/false);

// The encoders' kernels for all ARM sets.
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#include "compute/vectors.h"
#include "isa/arm.h"
#include "encoder/table.h"

const edgespec::EncoderKernels edgespec::kNeonEncoder = make_encoder(/*rounds_q8_0=*/false);

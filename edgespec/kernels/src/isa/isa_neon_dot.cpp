// NEON with the dot product extension (Raspberry Pi 5, Apple M1, most phones). arm.h has the tile and the primitives.
#include <arm_neon.h>

#define EDGESPEC_LANES 4
#define EDGESPEC_SDOT
#include "compute/vectors.h"
#include "isa/arm.h"
#include "isa/isa_table.h"

const edgespec::Isa edgespec::kNeonDot = make_isa<ByBlocks>("neon-dot", kNeonEncoder);

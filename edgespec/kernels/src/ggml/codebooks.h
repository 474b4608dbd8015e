// The codebooks of IQ1 to IQ3. ggml keeps them to itself, but dequantising a block shows the entries that it names.
#pragma once

#include "compute/formats.h"

namespace edgespec {

// As compute/codebook_units.h wants it. Null for a packed type that has none.
const uint8_t* codebook_of(Type type);

}  // namespace edgespec

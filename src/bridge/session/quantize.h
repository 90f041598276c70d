// Weight-only int8 quantization of an exported .ms file.
#pragma once

#include "session/model_file.h"

namespace bridge {

// Stores the float32 matrices and filters among `candidates` as int8, with one scale and zero point for each
// tensor, as upstream does. A tensor stays float32 if any node that reads it cannot take quantized weights.
void QuantizeWeights(ModelFile &file, const Ids &candidates);

}  // namespace bridge

#pragma once

#include "session/model_file.h"

namespace bridge {

// Stores the float32 matrices and filters among `candidates` as int8, with one scale each, as upstream does.
void QuantizeWeights(ModelFile &file, const Ids &candidates);

}  // namespace bridge

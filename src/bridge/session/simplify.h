// Graph simplifications for an inference export.
#pragma once

#include "session/model_file.h"

namespace bridge {

// Removes dropout and the reshapes around an embedding, drops batch norm's training outputs, and fuses a bias and a
// ReLU into the matmul before them.
void Simplify(ModelFile &file);

}  // namespace bridge

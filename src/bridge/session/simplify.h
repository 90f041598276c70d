// The clean-ups of an inference export.
#pragma once

#include "session/model_file.h"

namespace bridge {

// Removes dropout, drops batch norm's training outputs, and folds a bias and a ReLU into their matrix product.
void Simplify(ModelFile &file);

}  // namespace bridge

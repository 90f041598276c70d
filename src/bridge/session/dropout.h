// Dropout with reproducible masks. The library's kernel has no seed, and starts the same random sequence in every
// layer.
#pragma once

#include "session/tensors.h"

namespace bridge {

// A dropout mask depends on these three numbers alone.
struct MaskKey {
  uint64_t seed;
  uint64_t step;   // The number of training steps so far.
  uint64_t layer;  // The node's index among the graph's dropout nodes.
};

// Does what the library's kernel does in train mode. `outputs` are the scaled result and a mask of ones and zeros.
void SeededDropout(MaskKey key, float keep_probability, const lite::Tensor &input, const Tensors &outputs);

}  // namespace bridge

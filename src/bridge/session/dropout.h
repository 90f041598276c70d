// Dropout whose masks can be repeated. The library's kernel has no seed, and starts one sequence in every layer.
#pragma once

#include "session/tensors.h"

namespace bridge {

struct MaskKey {
  uint64_t seed, step, layer;
};

// As the library's kernel in train mode: `outputs` are the result and a mask of ones and zeros.
void SeededDropout(MaskKey key, float keep, const lite::Tensor &input, const Tensors &outputs);

}  // namespace bridge

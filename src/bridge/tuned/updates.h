// SGD, momentum and Adam as vectorised loops that threads can share. The library's Adam is scalar.
#pragma once

#include "tensors.h"
#include "tuned/pool.h"

namespace bridge {

// Does what the optimizer node's kernel would. Returns false, with nothing done, for a case that is left to that.
bool Update(Pool &pool, const Node &node, const Tensors &inputs, float rate);

}  // namespace bridge

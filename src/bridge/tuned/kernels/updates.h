// SGD, momentum and Adam as vectorised loops that threads can share. The library's Adam is scalar.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Does what the optimizer node's kernel would. Returns false, with nothing done, for a case that is left to that.
bool Update(ThreadPool &pool, const Node &node, const Tensors &inputs, float rate);

}  // namespace bridge

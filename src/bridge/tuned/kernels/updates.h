// SGD, momentum and Adam as vectorised loops that threads can share. The library's Adam is scalar.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Updates a weight as the optimizer node's kernel would. In a case left to that kernel, it only returns false.
bool TryUpdate(ThreadPool &pool, const Node &node, const Tensors &inputs, float learning_rate);

}  // namespace bridge

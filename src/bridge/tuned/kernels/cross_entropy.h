// Sparse cross-entropy on the softmax of a whole matrix. The library's kernel goes row by row, in scalar code.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Does what the node's kernel would. Returns false for a case that is left to that, such as a label out of range.
bool CrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &scores, const lite::Tensor &targets,
                  const lite::Tensor &output);

}  // namespace bridge

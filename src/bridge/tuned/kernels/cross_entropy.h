// Sparse softmax cross-entropy and its gradient, for a whole matrix at once. The library's kernel is scalar.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Computes the mean loss or its gradient, whichever the node asks for. Returns false for a case that it leaves to the
// library's kernel, such as a label out of range.
bool TryCrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &scores, const lite::Tensor &targets,
                     const lite::Tensor &output);

}  // namespace bridge

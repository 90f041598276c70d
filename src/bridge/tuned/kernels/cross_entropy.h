// Sparse softmax cross-entropy and its gradient, from one pass of exponentials. `logits` is samples by classes.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Computes each sample's loss. Unless `gradients` is null, it gets the gradient of that loss with respect to the
// sample's logits. It may be the memory of the logits.
void SampleLosses(ThreadPool &pool, const lite::Tensor &logits, const int *labels, float *losses, float *gradients);

// Multiplies each sample's part of `gradients` by its factor.
void ScaleSamples(ThreadPool &pool, const lite::Tensor &gradients, const lite::Tensor &factors);

// Computes the mean loss or its gradient, whichever MindSpore's node asks for. Returns false for a case that it leaves
// to the library's scalar kernel, such as a label out of range.
bool TryCrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &logits, const lite::Tensor &targets,
                     const lite::Tensor &output);

}  // namespace bridge

// The softmax cross-entropy of each sample, and its gradient, from one pass of exponentials.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// `logits` is samples by classes. Unless `gradients` is null, it gets the gradient of each sample's loss with respect
// to that sample's logits. It may be the memory of the logits.
void SampleLosses(ThreadPool &pool, const lite::Tensor &logits, const int *labels, float *losses, float *gradients);

// Multiplies each sample's part of `gradients` by its factor.
void ScaleSamples(ThreadPool &pool, const lite::Tensor &gradients, const lite::Tensor &factors);

}  // namespace bridge

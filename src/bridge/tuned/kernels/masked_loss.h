// The weighted mean cross-entropy of the labels that are not ignored, and its gradient, from one pass of exponentials.
#pragma once

#include "session/tensors.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// The positions of MaskedLoss's inputs.
struct MaskedLossInput {
  enum {
    kLogits,
    kLabels,
    kWeights,   // There is one for each label. The inputs after this are scalars.
    kIgnored,   // The label that does not count.
    kMinCount,  // The least divisor of the mean, for a batch in which no label counts.
    kZero,      // The loss of an ignored label, and the factor of its gradient.
    kRowCount,  // The number of labels. It is there only if the gradient is wanted.
  };
};

// The outputs are the loss and, optionally, its gradient. That may share the memory of the logits.
void MaskedLoss(ThreadPool &pool, const Tensors &inputs, const Tensors &outputs);

}  // namespace bridge

// Finds the mean cross-entropy with ignored labels, which a file decomposes into about twenty nodes together with its
// gradient, so that one kernel can compute both. See kernels/masked_loss.h.
#pragma once

#include "tuned/passes/patterns.h"

namespace bridge {

struct FusedLoss {
  Step step;                       // A kMaskedLoss step.
  const Step *gradient = nullptr;  // The step whose output it computes besides the loss, if any.
};

// Returns the fused step if `loss` is the last step of that decomposition. The gradient is sought among `candidates`.
std::optional<FusedLoss> MatchMaskedLoss(const Graph &graph, const Values &values, const Matcher &matcher,
                                         const Step &loss, const std::vector<Step *> &candidates);

// Lets the gradient of a large vocabulary's logits overwrite them, if no other step reads them.
void OverwriteLogits(const Values &values, Steps &steps);

}  // namespace bridge

// The mean cross-entropy of the labels that are not ignored, with its gradient. A file spells it in twenty nodes.
#pragma once

#include "tuned/passes/patterns.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// If `loss` computes that, the step that can take its place. It also does the work of the `gradient` that it finds.
std::optional<Step> MaskedLossFor(const Graph &graph, const Values &values, const Matcher &matcher, const Step &loss,
                                  const std::vector<Step *> &candidates, const Step *&gradient);

// Has the gradient of a large vocabulary's logits take their place, where nothing else reads them afterwards.
void OverwriteLogits(const Values &values, Steps &steps);

void MaskedLoss(ThreadPool &pool, const Tensors &inputs, const Tensors &outputs);

}  // namespace bridge

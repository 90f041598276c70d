// The pass that fuses element-wise steps, softmaxes and sums into chains, which make one pass over memory.
#pragma once

#include "tuned/step.h"

namespace bridge {

// `wanted` marks, by id, the temporary tensors that are read after these steps. It may be shorter than `values`.
void FuseChains(const Graph &graph, Values &values, const std::vector<bool> &wanted, Steps &steps);

}  // namespace bridge

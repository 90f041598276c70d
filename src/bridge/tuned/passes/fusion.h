#pragma once

#include "tuned/step.h"

namespace bridge {

// Joins the steps that work on elements into chains. `wanted` marks the tensors that are read after these steps.
void Fuse(const Graph &graph, Values &values, const std::vector<bool> &wanted, Steps &steps);

}  // namespace bridge

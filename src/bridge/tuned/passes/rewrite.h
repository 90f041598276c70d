// Local rewrites of steps, which cancel transposes and fuse biases, batch norms and clamps into layers.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Applies the rewrites, and drops the steps that they leave unused.
void Rewrite(const Graph &graph, Values &values, Mode mode, Steps &steps);

}  // namespace bridge

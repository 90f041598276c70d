// Lets a plan skip the SGD nodes of a virtual batch until its last step.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Finds each SGD node whose gradient and momentum are 0 unless one scalar condition holds. Its step then gets that
// condition as a further input, and no zeros are written for its gradient. Call it before FuseChains.
void GuardIdleUpdates(const Graph &graph, const Values &values, Steps &steps);

// Whether the step has such a condition, and that is false in this run. The step must then be skipped.
bool IsIdle(const Step &step, const Node &node, const Values &values);

}  // namespace bridge

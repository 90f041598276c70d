// Tells along which axes an operator treats each index independently. The frozen prefix follows the batch by it.
#pragma once

#include "tuned/step.h"

namespace bridge {

constexpr int kNoAxis = -1;

// Whether the step is known to compute its outputs from its inputs alone, with no state and no randomness.
bool IsPure(const Step &step, const Node &node);

// Returns the axis of the tensor `output` whose i-th slice reads only the i-th slice along `axis` of the input at
// `position`, or kNoAxis. The answer holds only if both axes are equally long, which the caller checks. The step must
// not be a view.
int OutputAxis(const Step &step, const Node &node, const Values &values, size_t position, int axis, uint32_t output);

}  // namespace bridge

// Along which axes an operator keeps its entries apart.
#pragma once

#include "tuned/step.h"

namespace bridge {

constexpr int kNoAxis = -1;

// Whether the step is known to compute its outputs from its inputs alone. Only those have an OutputAxis.
bool IsPure(const Step &step, const Node &node);

// The output axis whose i-th entry reads, along `axis` of that input, only the i-th. That holds if both are equally
// long, which the caller checks. Not for a view.
int OutputAxis(const Step &step, const Node &node, const Values &values, size_t position, int axis);

}  // namespace bridge

#pragma once

#include "tuned/step.h"

namespace bridge {

// Drops steps whose results nobody needs, and joins others.
void Rewrite(const Graph &graph, Values &values, bool train, Steps &steps);

// Orders the steps to need less memory.
void UpdateEarly(const Graph &graph, const Values &values, Steps &steps);

// `wanted` marks the temporary tensors that are read after these steps.
void DropUnused(const Graph &graph, const Values &values, const std::vector<bool> &wanted, Steps &steps);

bool ChangesState(const Graph &graph, const Step &step);

}  // namespace bridge

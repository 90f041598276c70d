// Passes that drop or reorder steps without changing any.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Drops the steps whose results nobody reads. `wanted` marks the temporary tensors that are read after these steps.
void DropUnused(const Graph &graph, const Values &values, const std::vector<bool> &wanted, Steps &steps);

// Runs each weight update as soon as nothing needs the old weight. Its gradient is then still in the cache, and its
// memory is free sooner.
void MoveUpdatesEarly(const Graph &graph, const Values &values, Steps &steps);

// Copies each input of a long concatenation, such as a sequence's time steps, right after it is computed, while it is
// in the cache. AddFormulas must have split the concatenation into copies.
void MoveConcatCopiesEarly(const Values &values, Steps &steps);

}  // namespace bridge

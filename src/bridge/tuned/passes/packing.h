// Passes that avoid repeating work: packing one weight for many matmuls, and computing constants once for many runs.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Adds a kPack step, which brings a weight into its kernel's layout, wherever that pays: for a matrix that many matmuls
// read, such as a recurrent layer's, and for a small one that meets many rows. In evaluation it also does so for the
// other constant weights, since TakeConstantSteps then keeps their packing out of later runs.
void AddPackSteps(const Graph &graph, Values &values, Mode mode, Steps &steps);

// Removes the steps of an evaluation plan that depend on constants alone, and returns them.
Steps TakeConstantSteps(const Graph &graph, const Values &values, Steps &steps);

}  // namespace bridge

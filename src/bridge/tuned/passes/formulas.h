// The first pass of chain fusion: it describes element-wise steps, softmaxes and sums as formulas (see step.h).
#pragma once

#include "tuned/step.h"

namespace bridge {

// Gives a formula to each step that can have one. Formulas and matmuls then read directly from the sources of slices,
// transposes and broadcasts, which often leaves those steps unused. A concatenation becomes one copy for each input.
void AddFormulas(const Graph &graph, Values &values, Steps &steps);

}  // namespace bridge

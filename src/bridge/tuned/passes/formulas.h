// Steps that treat each element, row or column alone, in a form that lets them share one pass over memory.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Gives each step that can have one a formula, and has formulas and products read through slices, transposes and
// broadcasts. A concatenation becomes a copy for each part.
void AddFormulas(const Graph &graph, Values &values, Steps &steps);

}  // namespace bridge

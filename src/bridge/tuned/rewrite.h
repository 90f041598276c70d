#pragma once

#include "tuned/step.h"

namespace bridge {

// Drops steps whose results nobody needs, joins others, and orders the rest to need less memory.
void Rewrite(const Graph &graph, Values &values, Steps &steps);

}  // namespace bridge

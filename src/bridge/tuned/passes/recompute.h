#pragma once

#include "tuned/step.h"

namespace bridge {

// Has the backward pass compute a large forward result again, where it keeps what that was made from anyway.
void Recompute(const Graph &graph, Values &values, Steps &steps);

}  // namespace bridge

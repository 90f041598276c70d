// The pass that trades arithmetic for memory in the backward pass, as gradient checkpointing does.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Makes the backward pass compute a large and cheap forward result again, if its inputs are kept anyway.
void Recompute(const Graph &graph, Values &values, Steps &steps);

}  // namespace bridge

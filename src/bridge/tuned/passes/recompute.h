// The pass that trades arithmetic for memory in the backward pass, as gradient checkpointing does.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Makes the backward pass compute a large and cheap forward result again, if its inputs are kept anyway.
void Recompute(const Graph &graph, Values &values, Steps &steps);

// A chain of the backward pass may store such a copy, for a filter gradient, beside a gradient that is as large. In the
// steps that this returns it does not. The filter gradient reads the original, and is the first to read its dy. That
// takes less memory once FitArena drops the original, and no bit changes. No step moves among the first
// `optional_steps`.
Steps WithoutStoredCopies(const Values &values, size_t optional_steps, Steps steps);

}  // namespace bridge

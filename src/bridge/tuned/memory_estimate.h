// Predicts the memory that a run takes besides its arena, before any of it is allocated.
#pragma once

#include "tuned/tasks.h"

namespace bridge {

// Returns the estimate with an `arena` of 0.
MSBridgeMemory EstimateOutsideArena(const Steps &steps, const TaskContext &context);

inline size_t TotalOf(const MSBridgeMemory &memory) { return memory.arena + memory.workspace + memory.lasting; }

}  // namespace bridge

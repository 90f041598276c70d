// Fits a plan into a memory budget, by dropping results and running their steps again (gradient checkpointing).
//
// It is the last pass, and changes no step. A step that runs again is the same kernel on the same numbers, so no result
// changes by a bit. Only the place of a tensor in the arena can differ from one time to the next.
#pragma once

#include "session/arena.h"
#include "session/network.h"
#include "tuned/step.h"

namespace bridge {

// Says that from now on a tensor lies in that block.
struct Placement {
  uint32_t tensor;
  size_t block;
};

// One execution of a step.
struct StepRun {
  size_t step;
  std::vector<Placement> placements = {};  // They take effect before it.
  // The step that computes one of its inputs in slices, and that input. See MakeFedTask.
  std::optional<size_t> feeder = {};
  uint32_t fed_input = 0;
};

struct RunOrder {
  std::vector<StepRun> runs;
  std::vector<Block> blocks;
  size_t arena_size = 0;
};

// Returns an order whose arena has at most `budget` bytes, or else the one with the smallest arena that it finds. It
// returns nothing if none beats `usual_size`, the arena of running each step once. The first `optional_steps` may be
// skipped by a run, and are never repeated.
std::optional<RunOrder> FitArena(const Graph &graph, const Network &network, const Values &values, const Steps &steps,
                                 size_t optional_steps, size_t usual_size, size_t budget);

}  // namespace bridge

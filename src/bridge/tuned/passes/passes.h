// The passes that turn a graph's nodes into the steps of a tuned plan. They stand in the order in which plan.cc calls
// them, each with the name of its file.
#pragma once

#include "session/layout.h"
#include "session/network.h"
#include "tuned/passes/queries.h"

namespace bridge {

// What a pass works on.
struct Program {
  const Graph &graph;
  Values &values;
  Mode mode;
  Steps steps = {};  // In run order.
  Ids results = {};  // The temporary tensors that are read after these steps.
};

// How a program uses each tensor. It points into the program's steps, and does not follow their changes.
struct Usage {
  explicit Usage(Program &program);

  std::vector<Step *> writers;  // The last step that writes it, or null.
  Ids write_counts;             // A concatenation has a write for each part.
  Ids read_counts;              // A tensor that outlasts the steps has one read more.
  Ids owners;                   // The tensor whose memory it has. That is another one only for a view.
};

// lower.cc: Makes a step of each node, and chooses between our kernels and the library's.
void Lower(const Network &network, Program &program);
// composites.cc: Computes each composite's result straight from its operands, if their types and shapes allow that.
void UseComposites(const std::vector<Composite> &composites, Program &program);
// rewrite.cc: Cancels transposes, and fuses biases, batch norms and clamps into layers.
void Rewrite(Program &program);
// composites.cc: Lets the gradient of a large vocabulary's logits overwrite them, if no other step reads them.
void OverwriteLogits(Program &program);
// packing.cc: Adds a kPack step wherever that pays.
void AddPackSteps(Program &program);
// packing.cc: Removes the steps of an evaluation plan that depend on constants alone, and returns them.
Steps TakeConstantSteps(Program &program);
// fusion.cc: Fuses element-wise steps, softmaxes and sums into chains. It calls the next three.
void FuseChains(Program &program);
// formulas.cc: Gives a formula to each step that can have one. Formulas and matmuls then read directly from the sources
// of slices, transposes and broadcasts, which often leaves those unused. A concatenation becomes a copy for each input.
void AddFormulas(Program &program);
// recompute.cc: Makes the backward pass compute a large and cheap forward result again, if its inputs are kept anyway.
void Recompute(Program &program);
// ordering.cc: Drops the steps whose results nobody reads, or that compute only tensors which are `given` anyway.
void DropUnused(Program &program, const Ids &given = {});
// ordering.cc: Lets a chain update a running value, such as the mean gradient of a virtual batch, where it is stored.
void AssignInPlace(Program &program);
// ordering.cc: Updates each weight as soon as nothing needs the old one. Its gradient is then still in the cache, and
// its memory is free sooner.
void MoveUpdatesEarly(Program &program);

// One execution of a step.
struct StepRun {
  size_t step;
  std::vector<std::pair<uint32_t, size_t>> placements = {};  // From this run on, each tensor lies in that block.
  std::optional<size_t> feeder = {};  // The step that computes `fed_input` in slices. See MakeFedTask.
  uint32_t fed_input = 0;
};

struct RunOrder {
  std::vector<StepRun> runs;
  std::vector<Block> blocks;
  size_t arena_size = 0;
};

// checkpointing.cc: Returns an order whose arena has at most `budget` bytes, or else the smallest that it finds. It
// returns nothing if none beats `usual_size`, the arena of running each step once. The first `optional_steps` may be
// skipped by a run, and are never repeated.
std::optional<RunOrder> FitArena(Program &program, const Network &network, size_t optional_steps, size_t usual_size,
                                 size_t budget);
// recompute.cc: A chain of the backward pass may store a recomputed copy, for a filter gradient, beside a gradient that
// is as large. In the result it does not. The filter gradient reads the original, and is the first to read its dy.
// That takes less memory once FitArena drops the original, and no bit changes. The `optional_steps` stay in place.
Program WithoutStoredCopies(Program program, size_t optional_steps);

}  // namespace bridge

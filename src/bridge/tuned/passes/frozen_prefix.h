// The front of a network: the steps that treat each sample alone, read nothing that training changes, and draw no
// random numbers.
#pragma once

#include "tuned/step.h"

namespace bridge {

// A tensor whose i-th element belongs to sample i / run % rows. The batch need not be its first axis.
struct Striped {
  uint32_t id;
  size_t run;
};

struct FrozenPrefix {
  // Takes those steps out of `all`. There are none if they would save little.
  FrozenPrefix(const Graph &graph, const Values &values, Steps &all);
  Steps TakeSteps() { return std::move(steps); }

  Steps steps;
  size_t rows = 0;
  std::vector<Striped> inputs, features;  // What it reads of the batch, and what the other steps read of it.
};

}  // namespace bridge

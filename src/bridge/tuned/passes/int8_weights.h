// Frozen weights that a file stores as int8. They are decoded a piece at a time, where they are read.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Has products and look-ups read the codes, and gives each convolution filters that last only for its step.
void ReadCodes(const Graph &graph, Values &values, Steps &steps);

Codes CodesOf(const Values &values, uint32_t id, Scales scales);

// The rows that `indices` lists, or without it all.
void Decode(ThreadPool &pool, const Codes &codes, const lite::Tensor *indices, const lite::Tensor &result);

}  // namespace bridge

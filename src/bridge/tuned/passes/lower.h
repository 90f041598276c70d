#pragma once

#include "session/network.h"
#include "tuned/step.h"

namespace bridge {

// One or two steps for each node. A node that is in any way unusual keeps the library's kernel.
Steps Lower(const Graph &graph, const Network &network, Values &values, const Ids &nodes, bool train);

// The value of a constant list of integers, or nothing.
std::optional<Shape> IntegersOf(const Values &values, uint32_t id);

}  // namespace bridge

// The first pass of a plan: it turns the file's nodes into steps, and chooses between our kernels and the library's.
#pragma once

#include "session/network.h"
#include "tuned/step.h"

namespace bridge {

// Returns one step for each node of that mode, or two for a batch norm, and up to three for all nodes of a recurrent
// layer. A node that is unusual in any way becomes a kLibrary step.
Steps Lower(const Graph &graph, const Network &network, Values &values, Mode mode);

}  // namespace bridge

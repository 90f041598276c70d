// What the nodes of a training graph are for, and the order in which they run.
#pragma once

#include <optional>

#include "session/graph.h"

namespace bridge {

// Which inputs of an optimizer node are its learning rate and its gradient. Input 0 is the weight.
struct OptimizerInputs {
  size_t count, rate, gradient;
};

// Only the three operators whose rate and virtual batches upstream controls.
std::optional<OptimizerInputs> AsOptimizer(const Node &node);

// The constants that the node overwrites in train mode.
Ids WrittenInputs(const Node &node);

bool UsesBatchStatistics(const Node &node);

// Nodes that the binding adds to a file for the official library's sake. Each copies its first input, or is never read.
bool IsRepair(const Node &node);

// The graph in which what read such a copy reads the original.
Graph BypassRepairs(Graph graph);

struct Roles {
  Roles(const Graph &graph, const std::vector<std::string> &loss_names);
  // Of an inference graph.
  explicit Roles(const Graph &graph);

  Ids train_nodes, eval_nodes;      // In run order.
  Ids train_outputs, eval_outputs;  // The loss, and what the network hands to the loss.
};

}  // namespace bridge

// Works out what the nodes of a training graph are for (forward pass, loss, updates), and the order in which they run.
// A .ms file does not record this, so it is derived from operators and node names, by upstream's rules.
#pragma once

#include <optional>

#include "api/settings.h"
#include "session/graph.h"

namespace bridge {

// The number of an optimizer node's inputs, and the indices of two of them. Input 0 is always the weight.
struct OptimizerInputs {
  size_t count;
  size_t learning_rate;
  size_t gradient;
};

// This input of an SGD node is a flag that is positive until the first update.
constexpr uint32_t kSgdFirstStepInput = 5;

// Describes the inputs of an SGD, ApplyMomentum or Adam node, and returns nothing for any other. Upstream controls the
// learning rate and the virtual batches of only these three.
std::optional<OptimizerInputs> AsOptimizer(const Node &node);

// Returns the ids of the constants that the node overwrites in train mode.
Ids WrittenInputs(const Node &node);

// Whether the node is a batch norm that, in train mode, normalizes by the batch and updates its running statistics.
bool UsesBatchStatistics(const Node &node);

// Python adds repair nodes to a file to avoid bugs of the official library, and the bridge needs none of them. This
// returns the graph with every reader of a repair's copy changed to read the original tensor.
Graph BypassRepairs(Graph graph);

// The nodes that run in train mode and in eval mode, and each mode's outputs.
struct Roles {
  // In an inference graph, both modes run the same nodes.
  Roles(const Graph &graph, const TrainConfig &config);

  Ids train_nodes, eval_nodes;  // In run order.
  Ids train_outputs;            // Usually the loss.
  Ids eval_outputs;             // The predictions: what the network hands to the loss.
};

}  // namespace bridge

// Classifies the nodes of a training graph, orders them, and finds the outputs of train mode and of eval mode.
#include "session/roles.h"

#include <algorithm>
#include <numeric>

namespace bridge {
namespace {

bool NameContains(const Node &node, const std::string &part) { return node.name.find(part) != std::string::npos; }

bool IsBackward(const Node &node) { return NameContains(node, "Gradients"); }

// A step runs in these phases. Nodes that overwrite constants run last, so that the backward pass reads what the
// forward pass read.
enum Phase { kCompute, kLstmWeightGradient, kAssign, kUpdate };

Phase EarliestPhase(const Node &node) {
  if (AsOptimizer(node) || node.op == "AdamWeightDecay") return kUpdate;
  if (node.op == "Assign") return kAssign;
  // This node reads what LSTMGradData leaves in a tensor that both take as input, so no edge orders the two.
  if (node.op == "LSTMGradWeight") return kLstmWeightGradient;
  return kCompute;
}

// Gives each node a level: the lowest that is at least `min_level(node)`, and at least `increment` above the level of
// each node that it reads from. Throws unless the file's nodes are in topological order.
template <class MinLevel>
std::vector<int> AssignLevels(const Graph &graph, int increment, MinLevel min_level) {
  std::vector<int> levels;
  for (const Node &node : graph.nodes) {
    int level = min_level(node);
    for (uint32_t id : node.inputs) {
      const TensorSpec &tensor = graph.tensors[id];
      if (tensor.producer == kNoProducer) continue;
      if (static_cast<size_t>(tensor.producer) >= levels.size()) {
        throw Failure(kMSStatusLiteGraphFileError, node.Describe() + " stands before the node that computes its input");
      }
      level = std::max(level, levels[tensor.producer] + increment);
    }
    levels.push_back(level);
  }
  return levels;
}

Ids StableArgsort(const std::vector<int> &keys) {
  Ids ids(keys.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::stable_sort(ids.begin(), ids.end(), [&](uint32_t a, uint32_t b) { return keys[a] < keys[b]; });
  return ids;
}

// Returns all nodes by phase, and in the file's order within a phase.
Ids NodesInRunOrder(const Graph &graph) { return StableArgsort(AssignLevels(graph, /*increment=*/0, EarliestPhase)); }

// Returns all nodes in the order of a breadth-first walk, which is the order in which upstream lists outputs.
Ids NodesByDepth(const Graph &graph) {
  return StableArgsort(AssignLevels(graph, /*increment=*/1, [](const Node &) { return 0; }));
}

// Returns the first output of each node that computes an output of the graph, apart from nodes that update constants.
Ids FindTrainOutputs(const Graph &graph, const Ids &by_depth) {
  std::vector<bool> is_output(graph.tensors.size());
  for (uint32_t id : graph.outputs) is_output[id] = true;
  Ids outputs;
  for (uint32_t id : by_depth) {
    const Node &node = graph.nodes[id];
    const bool computes_output =
        std::any_of(node.outputs.begin(), node.outputs.end(), [&](uint32_t output) { return is_output[output]; });
    if (computes_output && !AsOptimizer(node) && node.op != "Assign") outputs.push_back(node.outputs[0]);
  }
  return outputs;
}

// Returns the predictions, by upstream's rule: the tensors that a loss node reads from a node that has no part in the
// loss or the backward pass.
Ids FindPredictions(const Graph &graph, const std::vector<std::string> &loss_names, const Ids &by_depth) {
  const auto is_loss = [&](int id) {
    return id != kNoProducer && std::any_of(loss_names.begin(), loss_names.end(), [&](const std::string &name) {
             return NameContains(graph.nodes[id], name);
           });
  };
  const auto comes_from_loss = [&](uint32_t tensor) { return is_loss(graph.tensors[tensor].producer); };
  const auto is_network = [&](int id) {
    if (id == kNoProducer || is_loss(id) || IsBackward(graph.nodes[id])) return false;
    const Ids &inputs = graph.nodes[id].inputs;
    return std::none_of(inputs.begin(), inputs.end(), comes_from_loss);
  };
  Ids predictions;
  for (uint32_t id : by_depth) {
    if (!is_loss(id) || IsBackward(graph.nodes[id])) continue;
    for (uint32_t input : graph.nodes[id].inputs) {
      if (is_network(graph.tensors[input].producer) && !Contains(predictions, input)) predictions.push_back(input);
    }
  }
  return predictions;
}

// Returns the indices, among the node's inputs, of those that it overwrites.
Ids WrittenInputIndices(const Node &node) {
  if (node.Is({"Adam", "AdamWeightDecay"})) return {0, 1, 2};  // The weight and its two moments.
  if (node.op == "ApplyMomentum") return {0, 1};               // The weight and its velocity.
  if (node.op == "SGD") return {0, 3, kSgdFirstStepInput};     // The weight, its velocity and the flag.
  if (node.op == "Assign") return {0};
  if (UsesBatchStatistics(node)) return {3, 4};  // The running mean and variance.
  return {};
}

}  // namespace

std::optional<OptimizerInputs> AsOptimizer(const Node &node) {
  if (node.op == "SGD") return OptimizerInputs{/*count=*/6, /*learning_rate=*/2, /*gradient=*/1};
  if (node.op == "ApplyMomentum") return OptimizerInputs{/*count=*/5, /*learning_rate=*/2, /*gradient=*/3};
  if (node.op == "Adam") return OptimizerInputs{/*count=*/10, /*learning_rate=*/5, /*gradient=*/9};
  return std::nullopt;
}

bool UsesBatchStatistics(const Node &node) {
  constexpr size_t kTrainingOutputs = 5;  // The result, and four tensors for the backward pass.
  return node.op == "FusedBatchNorm" && node.attributes[attr::FusedBatchNorm::mode] != 0 &&
         node.outputs.size() >= kTrainingOutputs;
}

Ids WrittenInputs(const Node &node) {
  Ids written;
  for (uint32_t index : WrittenInputIndices(node)) {
    if (index < node.inputs.size()) written.push_back(node.inputs[index]);
  }
  return written;
}

bool IsRepair(const Node &node) {
  const auto name_starts_with = [&](const char *prefix) { return node.name.rfind(prefix, 0) == 0; };
  return !node.inputs.empty() && (name_starts_with("Default/repair/") || name_starts_with("Gradients/repair/"));
}

Graph BypassRepairs(Graph graph) {
  for (Node &node : graph.nodes) {
    for (uint32_t &id : node.inputs) {
      const int producer = graph.tensors[id].producer;
      if (producer != kNoProducer && IsRepair(graph.nodes[producer])) id = graph.nodes[producer].inputs[0];
    }
  }
  return graph;
}

Roles::Roles(const Graph &graph) : eval_outputs(graph.outputs) {
  Require(graph.subgraph_count <= 1, kMSStatusLiteNotSupport, "a graph with control flow cannot be tuned");
  eval_nodes = graph.Ancestors(eval_outputs, NodesInRunOrder(graph));
  train_nodes = eval_nodes;
}

Roles::Roles(const Graph &graph, const std::vector<std::string> &loss_names) {
  Require(graph.subgraph_count <= 1, kMSStatusLiteNotSupport, "a graph with control flow cannot be trained");
  train_nodes = NodesInRunOrder(graph);
  const auto is_repair = [&](uint32_t id) { return IsRepair(graph.nodes[id]); };
  train_nodes.erase(std::remove_if(train_nodes.begin(), train_nodes.end(), is_repair), train_nodes.end());

  const Ids by_depth = NodesByDepth(graph);
  train_outputs = FindTrainOutputs(graph, by_depth);
  if (train_outputs.empty()) train_outputs = graph.outputs;
  eval_outputs = FindPredictions(graph, loss_names, by_depth);
  if (eval_outputs.empty()) eval_outputs = train_outputs;

  eval_nodes = graph.Ancestors(eval_outputs, train_nodes);
  Require(eval_nodes.size() < train_nodes.size(), kMSStatusLiteNotSupport,
          "this is an inference graph: it has no loss and no optimizer");
}

}  // namespace bridge

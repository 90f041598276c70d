// Classifies the nodes of a training graph, orders them, and finds the outputs of train mode and of eval mode.
#include "session/roles.h"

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

// Returns all nodes by level, and in the file's order within a level. A node's level is the lowest that is at least
// `min_level(node)`, and at least `increment` above that of each node that it reads from.
template <class MinLevel>
Ids SortByLevel(const Graph &graph, int increment, MinLevel min_level) {
  std::vector<int> levels;
  for (const Node &node : graph.nodes) {
    int level = min_level(node);
    for (uint32_t id : node.inputs) {
      const int producer = graph.tensors[id].producer;
      if (producer == kNoProducer) continue;
      if (static_cast<size_t>(producer) >= levels.size())
        node.Fail(kMSStatusLiteGraphFileError, "stands before the node that computes its input");
      level = std::max(level, levels[producer] + increment);
    }
    levels.push_back(level);
  }
  Ids ids = IdRange(levels.size());
  std::stable_sort(ids.begin(), ids.end(), [&](uint32_t a, uint32_t b) { return levels[a] < levels[b]; });
  return ids;
}

// Whether the node is a repair: one that the Python package added to the file to avoid a bug of the official library.
// Each copies its first input, or its result is never read.
bool IsRepair(const Node &node) {
  const auto name_starts_with = [&](const char *prefix) { return node.name.rfind(prefix, 0) == 0; };
  return !node.inputs.empty() && (name_starts_with("Default/repair/") || name_starts_with("Gradients/repair/"));
}

// Returns the first output of each node that computes an output of the graph, apart from nodes that update constants.
Ids FindTrainOutputs(const Graph &graph, const Ids &by_depth) {
  std::vector<bool> is_output(graph.tensors.size());
  for (uint32_t id : graph.outputs) is_output[id] = true;
  Ids outputs;
  for (uint32_t id : by_depth) {
    const Node &node = graph.nodes[id];
    const bool computes_output = AnyOf(node.outputs, [&](uint32_t output) { return bool{is_output[output]}; });
    if (computes_output && !AsOptimizer(node) && node.op != "Assign") outputs.push_back(node.outputs[0]);
  }
  return outputs;
}

// Returns the predictions, by upstream's rule: the tensors that a loss node reads from a node that has no part in the
// loss or the backward pass.
Ids FindPredictions(const Graph &graph, const std::vector<std::string> &loss_names, const Ids &by_depth) {
  const auto is_loss = [&](int id) {
    const auto is_in_name = [&](const std::string &part) { return NameContains(graph.nodes[id], part); };
    return id != kNoProducer && AnyOf(loss_names, is_in_name);
  };
  const auto comes_from_loss = [&](uint32_t tensor) { return is_loss(graph.tensors[tensor].producer); };
  const auto is_network = [&](int id) {
    if (id == kNoProducer || is_loss(id) || IsBackward(graph.nodes[id])) return false;
    return !AnyOf(graph.nodes[id].inputs, comes_from_loss);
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

Graph BypassRepairs(Graph graph) {
  for (Node &node : graph.nodes) {
    for (uint32_t &id : node.inputs) {
      const int producer = graph.tensors[id].producer;
      if (producer != kNoProducer && IsRepair(graph.nodes[producer])) id = graph.nodes[producer].inputs[0];
    }
  }
  return graph;
}

Roles::Roles(const Graph &graph, const TrainConfig &config) {
  Require(graph.subgraph_count <= 1, kMSStatusLiteNotSupport, "a graph with control flow cannot be trained or tuned");
  const Ids run_order = SortByLevel(graph, /*increment=*/0, EarliestPhase);
  if (config.inference_only) {
    eval_outputs = graph.outputs;
    train_nodes = eval_nodes = graph.Ancestors(eval_outputs, run_order);
    return;
  }
  train_nodes = Filter(run_order, [&](uint32_t id) { return !IsRepair(graph.nodes[id]); });
  // Upstream lists outputs in the order of a breadth-first walk.
  const Ids by_depth = SortByLevel(graph, /*increment=*/1, [](const Node &) { return 0; });
  train_outputs = FindTrainOutputs(graph, by_depth);
  if (train_outputs.empty()) train_outputs = graph.outputs;
  eval_outputs = FindPredictions(graph, config.loss_names, by_depth);
  if (eval_outputs.empty()) eval_outputs = train_outputs;

  eval_nodes = graph.Ancestors(eval_outputs, train_nodes);
  Require(eval_nodes.size() < train_nodes.size(), kMSStatusLiteNotSupport,
          "this is an inference graph: it has no loss and no optimizer");
}

}  // namespace bridge

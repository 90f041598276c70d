#include "session/roles.h"

#include <algorithm>
#include <numeric>

namespace bridge {
namespace {

bool NameHas(const Node &node, const std::string &part) { return node.name.find(part) != std::string::npos; }

// Nodes that overwrite constants run last, so that the backward pass reads what the forward pass read.
int OwnPhase(const Node &node) {
  if (AsOptimizer(node) || node.op == "AdamWeightDecay") return 3;
  if (node.op == "Assign") return 2;
  // It reads what LSTMGradData leaves in a tensor that both take as input.
  return node.op == "LSTMGradWeight" ? 1 : 0;
}

// For each node, the largest `own` value on any path to it, plus `step` for each edge after that.
template <class Own>
std::vector<int> Propagate(const Graph &graph, int step, Own own) {
  std::vector<int> values;
  for (const Node &node : graph.nodes) {
    int value = own(node);
    for (uint32_t id : node.inputs) {
      const TensorSpec &tensor = graph.tensors[id];
      if (tensor.producer == kNoProducer) continue;
      if (static_cast<size_t>(tensor.producer) >= values.size()) {
        throw Failure(kMSStatusLiteGraphFileError, node.Describe() + " stands before the node that computes its input");
      }
      value = std::max(value, values[tensor.producer] + step);
    }
    values.push_back(value);
  }
  return values;
}

Ids SortedBy(const std::vector<int> &keys) {
  Ids ids(keys.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::stable_sort(ids.begin(), ids.end(), [&](uint32_t a, uint32_t b) { return keys[a] < keys[b]; });
  return ids;
}

// Upstream's rule: what a loss node reads from a node that has no part in the loss or the backward pass.
Ids Predictions(const Graph &graph, const std::vector<std::string> &loss_names, const Ids &by_depth) {
  const auto is_loss = [&](int id) {
    return id != kNoProducer && std::any_of(loss_names.begin(), loss_names.end(),
                                            [&](const std::string &name) { return NameHas(graph.nodes[id], name); });
  };
  const auto is_network = [&](int id) {
    if (id == kNoProducer || is_loss(id) || NameHas(graph.nodes[id], "Gradients")) return false;
    const Ids &inputs = graph.nodes[id].inputs;
    return std::none_of(inputs.begin(), inputs.end(), [&](uint32_t in) { return is_loss(graph.tensors[in].producer); });
  };
  Ids found;
  for (uint32_t id : by_depth) {
    if (!is_loss(id) || NameHas(graph.nodes[id], "Gradients")) continue;
    for (uint32_t input : graph.nodes[id].inputs) {
      if (is_network(graph.tensors[input].producer) && !Contains(found, input)) found.push_back(input);
    }
  }
  return found;
}

}  // namespace

std::optional<OptimizerInputs> AsOptimizer(const Node &node) {
  if (node.op == "SGD") return OptimizerInputs{6, 2, 1};
  if (node.op == "ApplyMomentum") return OptimizerInputs{5, 2, 3};
  if (node.op == "Adam") return OptimizerInputs{10, 5, 9};
  return std::nullopt;
}

bool UsesBatchStatistics(const Node &node) {
  return node.op == "FusedBatchNorm" && node.attributes[attr::FusedBatchNorm::mode] != 0 && node.outputs.size() >= 5;
}

Ids WrittenInputs(const Node &node) {
  Ids positions;
  if (node.Is({"Adam", "AdamWeightDecay"})) positions = {0, 1, 2};
  if (node.op == "ApplyMomentum") positions = {0, 1};
  if (node.op == "SGD") positions = {0, 3, 5};
  if (node.op == "Assign") positions = {0};
  if (UsesBatchStatistics(node)) positions = {3, 4};
  Ids written;
  for (uint32_t position : positions) {
    if (position < node.inputs.size()) written.push_back(node.inputs[position]);
  }
  return written;
}

bool IsRepair(const Node &node) {
  const auto starts = [&](const char *prefix) { return node.name.rfind(prefix, 0) == 0; };
  return !node.inputs.empty() && (starts("Default/repair/") || starts("Gradients/repair/"));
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
  Require(graph.subgraphs <= 1, kMSStatusLiteNotSupport, "a graph with control flow cannot be tuned");
  train_nodes = eval_nodes = graph.Ancestors(eval_outputs, SortedBy(Propagate(graph, 0, OwnPhase)));
}

Roles::Roles(const Graph &graph, const std::vector<std::string> &loss_names) {
  Require(graph.subgraphs <= 1, kMSStatusLiteNotSupport, "a graph with control flow cannot be trained");
  train_nodes = SortedBy(Propagate(graph, 0, OwnPhase));
  const auto is_repair = [&](uint32_t id) { return IsRepair(graph.nodes[id]); };
  train_nodes.erase(std::remove_if(train_nodes.begin(), train_nodes.end(), is_repair), train_nodes.end());
  // Upstream lists outputs in the order in which a breadth-first walk meets them.
  const Ids by_depth = SortedBy(Propagate(graph, 1, [](const Node &) { return 0; }));
  std::vector<bool> is_output(graph.tensors.size());
  for (uint32_t id : graph.outputs) is_output[id] = true;
  for (uint32_t id : by_depth) {
    const Node &node = graph.nodes[id];
    const bool listed =
        std::any_of(node.outputs.begin(), node.outputs.end(), [&](uint32_t output) { return is_output[output]; });
    if (listed && !AsOptimizer(node) && node.op != "Assign") train_outputs.push_back(node.outputs[0]);
  }
  if (train_outputs.empty()) train_outputs = graph.outputs;
  eval_outputs = Predictions(graph, loss_names, by_depth);
  if (eval_outputs.empty()) eval_outputs = train_outputs;
  eval_nodes = graph.Ancestors(eval_outputs, train_nodes);
  Require(eval_nodes.size() < train_nodes.size(), kMSStatusLiteNotSupport,
          "this is an inference graph: it has no loss and no optimizer");
}

}  // namespace bridge

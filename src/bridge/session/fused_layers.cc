// Checks a recurrent layer's entry, and finds the nodes that are still needed once a kernel computes its outputs.
#include "session/fused_layers.h"

#include <climits>

namespace bridge {
namespace {

using namespace recurrent;

constexpr uint32_t kNeverRuns = -1;

Ids Joined(Ids first, const Ids &second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Whether the settings are valid, and the entry names the tensors that the kernel needs and none that it cannot give.
bool IsCovered(const Composite &layer) {
  const MSBridgeCell &cell = layer.cell;
  const auto has = [](const Ids &ids, size_t position) { return ids[position] != kNoTensor; };
  if (cell.kind == kMSBridgeLstm) {
    const int gates[] = {0, 1, 2, 3};
    if (!std::is_permutation(std::begin(gates), std::end(gates), cell.gate_positions)) return false;
  } else {
    if (cell.kind != kMSBridgeRnn && cell.kind != kMSBridgeGru) return false;
    const bool has_cell_state = has(layer.operands, kCellState) || has(layer.results, kLastCellState) ||
                                has(layer.result_gradients, kLastCellState);
    if (has_cell_state) return false;
  }
  for (size_t position = 0; position < layer.operands.size(); ++position) {
    const bool may_have_gradient = has(layer.operands, position) && position < kMask;
    if (has(layer.operand_gradients, position) && !may_have_gradient) return false;
  }
  return has(layer.operands, kX) && has(layer.operands, kInputWeights) && has(layer.operands, kStateWeights) &&
         !Present(layer.results).empty();
}

}  // namespace

bool FusedPass::TryInferShapes(Values &values) const {
  const Shape x = ShapeOf(values[layer->operands[kX]]), weights = ShapeOf(values[layer->operands[kStateWeights]]);
  if (x.size() != 3 || weights.size() != 2) return false;
  const int steps = x[0], batch = x[1], features = x[2], width = weights[0], units = weights[1];
  const bool has_sizes = std::min({steps, batch, features, units}) > 0 && width == int64_t{layer->cell.kind} * units;
  if (!has_sizes || 1.0 * steps * batch * units > INT_MAX / sizeof(float)) return false;

  const Shape state{batch, units};
  const std::vector<Shape> operands{x,     {width, features}, weights, {width}, {width}, state,
                                    state, {steps, batch},    state};
  const std::vector<Shape> results{{steps, batch, units}, state, state};
  const auto have_shapes = [&](const Ids &ids, const std::vector<Shape> &shapes) {
    return std::equal(ids.begin(), ids.end(), shapes.begin(), [&](uint32_t id, const Shape &shape) {
      return id == kNoTensor || (values[id].type == kFloat32 && !values.IsDynamic(id) && ShapeOf(values[id]) == shape);
    });
  };
  if (!have_shapes(layer->operands, operands)) return false;
  if (is_backward && !have_shapes(layer->result_gradients, results)) return false;

  const Ids &ids = is_backward ? layer->operand_gradients : layer->results;
  const std::vector<Shape> &shapes = is_backward ? operands : results;
  for (size_t position = 0; position < ids.size(); ++position) {
    if (ids[position] != kNoTensor) values.SetFloatShape(ids[position], shapes[position]);
  }
  return have_shapes(ids, shapes);  // One of them may be dynamic.
}

FusedLayers::FusedLayers(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites)
    : graph_(graph), roles_(roles) {
  Ids positions(graph.nodes.size(), kNeverRuns);
  for (size_t position = 0; position < roles.train_nodes.size(); ++position)
    positions[roles.train_nodes[position]] = position;
  for (const Composite &composite : composites) {
    if (composite.kind == kMSBridgeRecurrent && IsCovered(composite)) TryAdd(composite, positions);
  }
  ListNodes();
}

// Adds the layer's passes, if each can run where its first output is computed. `positions` has each node's turn.
void FusedLayers::TryAdd(const Composite &layer, const Ids &positions) {
  const Ids operands = Present(layer.operands);
  std::vector<FusedPass> passes{{&layer, /*is_backward=*/false, operands, Present(layer.results)}};
  if (const Ids gradients = Present(layer.operand_gradients); !gradients.empty())
    passes.push_back({&layer, /*is_backward=*/true, Joined(operands, Present(layer.result_gradients)), gradients});

  std::map<uint32_t, FusedPass> added;
  for (FusedPass &pass : passes) {
    uint32_t first = kNeverRuns;
    for (uint32_t id : pass.outputs) {
      const int producer = graph_.tensors[id].producer;
      if (producer == kNoProducer || positions[producer] == kNeverRuns) return;
      const Node &node = graph_.nodes[producer];
      if (node.outputs.size() != 1 || !WrittenInputs(node).empty() || passes_.count(producer)) return;
      first = std::min(first, positions[producer]);
    }
    pass.node = roles_.train_nodes[first];
    // The backward pass reads what the forward pass has left, so it depends on an output of that.
    if (pass.is_backward) pass.inputs.push_back(graph_.nodes[passes[0].node].outputs[0]);
    for (uint32_t id : pass.inputs) {
      const int producer = graph_.tensors[id].producer;
      if (producer != kNoProducer && positions[producer] >= first) return;
    }
    for (uint32_t id : pass.outputs) {
      const bool is_new = added.emplace(graph_.tensors[id].producer, pass).second;
      if (!is_new) return;
    }
  }
  passes_.merge(added);
}

void FusedLayers::Drop(const Composite *layer) {
  for (auto entry = passes_.begin(); entry != passes_.end();)
    entry = entry->second.layer == layer ? passes_.erase(entry) : std::next(entry);
  ListNodes();
}

const FusedPass *FusedLayers::PassOf(uint32_t node) const {
  const auto entry = passes_.find(node);
  return entry == passes_.end() ? nullptr : &entry->second;
}

// Returns the nodes that `must_run` marks, and those that they and the `wanted` tensors depend on.
Ids FusedLayers::NeededNodes(const std::vector<bool> &must_run, const Ids &wanted) const {
  std::vector<bool> is_needed(graph_.tensors.size());
  for (uint32_t id : wanted) is_needed[id] = true;
  Ids reversed;
  for (auto id = roles_.train_nodes.rbegin(); id != roles_.train_nodes.rend(); ++id) {
    const FusedPass *pass = PassOf(*id);
    if (pass && pass->node != *id) continue;
    const Node &node = graph_.nodes[*id];
    const Ids &outputs = pass ? pass->outputs : node.outputs;
    const bool is_read =
        std::any_of(outputs.begin(), outputs.end(), [&](uint32_t output) { return is_needed[output]; });
    if (!is_read && !must_run[*id]) continue;
    for (uint32_t input : pass ? pass->inputs : node.inputs) is_needed[input] = true;
    reversed.push_back(*id);
  }
  return {reversed.rbegin(), reversed.rend()};
}

void FusedLayers::ListNodes() {
  // In training, a node runs for its own sake if it changes a constant, or if no node reads its outputs.
  std::vector<bool> is_read(graph_.tensors.size()), must_run(graph_.nodes.size());
  for (uint32_t id : roles_.train_nodes) {
    for (uint32_t input : graph_.nodes[id].inputs) is_read[input] = true;
  }
  for (uint32_t id : roles_.train_nodes) {
    const Node &node = graph_.nodes[id];
    const bool is_last =
        std::none_of(node.outputs.begin(), node.outputs.end(), [&](uint32_t output) { return is_read[output]; });
    const FusedPass *pass = PassOf(id);
    if (is_last || !WrittenInputs(node).empty()) must_run[pass ? pass->node : id] = true;
  }
  train_nodes_ = NeededNodes(must_run, Joined(roles_.train_outputs, roles_.eval_outputs));
  eval_nodes_ = NeededNodes(std::vector<bool>(graph_.nodes.size()), roles_.eval_outputs);

  std::vector<bool> has_kernel(graph_.nodes.size());
  for (uint32_t id : train_nodes_) has_kernel[id] = !PassOf(id);
  skipped_nodes_.clear();
  for (uint32_t id : roles_.train_nodes) {
    if (!has_kernel[id]) skipped_nodes_.push_back(id);
  }
}

}  // namespace bridge

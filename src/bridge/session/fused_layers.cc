// Checks a recurrent layer's entry, and finds the nodes that are still needed once a kernel computes its outputs.
#include "session/fused_layers.h"

#include <climits>

namespace bridge {
namespace {

using namespace recurrent;

constexpr uint32_t kNeverRuns = -1;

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
    const uint32_t id = ids[position];
    if (id == kNoTensor) continue;
    values.Create({id});
    values[id].type = kFloat32;
    SetShape(values[id], shapes[position]);
    values.GrowToFit(id);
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
  if (const Ids gradients = Present(layer.operand_gradients); !gradients.empty()) {
    passes.push_back({&layer, /*is_backward=*/true, operands, gradients});
    Append(passes.back().inputs, Present(layer.result_gradients));
  }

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

void FusedLayers::ListNodes() {
  const auto edges_of = [&](uint32_t id) {
    const FusedPass *pass = PassOf(id);
    return pass ? std::tie(pass->inputs, pass->outputs) : std::tie(graph_.nodes[id].inputs, graph_.nodes[id].outputs);
  };
  const Ids candidates = Filter(roles_.train_nodes, [&](uint32_t id) { return !PassOf(id) || PassOf(id)->node == id; });
  eval_nodes_ = NeededNodes(candidates, roles_.eval_outputs, graph_.tensors.size(), edges_of);

  // In training, a node also runs for its own sake if it changes a constant, or if no node reads its outputs.
  std::vector<bool> is_read(graph_.tensors.size());
  for (uint32_t id : roles_.train_nodes) {
    for (uint32_t input : graph_.nodes[id].inputs) is_read[input] = true;
  }
  Ids wanted = roles_.train_outputs;
  Append(wanted, roles_.eval_outputs);
  for (uint32_t id : roles_.train_nodes) {
    const Node &node = graph_.nodes[id];
    const bool has_reader = AnyOf(node.outputs, [&](uint32_t output) { return bool{is_read[output]}; });
    if (!has_reader || !WrittenInputs(node).empty()) Append(wanted, node.outputs);
  }
  train_nodes_ = NeededNodes(candidates, wanted, graph_.tensors.size(), edges_of);

  std::vector<bool> has_kernel(graph_.nodes.size());
  for (uint32_t id : train_nodes_) has_kernel[id] = !PassOf(id);
  skipped_nodes_ = Filter(roles_.train_nodes, [&](uint32_t id) { return !has_kernel[id]; });
}

}  // namespace bridge

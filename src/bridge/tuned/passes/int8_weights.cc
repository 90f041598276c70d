// Lets the readers of an int8 weight bypass the nodes with which a file dequantizes it.
#include "tuned/passes/int8_weights.h"

#include <map>

#include "tuned/passes/queries.h"

namespace bridge {
namespace {

struct Int8Weight {
  uint32_t id;    // The int8 tensor.
  uint32_t node;  // The node that multiplies it by its scales.
  Int8Scales scales;
};

// Returns the weight if the composite is one, with types and shapes that our kernels cover.
std::optional<Int8Weight> AsInt8Weight(const Graph &graph, const Values &values, const Composite &composite) {
  const uint32_t weight = composite.operands[0], scales = composite.operands[1], result = composite.results[0];
  if (composite.kind != kMSBridgeInt8Weight || Contains({weight, scales, result}, kNoTensor)) return std::nullopt;
  const int node = graph.tensors[result].producer;
  if (node == kNoProducer || !values.IsFrozen(weight) || values[weight].type != kMSDataTypeNumberTypeInt8)
    return std::nullopt;
  if (!values.IsFrozen(scales) || values[scales].type != kFloat32) return std::nullopt;
  const Shape dims = ShapeOf(values[weight]), scale_dims = ShapeOf(values[scales]);
  if (dims.size() < 2 || dims.size() != scale_dims.size() || dims != ShapeOf(values[result])) return std::nullopt;
  const bool per_row = scale_dims[0] == dims[0] && values[scales].ElementsNum() == dims[0];
  const bool per_column = dims.size() == 2 && scale_dims == Shape{1, dims[1]};
  if (!per_row && !per_column) return std::nullopt;
  return Int8Weight{weight, static_cast<uint32_t>(node), {scales, per_row, composite.is_dense}};
}

// Whether the step gathers whole rows of its first input, as an embedding does.
bool IsRowLookup(const Step &step, const Values &values) {
  return step.kind == StepKind::kLibrary && step.label == "Gather" && step.inputs.size() == 3 &&
         IntegersOf(values, step.inputs[2]) == Shape{0} && values[step.inputs[1]].type == kInt32 &&
         !values.IsDynamic(step.outputs[0]);
}

}  // namespace

void UseInt8Weights(const Graph &graph, const std::vector<Composite> &composites, Values &values, Steps &steps) {
  std::map<uint32_t, Int8Weight> weights;  // The key is the dequantized tensor.
  for (const Composite &composite : composites) {
    if (const auto weight = AsInt8Weight(graph, values, composite)) weights.emplace(composite.results[0], *weight);
  }
  if (weights.empty()) return;
  Steps result;
  for (Step &step : steps) {
    const bool is_lookup = IsRowLookup(step, values);
    const size_t position = is_lookup ? 0 : 1;
    if (step.inputs.size() >= 2 && weights.count(step.inputs[position])) {
      const Int8Weight weight = weights.at(step.inputs[position]);
      if (is_lookup) {
        step.kind = StepKind::kDequantize;
        step.inputs = {weight.id, step.inputs[1]};
        step.scales = weight.scales;
      } else if (step.kind == StepKind::kMatmul && values[weight.id].rank == 2) {
        step.inputs[1] = weight.id;
        step.scales = weight.scales;
      } else if (step.kind == StepKind::kConvolution || step.kind == StepKind::kInputGradient) {
        step.inputs[1] = values.Add(ShapeOf(values[weight.id]));
        result.push_back({StepKind::kDequantize, weight.node, {weight.id}, {step.inputs[1]}, "Decode"});
        result.back().scales = weight.scales;
      }
    }
    result.push_back(std::move(step));
  }
  steps = std::move(result);
}

}  // namespace bridge

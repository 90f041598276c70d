// Recognises the nodes with which a file dequantizes a weight, and lets the weight's readers bypass them.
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

// A file dequantizes a weight by a cast with the scale 1 and then a multiplication by the scales. If `multiply` is such
// a multiplication, this returns the weight.
std::optional<Int8Weight> MatchInt8Weight(const Graph &graph, const Values &values, const Node &multiply) {
  if (multiply.op != "MulFusion" || multiply.inputs.size() != 2 ||
      multiply.attributes[attr::MulFusion::activation_type])
    return std::nullopt;
  const int cast = graph.tensors[multiply.inputs[0]].producer;
  if (cast == kNoProducer || graph.nodes[cast].op != "QuantDTypeCast") return std::nullopt;
  const uint32_t weight = graph.nodes[cast].inputs[0], scales = multiply.inputs[1];
  if (!values.IsFrozen(weight) || values[weight].type != kMSDataTypeNumberTypeInt8 ||
      !graph.tensors[weight].HasUnitScale())
    return std::nullopt;
  if (!values.IsFrozen(scales) || values[scales].type != kFloat32) return std::nullopt;
  const Shape dims = ShapeOf(values[weight]), scale_dims = ShapeOf(values[scales]);
  if (dims.size() < 2 || dims.size() != scale_dims.size() || dims != ShapeOf(values[multiply.outputs[0]]))
    return std::nullopt;
  const bool per_row = scale_dims[0] == dims[0] && values[scales].ElementsNum() == dims[0];
  const bool per_column = dims.size() == 2 && scale_dims == Shape{1, dims[1]};
  if (!per_row && !per_column) return std::nullopt;
  const bool dense = graph.tensors[scales].name.find("/dense_scales") != std::string::npos;
  const uint32_t node = graph.tensors[multiply.outputs[0]].producer;
  return Int8Weight{weight, node, {scales, per_row, dense}};
}

// Whether the step gathers whole rows of its first input, as an embedding does.
bool IsRowLookup(const Step &step, const Values &values) {
  return step.kind == StepKind::kLibrary && step.label == "Gather" && step.inputs.size() == 3 &&
         IntegersOf(values, step.inputs[2]) == Shape{0} && values[step.inputs[1]].type == kInt32 &&
         !values.IsDynamic(step.outputs[0]);
}

}  // namespace

void UseInt8Weights(const Graph &graph, Values &values, Steps &steps) {
  std::map<uint32_t, Int8Weight> weights;  // The key is the dequantized tensor.
  for (const Node &node : graph.nodes) {
    if (const auto weight = MatchInt8Weight(graph, values, node)) weights.emplace(node.outputs[0], *weight);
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

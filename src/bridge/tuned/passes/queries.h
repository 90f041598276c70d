// Small questions about tensors, nodes and steps that several passes ask.
#pragma once

#include "session/roles.h"
#include "tuned/step.h"

namespace bridge {

constexpr int8_t kReduceMean = 0, kReduceSum = 4;  // These are values of the file format's reduce mode.

// Returns nothing for an activation type that is no clamp.
inline std::optional<Clamp> ClampOf(int8_t type) {
  if (type == kFileRelu) return kRelu;
  if (type == kFileRelu6) return kRelu6;
  return type == kNoActivation ? std::optional(kNoClamp) : std::nullopt;
}

// Whether each of the tensors has a shape that is known before the run, and is not empty.
inline bool HaveStaticSizes(const Values &values, const Ids &ids) {
  return AllOf(ids, [&](uint32_t id) { return !values.IsDynamic(id) && values[id].ElementsNum() != 0; });
}

// Returns the elements of a node's input, or an empty list if it is missing or no constant int32 tensor.
inline Shape IntegerInput(const Values &values, const Node &node, size_t position) {
  if (position >= node.inputs.size()) return {};
  const lite::Tensor &tensor = values[node.inputs[position]];
  if (tensor.type != kInt32 || !tensor.data || !IsConstant(tensor)) return {};
  const int *numbers = static_cast<const int *>(tensor.data);
  return Shape(numbers, numbers + tensor.ElementsNum());
}

// Whether the step overwrites an input, as an optimizer or a batch norm in training mode does.
inline bool ChangesState(const Graph &graph, const Step &step) {
  const bool runs_whole_node = step.kind == StepKind::kLibrary || step.kind == StepKind::kBatchMoments;
  return runs_whole_node && !WrittenInputs(graph.nodes[step.node]).empty();
}

// Whether the step is known to compute its outputs from its inputs alone, with no state and no randomness.
inline bool IsPure(const Step &step, const Node &node) {
  if (step.kind != StepKind::kLibrary) return step.kind != StepKind::kBatchMoments;
  return node.Broadcasts() ||
         node.Is({"Abs", "Activation", "BiasAdd", "Cast", "Clip", "Cos", "Erf", "ExpFusion", "Floor", "Log", "Neg"}) ||
         node.Is({"PowFusion", "PReLUFusion", "Reciprocal", "Rsqrt", "Sin", "Sqrt", "Square", "Where"}) ||
         node.Is({"Concat", "Gather", "PadFusion", "SliceFusion", "Split", "StridedSlice", "TileFusion"}) ||
         node.Is({"Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "MatMulFusion", "Transpose", "Resize"}) ||
         node.Is({"AvgPoolFusion", "MaxPoolFusion", "ReduceFusion", "Softmax"}) ||
         node.Is({"InstanceNorm", "LayerNormFusion", "ScaleFusion"});
}

// Returns the inputs that the step overwrites. That includes an optimizer's gradient, to which SGD adds its decay.
inline Ids OverwrittenInputs(const Graph &graph, const Step &step) {
  if (!ChangesState(graph, step)) return {};
  const Node &node = graph.nodes[step.node];
  Ids ids = WrittenInputs(node);
  if (const auto optimizer = AsOptimizer(node)) ids.push_back(node.inputs[optimizer->gradient]);
  return ids;
}

}  // namespace bridge

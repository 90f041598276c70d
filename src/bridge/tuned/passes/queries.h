// Small questions about tensors, nodes and steps that several passes ask.
#pragma once

#include "session/roles.h"
#include "tuned/step.h"

namespace bridge {

// These are values of the file format's enumerations.
constexpr int8_t kReduceMean = 0, kReduceSum = 4;
enum FileActivation : int8_t {
  kFileSigmoid = 2,
  kFileLeakyRelu = 5,
  kFileTanh = 10,
  kFileHardSwish = 12,
  kFileHardSigmoid = 13,
  kFileHardTanh = 16,
  kFileGelu = 19
};

template <class Items, class Predicate>
bool AllOf(const Items &items, Predicate predicate) {
  return std::all_of(items.begin(), items.end(), predicate);
}

// Whether each of the tensors has a shape that is known before the run, and is not empty.
inline bool HaveStaticSizes(const Values &values, const Ids &ids) {
  return AllOf(ids, [&](uint32_t id) { return !values.IsDynamic(id) && values[id].ElementsNum() != 0; });
}

// Returns the elements of a constant int32 tensor, or nothing for any other tensor.
inline std::optional<Shape> IntegersOf(const Values &values, uint32_t id) {
  const lite::Tensor &tensor = values[id];
  if (tensor.type != kInt32 || !tensor.data || tensor.category > lite::kConstScalar) return std::nullopt;
  const int *numbers = static_cast<const int *>(tensor.data);
  return Shape(numbers, numbers + tensor.ElementsNum());
}

// Returns the elements of a node's input, or an empty list if it is missing or no constant int32 tensor.
inline Shape IntegerInput(const Values &values, const Node &node, size_t position) {
  if (position >= node.inputs.size()) return {};
  return IntegersOf(values, node.inputs[position]).value_or(Shape{});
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

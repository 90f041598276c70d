// Decides which weights get a packing step of their own, and which steps depend on constants alone. To pack a weight
// is to copy it into the layout that its kernel reads. The weight is a step's second input: b, in the product a * b.
#include "tuned/passes/packing.h"

#include <map>

#include "tuned/passes/axes.h"
#include "tuned/passes/queries.h"
#include "tuned/tasks.h"

namespace bridge {
namespace {

constexpr size_t kManyReaders = 4, kManyRows = 256;
// Limits on a packed copy, in floats: if it is made only because a matmul has many rows, and in any case.
constexpr size_t kMaxFloatsForManyRows = 1 << 20, kMaxPackedFloats = 1 << 28;

// Tracks which tensors stay the same between runs of an evaluation plan. Weights that train count too, since a change
// invalidates what was precomputed. Borrowed weights do not count, because no plan may keep a copy of them.
class ConstantTracer {
 public:
  ConstantTracer(const Graph &graph, const Values &values)
      : graph_(graph), values_(values), is_constant_(values.size()) {
    for (size_t id = 0; id < values.size(); ++id)
      is_constant_[id] = (values.IsFrozen(id) || values.IsWritten(id)) && !values.IsBorrowed(id);
  }

  bool IsConstant(uint32_t id) const { return is_constant_[id]; }

  // Returns whether the step's outputs are constants. Call it for each step, in run order. Steps that read int8 weights
  // are excluded, so that their floats are never kept.
  bool Trace(const Step &step) {
    const bool is_pure = step.kind == StepKind::kPack || IsPure(step, graph_.nodes[step.node]);
    const bool constant = is_pure && !step.scales && AllOf(step.inputs, [&](uint32_t id) { return IsConstant(id); }) &&
                          AllOf(step.outputs, [&](uint32_t id) { return values_.IsTemporary(id); });
    for (uint32_t id : step.outputs) is_constant_[id] = constant;
    return constant;
  }

 private:
  const Graph &graph_;
  const Values &values_;
  std::vector<bool> is_constant_;
};

// A matmul's b, and whether it is read transposed. Matmuls with the same key can share one packed copy.
using WeightKey = std::pair<uint32_t, bool>;
WeightKey KeyOf(const Step &step) { return {step.inputs[1], step.matmul.b.transposed}; }

// `can_precompute` says whether the packing step would run once for many runs, see TakeConstantSteps.
bool ShouldPackMatrix(const Step &step, const Values &values, size_t readers, bool can_precompute) {
  const size_t size = PackedFloats(step, values);
  if (size > kMaxPackedFloats) return false;
  if (readers >= kManyReaders) return true;
  if (step.matmul.rows * step.matmul.count < kManyRows) return can_precompute;
  // With a transposed a, the kernel may prefer to swap the operands, which it cannot do once b is packed.
  return size <= kMaxFloatsForManyRows && !step.matmul.a.transposed;
}

// Frozen filters need no step, because TaskContext keeps them packed.
bool ShouldPackFilters(const Step &step, const Values &values, bool can_precompute) {
  return can_precompute && !HasFrozenFilters(step, values) && PackedFloats(step, values) <= kMaxPackedFloats;
}

// Appends a step that packs the weight of `reader`, and returns the packed tensor.
uint32_t AppendPackStep(const Step &reader, Values &values, Steps &steps) {
  Step &pack = steps.emplace_back(reader);
  pack.kind = StepKind::kPack;
  pack.label += "(packing)";
  pack.inputs = {reader.inputs[1]};
  // The last input holds the scales of the folded batch norm, which packing multiplies into the filters.
  if (reader.has_norm) pack.inputs.push_back(reader.inputs.back());
  pack.outputs = {values.Add({static_cast<int>(PackedFloats(reader, values))})};
  return pack.outputs[0];
}

}  // namespace

void AddPackSteps(const Graph &graph, Values &values, Mode mode, Steps &steps) {
  std::map<WeightKey, size_t> readers;
  for (const Step &step : steps) {
    if (step.kind == StepKind::kMatmul) ++readers[KeyOf(step)];
  }
  ConstantTracer constants(graph, values);
  const auto can_precompute = [&](const Step &step) {
    return mode == Mode::kEvaluation && constants.IsConstant(step.inputs[1]) &&
           (!step.has_norm || constants.IsConstant(step.inputs.back()));
  };
  std::map<WeightKey, uint32_t> packed_matrices;
  Steps result;
  for (Step &step : steps) {
    constants.Trace(step);
    const bool has_one_float_b = step.kind == StepKind::kMatmul && step.matmul.b.count == 1 && !step.scales;
    if (has_one_float_b && ShouldPackMatrix(step, values, readers[KeyOf(step)], can_precompute(step))) {
      const WeightKey key = KeyOf(step);
      if (!packed_matrices.count(key)) packed_matrices[key] = AppendPackStep(step, values, result);
      step.inputs[1] = packed_matrices[key];
      step.packed = true;
    } else if (step.kind == StepKind::kConvolution && ShouldPackFilters(step, values, can_precompute(step))) {
      step.inputs[1] = AppendPackStep(step, values, result);
      step.packed = true;
    }
    result.push_back(std::move(step));
  }
  steps = std::move(result);
}

Steps TakeConstantSteps(const Graph &graph, const Values &values, Steps &steps) {
  ConstantTracer constants(graph, values);
  Steps constant_steps, rest;
  for (Step &step : steps) {
    Steps &destination = constants.Trace(step) ? constant_steps : rest;
    destination.push_back(std::move(step));
  }
  steps = std::move(rest);
  return constant_steps;
}

}  // namespace bridge

// Decides which weights get a packing step of their own, and which steps depend on constants alone. To pack a weight
// is to copy it into the layout that its kernel reads. The weight is a step's second input: b, in the product a * b.
#include <utility>

#include "tuned/passes/passes.h"
#include "tuned/tasks.h"

namespace bridge {
namespace {

// Returns whether each tensor stays the same between runs, which none does in training. In evaluation, weights that
// train do too, since a change invalidates what was precomputed. Borrowed and int8 weights count as changing, because
// no plan may keep a copy of them, or their floats.
std::vector<bool> FindConstants(const Program &program) {
  const Values &values = program.values;
  std::vector<bool> is_constant(values.size());
  if (program.mode == kTraining) return is_constant;
  for (size_t id = 0; id < values.size(); ++id)
    is_constant[id] = (values.IsFrozen(id) || values.IsWritten(id)) && !values.IsBorrowed(id);
  for (const Step &step : program.steps) {
    const bool computes_constants = AllOf(step.inputs, [&](uint32_t id) { return is_constant[id]; }) &&
                                    AllOf(step.outputs, [&](uint32_t id) { return values.IsTemporary(id); }) &&
                                    !step.scales && IsPure(step, program.graph.nodes[step.node]);
    for (uint32_t id : step.outputs) is_constant[id] = computes_constants;
  }
  return is_constant;
}

// Packing pays for a matrix that many matmuls read, such as a recurrent layer's, for a small one that meets many rows,
// and for a constant, which is packed once for many runs. TaskContext keeps frozen filters packed without a step.
bool ShouldPack(const Step &step, const Values &values, size_t readers, const std::vector<bool> &constants) {
  constexpr size_t kManyReaders = 4, kManyRows = 256, kMaxFloatsForManyRows = 1 << 20, kMaxFloats = 1 << 28;
  const bool is_constant = constants[step.inputs[1]] && (!step.has_norm || constants[step.inputs.back()]);
  if (step.kind == StepKind::kConvolution)
    return is_constant && !HasFrozenFilters(step, values) && PackedFloats(step, values) <= kMaxFloats;
  if (step.matmul.b.count != 1 || step.scales || PackedFloats(step, values) > kMaxFloats) return false;
  if (readers >= kManyReaders) return true;
  if (step.matmul.rows * step.matmul.count < kManyRows) return is_constant;
  // With a transposed a, the kernel may prefer to swap the operands, which it cannot do once b is packed.
  return PackedFloats(step, values) <= kMaxFloatsForManyRows && !step.matmul.a.transposed;
}

Step PackStep(Step step, Values &values) {
  step.outputs = {values.Add({static_cast<int>(PackedFloats(step, values))})};
  step.kind = StepKind::kPack;
  step.label += "(packing)";
  // The last input holds the scales of the folded batch norm, which packing multiplies into the filters.
  step.inputs = step.has_norm ? Ids{step.inputs[1], step.inputs.back()} : Ids{step.inputs[1]};
  return step;
}

}  // namespace

void AddPackSteps(Program &program) {
  // Matmuls share a packed copy if they have the same b, and agree on whether it is transposed.
  const auto key_of = [](const Step &step) { return std::pair(step.inputs[1], step.matmul.b.transposed); };
  std::map<std::pair<uint32_t, bool>, uint32_t> readers, packed_matrices;
  for (const Step &step : program.steps) {
    if (step.kind == StepKind::kMatmul) ++readers[key_of(step)];
  }
  const std::vector<bool> is_constant = FindConstants(program);
  for (Step &step : std::exchange(program.steps, {})) {
    const bool is_matmul = step.kind == StepKind::kMatmul, is_layer = is_matmul || step.kind == StepKind::kConvolution;
    if (is_layer && ShouldPack(step, program.values, readers[key_of(step)], is_constant)) {
      const bool is_shared = is_matmul && packed_matrices.count(key_of(step));
      if (!is_shared) program.steps.push_back(PackStep(step, program.values));
      const uint32_t packed = is_shared ? packed_matrices[key_of(step)] : program.steps.back().outputs[0];
      if (is_matmul) packed_matrices[key_of(step)] = packed;
      step.inputs[1] = packed;
      step.packed = true;
    }
    program.steps.push_back(std::move(step));
  }
}

Steps TakeConstantSteps(Program &program) {
  const std::vector<bool> is_constant = FindConstants(program);
  Steps constant_steps;
  for (Step &step : std::exchange(program.steps, {})) {
    Steps &destination = is_constant[step.outputs[0]] ? constant_steps : program.steps;
    destination.push_back(std::move(step));
  }
  return constant_steps;
}

}  // namespace bridge

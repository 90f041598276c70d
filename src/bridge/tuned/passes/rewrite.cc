// Local rewrites. Each replaces one step in place, and leaves the steps that fed it behind for DropUnused.
#include "tuned/passes/passes.h"

namespace bridge {
namespace {

using Kind = StepKind;

// Returns the step that computes the tensor if that is read just once, and otherwise null.
const Step *ExclusiveWriter(const Usage &usage, uint32_t id) {
  return usage.read_counts[id] == 1 ? usage.writers[id] : nullptr;
}

// Turns a transpose that undoes the one before it into a view of the original.
void CancelTransposes(const Program &program, const Usage &usage, Step &step) {
  const Step *first = step.kind == Kind::kTranspose ? usage.writers[step.inputs[0]] : nullptr;
  if (!first || first->kind != Kind::kTranspose || !program.values.IsTemporary(step.outputs[0])) return;
  const Shape first_order = IntegerInput(program.values, program.graph.nodes[first->node], 1);
  Shape order = IntegerInput(program.values, program.graph.nodes[step.node], 1);
  for (int &axis : order) axis = first_order[axis];
  if (!std::is_sorted(order.begin(), order.end())) return;
  step.kind = Kind::kView;
  step.inputs = first->inputs;
}

// Lets a clamp's gradient read the clamp's output, which shows where it clamped. The input can then be fused away.
void ReadClampedOutputs(Program &program) {
  std::vector<const Step *> clamp_of(program.values.size());
  for (Step &step : program.steps) {
    if (step.kind == Kind::kClamp) clamp_of[step.inputs[0]] = &step;
    const Step *clamp = step.kind == Kind::kClampGradient ? clamp_of[step.inputs[1]] : nullptr;
    if (!clamp || clamp->clamp != step.clamp) continue;
    step.inputs[1] = clamp->outputs[0];
    step.reads_clamped = true;
  }
}

// Fuses a bias, a batch norm or a clamp with the step before it, in the later position, where all inputs are ready.
void FuseIntoLayer(const Program &program, const Usage &usage, Step &step) {
  const Step *writer = step.kind == Kind::kLibrary ? nullptr : ExclusiveWriter(usage, step.inputs[0]);
  if (!writer || writer->clamp != kNoClamp) return;
  const bool is_layer = writer->kind == Kind::kConvolution || writer->kind == Kind::kMatmul;
  const bool adds = writer->kind == Kind::kBias || writer->kind == Kind::kScaleAndShift || writer->kind == Kind::kAdd;
  Step fused = *writer;
  if (step.kind == Kind::kBias && is_layer && !writer->has_bias && !writer->has_norm) {
    fused.has_bias = true;
  } else if (step.kind == Kind::kScaleAndShift && writer->kind == Kind::kConvolution && !writer->has_norm) {
    const Step &moments = *usage.writers[step.inputs[1]];
    fused.has_norm = true;
    fused.norm_changes = !AllOf(moments.inputs, [&](uint32_t id) { return program.values.IsFrozen(id); });
    if (moments.kind != Kind::kFixedMoments || (fused.norm_changes && program.mode == kTraining)) return;
  } else if (step.kind != Kind::kClamp || !(is_layer || adds)) {
    return;
  }
  fused.inputs.insert(fused.inputs.end(), step.inputs.begin() + 1, step.inputs.end());
  fused.outputs = step.outputs;
  fused.label += "+" + step.label;
  fused.clamp = step.clamp;
  step = fused;
}

// Fuses the gradient of a clamp into that of the batch norm before it. The kernel finds out where the clamp acted by
// applying the batch norm's coefficients again.
void FuseNormGradient(const Program &, const Usage &usage, Step &step) {
  const Step *gate = step.kind == Kind::kNormGradient ? ExclusiveWriter(usage, step.inputs[0]) : nullptr;
  if (!gate || gate->kind != Kind::kClampGradient || (gate->clamp == kRelu6 && !gate->reads_clamped)) return;
  const Step *norm = usage.writers[gate->inputs[1]];
  if (!norm || norm->kind != Kind::kScaleAndShift || norm->clamp != gate->clamp) return;
  if (norm->inputs[0] != step.inputs[1]) return;
  step.inputs[0] = gate->inputs[0];
  step.inputs.push_back(norm->inputs[1]);
  step.clamp = gate->clamp;
  step.label = gate->label + "+" + step.label;
}

}  // namespace

void Rewrite(Program &program) {
  const auto apply = [&](auto rewrite) {
    DropUnused(program);
    const Usage usage(program);
    for (Step &step : program.steps) rewrite(program, usage, step);
  };
  apply(CancelTransposes);
  ReadClampedOutputs(program);
  apply(FuseIntoLayer);
  apply(FuseNormGradient);
  DropUnused(program);
}

}  // namespace bridge

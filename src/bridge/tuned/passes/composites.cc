// Checks each composite against the present shapes, and puts its steps in place. The steps that it makes unnecessary
// are left for DropUnused. Recurrent layers are not here: `Lower` makes their steps.
#include <map>
#include <utility>

#include "tuned/passes/passes.h"

namespace bridge {
namespace {

bool AreAlike(const lite::Tensor &a, const lite::Tensor &b) { return a.type == b.type && ShapeOf(a) == ShapeOf(b); }

// Returns the step that computes `result`, if another that reads `inputs` could take its place. Otherwise null.
Step *Replaceable(const Values &values, const Usage &usage, uint32_t result, const Ids &inputs) {
  Step *step = result == kNoTensor || Contains(inputs, kNoTensor) ? nullptr : usage.writers[result];
  if (!step || step->outputs.size() != 1 || values[result].type != kFloat32) return nullptr;
  const auto is_ready = [&](uint32_t id) {
    return usage.writers[id] ? usage.writers[id] < step : !values.IsTemporary(id);
  };
  const bool fits = AllOf(inputs, is_ready) && HaveStaticSizes(values, inputs) && HaveStaticSizes(values, {result});
  return fits ? step : nullptr;
}

// The library's tanh is inaccurate, so files compute it in six nodes. Its max pool cuts off at the largest finite
// floats, so files scale around it. Our kernels need neither.
void SkipWorkaround(const Composite &composite, const Values &values, const Usage &usage) {
  const uint32_t x = composite.operands[0], y = composite.results[0];
  Step *step = Replaceable(values, usage, y, {x});
  if (composite.kind == kMSBridgeTanh) {
    if (step && AreAlike(values[x], values[y])) *step = {StepKind::kTanh, step->node, {x}, {y}, "Tanh"};
    return;
  }
  const Step *pool = step;
  while (pool && pool->kind != StepKind::kMaxPool) {
    const Step *earlier = usage.writers[pool->inputs[0]];
    pool = earlier && earlier < pool ? earlier : nullptr;
  }
  if (!pool || !AreAlike(values[x], values[pool->inputs[0]]) || !AreAlike(values[y], values[pool->outputs[0]])) return;
  *step = *pool;
  step->inputs = {x};
  step->outputs = {y};
}

// The forward step also leaves the gradient of each sample's own loss, which the backward step only has to scale.
void UseCrossEntropy(const Composite &loss, const Values &values, const Usage &usage) {
  const uint32_t logits = loss.operands[0], labels = loss.operands[1], losses = loss.results[0];
  Step *forward = Replaceable(values, usage, losses, {logits, labels});
  if (!forward || values[logits].type != kFloat32 || values[logits].rank != 2) return;
  const auto is_per_sample = [&](uint32_t id, int type) {
    return values[id].type == type && values[id].ElementsNum() == values[logits].dims[0];
  };
  if (!is_per_sample(labels, kInt32) || !is_per_sample(losses, kFloat32)) return;
  *forward = {StepKind::kSampleLosses, forward->node, {logits, labels}, {losses}, "CrossEntropy"};

  const uint32_t factors = loss.result_gradients[0], gradient = loss.operand_gradients[0];
  Step *backward = Replaceable(values, usage, gradient, {factors, losses});
  if (!backward || !is_per_sample(factors, kFloat32) || !AreAlike(values[gradient], values[logits])) return;
  forward->outputs.push_back(gradient);
  *backward = {StepKind::kScaleSamples, backward->node, {gradient, factors}, {gradient}, "CrossEntropyGrad"};
}

// Returns the step that would dequantize an int8 weight, if our kernels cover its types and shapes.
std::optional<Step> Dequantization(const Composite &composite, const Values &values, const Usage &usage) {
  const uint32_t weight = composite.operands[0], scales = composite.operands[1], result = composite.results[0];
  const Step *step = Replaceable(values, usage, result, {weight, scales});
  if (!step || !values.IsFrozen(weight) || values[weight].type != kMSDataTypeNumberTypeInt8) return std::nullopt;
  const Shape dims = ShapeOf(values[weight]), scale_dims = ShapeOf(values[scales]);
  if (dims.size() < 2 || dims.size() != scale_dims.size() || dims != ShapeOf(values[result])) return std::nullopt;
  const bool per_row = scale_dims[0] == dims[0] && values[scales].ElementsNum() == dims[0];
  const bool per_column = dims.size() == 2 && scale_dims == Shape{1, dims[1]};
  if (!values.IsFrozen(scales) || values[scales].type != kFloat32 || !(per_row || per_column)) return std::nullopt;
  Step dequantize{StepKind::kDequantize, step->node, {weight}, {result}, "Decode"};
  dequantize.scales = {scales, per_row, composite.is_dense};
  return dequantize;
}

// Keeps int8 weights from ever being floats all at once. Matmuls and embedding look-ups read them directly, and a
// convolution's filters are dequantized just before it. `weights` has a Dequantization for each float weight.
void ReadInt8Weights(const std::map<uint32_t, Step> &weights, Program &program) {
  Values &values = program.values;
  for (Step &step : std::exchange(program.steps, {})) {
    const bool is_lookup = step.kind == StepKind::kLibrary && step.label == "Gather" && step.inputs.size() == 3 &&
                           IntegerInput(values, program.graph.nodes[step.node], 2) == Shape{0} &&
                           values[step.inputs[1]].type == kInt32 && !values.IsDynamic(step.outputs[0]);
    const size_t position = is_lookup ? 0 : 1;
    if (step.inputs.size() >= 2 && weights.count(step.inputs[position])) {
      Step dequantize = weights.at(step.inputs[position]);
      const uint32_t weight = dequantize.inputs[0];
      if (is_lookup || (step.kind == StepKind::kMatmul && values[weight].rank == 2)) {
        step.inputs[position] = weight;
        step.scales = dequantize.scales;
      } else if (step.kind == StepKind::kConvolution || step.kind == StepKind::kInputGradient) {
        dequantize.outputs[0] = step.inputs[1] = values.Add(ShapeOf(values[weight]));
        program.steps.push_back(dequantize);
      }
      if (is_lookup) step.kind = StepKind::kDequantize;
    }
    program.steps.push_back(std::move(step));
  }
}

}  // namespace

void UseComposites(const std::vector<Composite> &composites, Program &program) {
  const Values &values = program.values;
  const Usage usage(program);
  std::map<uint32_t, Step> weights;
  for (const Composite &composite : composites) {
    if (composite.kind == kMSBridgeTanh || composite.kind == kMSBridgeMaxPool) SkipWorkaround(composite, values, usage);
    if (composite.kind == kMSBridgeCrossEntropy) UseCrossEntropy(composite, values, usage);
    if (composite.kind != kMSBridgeInt8Weight) continue;
    if (const auto step = Dequantization(composite, values, usage)) weights.emplace(step->outputs[0], *step);
  }
  if (!weights.empty()) ReadInt8Weights(weights, program);
}

void OverwriteLogits(Program &program) {
  constexpr int kManyClasses = 1024;
  Steps &steps = program.steps;
  for (size_t index = 0; index < steps.size(); ++index) {
    Step &forward = steps[index];
    if (forward.kind != StepKind::kSampleLosses || forward.outputs.size() < 2) continue;
    const uint32_t logits = forward.inputs[0], gradient = forward.outputs[1];
    if (program.values[logits].dims[1] < kManyClasses || !program.values.IsTemporary(gradient)) continue;
    const Usage usage(program);
    const uint32_t owner = usage.owners[logits];
    const auto reads_logits = [&](const Step &step) {
      return step.kind != StepKind::kView && AnyOf(step.inputs, [&](uint32_t id) { return usage.owners[id] == owner; });
    };
    Step &backward = *usage.writers[gradient];
    const bool is_only_reader = std::count_if(steps.begin(), steps.end(), reads_logits) == 1;
    if (!usage.writers[owner] || backward.kind != StepKind::kScaleSamples || !is_only_reader) continue;
    // Both steps write to the logits, and the gradient's tensor becomes a view of them.
    forward.outputs[1] = backward.inputs[0] = backward.outputs[0] = owner;
    const Step view{StepKind::kView, backward.node, {owner}, {gradient}, "Reshape"};
    steps.insert(steps.begin() + (&backward - steps.data()) + 1, view);
  }
}

}  // namespace bridge

// Checks each small composite against the present shapes, and puts its step in place.
#include "tuned/passes/composites.h"

#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// Knows the step that computes each tensor.
class Writers {
 public:
  Writers(const Values &values, Steps &steps) : values_(values), writers_(values.size()) {
    for (Step &step : steps) {
      for (uint32_t id : step.outputs) writers_[id] = &step;
    }
  }

  // Returns null for a tensor that no step computes.
  Step *operator[](uint32_t id) const { return id == kNoTensor ? nullptr : writers_[id]; }

  // Returns the step that computes `result`, if another that reads `inputs` could take its place. Otherwise null.
  Step *Replaceable(uint32_t result, const Ids &inputs) const {
    Step *step = (*this)[result];
    if (!step || step->outputs.size() != 1 || values_[result].type != kFloat32 || Contains(inputs, kNoTensor))
      return nullptr;
    const auto is_ready = [&](uint32_t id) { return writers_[id] ? writers_[id] < step : !values_.IsTemporary(id); };
    const bool fits = AllOf(inputs, is_ready) && HaveStaticSizes(values_, inputs) && HaveStaticSizes(values_, {result});
    return fits ? step : nullptr;
  }

 private:
  const Values &values_;
  std::vector<Step *> writers_;
};

bool AreAlike(const lite::Tensor &a, const lite::Tensor &b) { return a.type == b.type && ShapeOf(a) == ShapeOf(b); }

// The library's tanh is inaccurate, so files compute it in six nodes. Ours is accurate.
void UseTanh(const Composite &tanh, const Values &values, const Writers &writers) {
  const uint32_t x = tanh.operands[0], y = tanh.results[0];
  Step *step = writers.Replaceable(y, {x});
  if (step && AreAlike(values[x], values[y])) *step = {StepKind::kTanh, step->node, {x}, {y}, "Tanh"};
}

// The library's max pool cuts off at the largest finite floats, so files scale around it. Ours does not.
void UseMaxPool(const Composite &composite, const Values &values, const Writers &writers) {
  const uint32_t x = composite.operands[0], y = composite.results[0];
  Step *step = writers.Replaceable(y, {x});
  const Step *pool = step;
  while (pool && pool->kind != StepKind::kMaxPool) {
    const Step *earlier = writers[pool->inputs[0]];
    pool = earlier && earlier < pool ? earlier : nullptr;
  }
  if (!pool || !AreAlike(values[x], values[pool->inputs[0]]) || !AreAlike(values[y], values[pool->outputs[0]])) return;
  *step = *pool;
  step->inputs = {x};
  step->outputs = {y};
}

// The forward step also leaves the gradient of each sample's own loss, which the backward step only has to scale.
void UseCrossEntropy(const Composite &loss, const Values &values, const Writers &writers) {
  const uint32_t logits = loss.operands[0], labels = loss.operands[1], losses = loss.results[0];
  Step *forward = writers.Replaceable(losses, {logits, labels});
  if (!forward || values[logits].type != kFloat32 || values[logits].rank != 2) return;
  const auto is_per_sample = [&](uint32_t id, int type) {
    return values[id].type == type && values[id].ElementsNum() == values[logits].dims[0];
  };
  if (!is_per_sample(labels, kInt32) || !is_per_sample(losses, kFloat32)) return;
  *forward = {StepKind::kSampleLosses, forward->node, {logits, labels}, {losses}, "CrossEntropy"};

  const uint32_t factors = loss.result_gradients[0], gradient = loss.operand_gradients[0];
  Step *backward = writers.Replaceable(gradient, {factors, losses});
  if (!backward || !is_per_sample(factors, kFloat32) || !AreAlike(values[gradient], values[logits])) return;
  forward->outputs.push_back(gradient);
  *backward = {StepKind::kScaleSamples, backward->node, {gradient, factors}, {gradient}, "CrossEntropyGrad"};
}

// Whether a step other than `reader` reads the memory of `owner`, directly or through views.
bool HasOtherReaders(const Steps &steps, uint32_t owner, const Step &reader) {
  Ids aliases{owner};
  for (const Step &step : steps) {
    if (&step == &reader || !AnyOf(step.inputs, [&](uint32_t id) { return Contains(aliases, id); })) continue;
    if (step.kind != StepKind::kView) return true;
    aliases.push_back(step.outputs[0]);
  }
  return false;
}

}  // namespace

void UseComposites(const std::vector<Composite> &composites, const Values &values, Steps &steps) {
  const Writers writers(values, steps);
  for (const Composite &composite : composites) {
    if (composite.kind == kMSBridgeTanh) UseTanh(composite, values, writers);
    if (composite.kind == kMSBridgeMaxPool) UseMaxPool(composite, values, writers);
    if (composite.kind == kMSBridgeCrossEntropy) UseCrossEntropy(composite, values, writers);
  }
}

void OverwriteLogits(const Values &values, Steps &steps) {
  constexpr int kManyClasses = 1024;
  for (size_t index = 0; index < steps.size(); ++index) {
    Step &forward = steps[index];
    if (forward.kind != StepKind::kSampleLosses || forward.outputs.size() < 2) continue;
    const uint32_t logits = forward.inputs[0], gradient = forward.outputs[1];
    if (values[logits].dims[1] < kManyClasses || !values.IsTemporary(gradient)) continue;
    const Writers writers(values, steps);
    uint32_t owner = logits;
    while (writers[owner] && writers[owner]->kind == StepKind::kView) owner = writers[owner]->inputs[0];
    Step &backward = *writers[gradient];
    if (!writers[owner] || backward.kind != StepKind::kScaleSamples || HasOtherReaders(steps, owner, forward)) continue;
    // Both steps write to the logits, and the gradient's tensor becomes a view of them.
    forward.outputs[1] = backward.inputs[0] = backward.outputs[0] = owner;
    const Step view{StepKind::kView, backward.node, {owner}, {gradient}, "Reshape"};
    steps.insert(steps.begin() + (&backward - steps.data()) + 1, view);
  }
}

}  // namespace bridge

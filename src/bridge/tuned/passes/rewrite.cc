// Each rewrite replaces a step in place and leaves the steps that fed it behind, for DropUnused to remove.
#include "tuned/passes/rewrite.h"

#include "tuned/passes/ordering.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

class Rewriter {
 public:
  Rewriter(const Graph &graph, Values &values, Mode mode, Steps &steps)
      : graph_(graph), values_(values), mode_(mode), steps_(steps) {}

  void Run() {
    for (auto pass : {&Rewriter::CancelTransposes, &Rewriter::ReadClampedOutputs, &Rewriter::FuseIntoLayers,
                      &Rewriter::FuseNormGradients}) {
      DropUnused(graph_, values_, {}, steps_);
      IndexSteps();
      (this->*pass)();
    }
    DropUnused(graph_, values_, {}, steps_);
  }

 private:
  void IndexSteps() {
    writers_.assign(values_.size(), nullptr);
    readers_.assign(values_.size(), {});
    for (Step &step : steps_) {
      for (uint32_t id : step.inputs) readers_[id].push_back(&step);
      for (uint32_t id : step.outputs) writers_[id] = &step;
    }
  }

  // Returns the step that computes `id` if just one step reads that, and otherwise null.
  Step *ExclusiveWriter(uint32_t id) const {
    return readers_[id].size() == 1 && values_.IsTemporary(id) ? writers_[id] : nullptr;
  }

  Shape Order(const Step &transpose) const { return *IntegersOf(values_, graph_.nodes[transpose.node].inputs[1]); }

  // Turns a transpose that undoes the one before it into a view of the original.
  void CancelTransposes() {
    for (Step &step : steps_) {
      const Step *first = step.kind == StepKind::kTranspose ? writers_[step.inputs[0]] : nullptr;
      if (!first || first->kind != StepKind::kTranspose || !values_.IsTemporary(step.outputs[0])) continue;
      const Shape first_order = Order(*first), second_order = Order(step);
      Shape combined;
      for (int axis : second_order) combined.push_back(first_order[axis]);
      if (!std::is_sorted(combined.begin(), combined.end())) continue;
      step.kind = StepKind::kView;
      step.inputs = first->inputs;
    }
  }

  // Lets a clamp's gradient read the clamp's output, which shows where it clamped. The input can then be fused away.
  void ReadClampedOutputs() {
    std::vector<const Step *> clamp_of(values_.size());
    for (Step &step : steps_) {
      if (step.kind == StepKind::kClamp) clamp_of[step.inputs[0]] = &step;
      const Step *clamp = step.kind == StepKind::kClampGradient ? clamp_of[step.inputs[1]] : nullptr;
      if (!clamp || clamp->clamp != step.clamp) continue;
      step.inputs[1] = clamp->outputs[0];
      step.reads_clamped = true;
    }
  }

  bool IsLayer(const Step &step) const { return step.kind == StepKind::kConvolution || step.kind == StepKind::kMatmul; }

  bool HasFrozenInputs(const Step &step) const {
    return AllOf(step.inputs, [&](uint32_t id) { return values_.IsFrozen(id); });
  }

  // Whether the kernel of `writer` can also do the work of `step`, which reads its output.
  bool CanAbsorb(const Step &writer, const Step &step) const {
    if (writer.clamp != Clamp::kNone) return false;
    if (step.kind == StepKind::kBias) return IsLayer(writer) && !writer.has_bias && !writer.has_norm;
    if (step.kind == StepKind::kScaleAndShift) {
      const Step &moments = *writers_[step.inputs[1]];
      return writer.kind == StepKind::kConvolution && !writer.has_norm && moments.kind == StepKind::kFixedMoments &&
             (mode_ == Mode::kEvaluation || HasFrozenInputs(moments));
    }
    const bool adds = writer.kind == StepKind::kBias ||
                      (writer.kind == StepKind::kElementwise && graph_.nodes[writer.node].op == "AddFusion");
    return step.kind == StepKind::kClamp && (IsLayer(writer) || adds || writer.kind == StepKind::kScaleAndShift);
  }

  // Fuses a bias, a batch norm or a clamp into the step before it. The fused step takes the later one's position, where
  // all its inputs are ready.
  void FuseIntoLayers() {
    for (Step &step : steps_) {
      const Step *writer = step.kind == StepKind::kLibrary ? nullptr : ExclusiveWriter(step.inputs[0]);
      if (!writer || !CanAbsorb(*writer, step)) continue;
      Step fused = *writer;
      fused.inputs.insert(fused.inputs.end(), step.inputs.begin() + 1, step.inputs.end());
      fused.outputs = step.outputs;
      fused.label += "+" + step.label;
      fused.clamp = step.clamp;
      if (step.kind == StepKind::kBias) fused.has_bias = true;
      if (step.kind == StepKind::kScaleAndShift) {
        fused.has_norm = true;
        fused.norm_changes = !HasFrozenInputs(*writers_[step.inputs[1]]);
      }
      step = fused;
    }
  }

  // Fuses the gradient of a clamp into that of the batch norm before it. The kernel finds out where the clamp acted by
  // applying the batch norm's coefficients again.
  void FuseNormGradients() {
    for (Step &step : steps_) {
      const Step *clamp_gradient = step.kind == StepKind::kNormGradient ? ExclusiveWriter(step.inputs[0]) : nullptr;
      if (!clamp_gradient || clamp_gradient->kind != StepKind::kClampGradient ||
          (clamp_gradient->clamp == Clamp::kRelu6 && !clamp_gradient->reads_clamped))
        continue;
      const Step *norm = writers_[clamp_gradient->inputs[1]];
      if (!norm || norm->kind != StepKind::kScaleAndShift || norm->clamp != clamp_gradient->clamp ||
          norm->inputs[0] != step.inputs[1])
        continue;
      step.inputs[0] = clamp_gradient->inputs[0];
      step.inputs.push_back(norm->inputs[1]);
      step.clamp = clamp_gradient->clamp;
      step.label = clamp_gradient->label + "+" + step.label;
    }
  }

  const Graph &graph_;
  Values &values_;
  const Mode mode_;
  Steps &steps_;
  std::vector<Step *> writers_;  // IndexSteps fills these two for each tensor.
  std::vector<std::vector<Step *>> readers_;
};

}  // namespace

void Rewrite(const Graph &graph, Values &values, Mode mode, Steps &steps) {
  Rewriter(graph, values, mode, steps).Run();
}

}  // namespace bridge

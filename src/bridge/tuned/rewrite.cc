#include "tuned/rewrite.h"

#include <list>
#include <numeric>

#include "roles.h"
#include "tuned/lower.h"
#include "tuned/masked_loss.h"

namespace bridge {
namespace {

class Rewriter {
 public:
  Rewriter(const Graph &graph, Values &values, const Steps &steps)
      : graph_(graph), values_(values), steps_(steps.begin(), steps.end()) {}

  Steps Run() {
    for (auto pass :
         {&Rewriter::FuseLosses, &Rewriter::CancelTransposes, &Rewriter::ReadClampedOutputs, &Rewriter::FuseForward,
          &Rewriter::FuseNormGradients, &Rewriter::RecomputeNorms, &Rewriter::UpdateEarly}) {
      DropUnused();
      Index();
      (this->*pass)();
    }
    return {steps_.begin(), steps_.end()};
  }

 private:
  void Index() {
    writer_.assign(values_.size(), nullptr);
    readers_.assign(values_.size(), {});
    for (Step &step : steps_) {
      for (uint32_t id : step.inputs) readers_[id].push_back(&step);
      for (uint32_t id : step.outputs) writer_[id] = &step;
    }
  }

  bool ChangesState(const Step &step) const {
    return (step.kind == Kind::kLibrary || step.kind == Kind::kBatchMoments) &&
           !WrittenInputs(graph_.nodes[step.node]).empty();
  }

  void DropUnused() {
    std::vector<bool> needed(values_.size());
    for (auto step = steps_.end(); step != steps_.begin();) {
      --step;
      const auto wanted = [&](uint32_t id) { return needed[id] || !values_.IsTemporary(id); };
      // LSTMGradData leaves part of its result in an input.
      if (ChangesState(*step) || step->label == "LSTMGradData" ||
          std::any_of(step->outputs.begin(), step->outputs.end(), wanted)) {
        for (uint32_t id : step->inputs) needed[id] = true;
      } else {
        step = steps_.erase(step);
      }
    }
  }

  // The step that computes `id`, if only one step needs it.
  Step *SoleSource(uint32_t id) const {
    return readers_[id].size() == 1 && values_.IsTemporary(id) ? writer_[id] : nullptr;
  }

  Shape Order(const Step &transpose) const { return *IntegersOf(values_, graph_.nodes[transpose.node].inputs[1]); }

  void FuseLosses() {
    const Matcher matcher(graph_, values_, writer_);
    std::vector<Step *> candidates;
    for (const Step &step : steps_) {
      if (step.kind != Kind::kCrossEntropy) continue;
      const std::vector<Step *> &readers = readers_[step.outputs[0]];
      candidates.insert(candidates.end(), readers.begin(), readers.end());
    }
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      const Step *gradient = nullptr;
      const std::optional<Step> fused = MaskedLossFor(graph_, values_, matcher, *step, candidates, gradient);
      if (!fused) continue;
      // It takes the place of the earlier of the two, and the other is left with nothing to give.
      const auto found = std::find_if(steps_.begin(), step, [&](const Step &other) { return &other == gradient; });
      if (gradient) {
        Step &later = found == step ? *writer_[gradient->outputs[0]] : *step;
        candidates.erase(std::find(candidates.begin(), candidates.end(), gradient));
        later.outputs.clear();
      }
      *found = *fused;
    }
  }

  void CancelTransposes() {
    for (Step &step : steps_) {
      const Step *first = step.kind == Kind::kTranspose ? writer_[step.inputs[0]] : nullptr;
      if (!first || first->kind != Kind::kTranspose || !values_.IsTemporary(step.outputs[0])) continue;
      const Shape there = Order(*first), back = Order(step);
      Shape both;
      for (int axis : back) both.push_back(there[axis]);
      if (!std::is_sorted(both.begin(), both.end())) continue;
      step.kind = Kind::kView;
      step.inputs = first->inputs;
    }
  }

  // A clamp's gradient can tell from the output where it clamped, which frees the input to be fused away.
  void ReadClampedOutputs() {
    std::vector<const Step *> clamp_of(values_.size());
    for (Step &step : steps_) {
      if (step.kind == Kind::kClamp) clamp_of[step.inputs[0]] = &step;
      const Step *clamp = step.kind == Kind::kClampGradient ? clamp_of[step.inputs[1]] : nullptr;
      if (!clamp || clamp->clamp != step.clamp) continue;
      step.inputs[1] = clamp->outputs[0];
      step.reads_clamped = true;
    }
  }

  bool IsLayer(const Step &step) const { return step.kind == Kind::kConvolution || step.kind == Kind::kProduct; }

  bool CanAbsorb(const Step &source, const Step &step) const {
    if (source.clamp != Clamp::kNone) return false;
    if (step.kind == Kind::kBias) return IsLayer(source) && !source.has_bias && !source.has_norm;
    if (step.kind == Kind::kScaleAndShift) {
      const Step &moments = *writer_[step.inputs[1]];
      const auto frozen = [&](uint32_t id) { return values_.IsFrozen(id); };
      return source.kind == Kind::kConvolution && !source.has_norm && moments.kind == Kind::kFixedMoments &&
             std::all_of(moments.inputs.begin(), moments.inputs.end(), frozen);
    }
    const bool adds = source.kind == Kind::kBias ||
                      (source.kind == Kind::kElementwise && graph_.nodes[source.node].op == "AddFusion");
    return step.kind == Kind::kClamp && (IsLayer(source) || adds || source.kind == Kind::kScaleAndShift);
  }

  // The joined step takes the later one's place, where all its inputs are ready.
  void FuseForward() {
    for (Step &step : steps_) {
      const Step *source = step.kind == Kind::kLibrary ? nullptr : SoleSource(step.inputs[0]);
      if (!source || !CanAbsorb(*source, step)) continue;
      Step joined = *source;
      joined.inputs.insert(joined.inputs.end(), step.inputs.begin() + 1, step.inputs.end());
      joined.outputs = step.outputs;
      joined.label += "+" + step.label;
      joined.clamp = step.clamp;
      joined.has_bias |= step.kind == Kind::kBias;
      joined.has_norm |= step.kind == Kind::kScaleAndShift;
      step = joined;
    }
  }

  void FuseNormGradients() {
    for (Step &step : steps_) {
      const Step *gate = step.kind == Kind::kNormGradient ? SoleSource(step.inputs[0]) : nullptr;
      if (!gate || gate->kind != Kind::kClampGradient || (gate->clamp == Clamp::kRelu6 && !gate->reads_clamped))
        continue;
      const Step *norm = writer_[gate->inputs[1]];
      if (!norm || norm->kind != Kind::kScaleAndShift || norm->clamp != gate->clamp ||
          norm->inputs[0] != step.inputs[1])
        continue;
      step.inputs[0] = gate->inputs[0];
      step.inputs.push_back(norm->inputs[1]);
      step.clamp = gate->clamp;
      step.label = gate->label + "+" + step.label;
    }
  }

  // A batch norm's input is kept for its gradient anyway. Computing its output again halves what a deep net keeps.
  void RecomputeNorms() {
    constexpr size_t kWorthIt = 1 << 20;
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      if (step->kind != Kind::kFilterGradient) continue;
      const uint32_t output = step->inputs[1];
      const Step *norm = writer_[output];
      if (!norm || norm->kind != Kind::kScaleAndShift || values_[output].Size() < kWorthIt ||
          !values_.IsTemporary(output))
        continue;
      const auto is = [](Kind kind) { return [kind](const Step *reader) { return reader->kind == kind; }; };
      const std::vector<Step *> &others = readers_[output], &keepers = readers_[norm->inputs[0]];
      if (std::none_of(keepers.begin(), keepers.end(), is(Kind::kNormGradient)) ||
          std::any_of(others.begin(), others.end(), is(Kind::kClampGradient)))
        continue;
      Step again = *norm;
      again.label += "(again)";
      again.outputs = {step->inputs[1] = values_.Add(ShapeOf(values_[output]))};
      steps_.insert(step, again);
    }
  }

  // An update runs as soon as nothing needs the old weight, so that its gradient is freed while it is in the cache.
  void UpdateEarly() {
    Ids memory(values_.size());
    std::iota(memory.begin(), memory.end(), 0);
    std::vector<size_t> last_use(values_.size()), last_write(values_.size());
    std::vector<std::list<Step>> slots(1);
    while (!steps_.empty()) {
      const Step &step = steps_.front();
      const Node &node = graph_.nodes[step.node];
      if (step.kind == Kind::kView) memory[step.outputs[0]] = memory[step.inputs[0]];
      Ids written = ChangesState(step) ? WrittenInputs(node) : Ids{};
      size_t slot = slots.size();
      const auto optimizer = AsOptimizer(node);
      if (optimizer) written.push_back(node.inputs[optimizer->gradient]);  // SGD adds its weight decay there.
      // Arithmetic on single numbers, such as Adam's step count, must not hold an update back.
      const auto single = [&](uint32_t id) { return !values_.IsDynamic(id) && values_[id].ElementsNum() == 1; };
      if (optimizer || (std::all_of(step.inputs.begin(), step.inputs.end(), single) && single(step.outputs[0]))) {
        slot = 0;
        for (uint32_t id : step.inputs)
          slot = std::max(slot, (Contains(written, id) ? last_use : last_write)[memory[id]]);
      } else {
        slots.emplace_back();
      }
      written.insert(written.end(), step.outputs.begin(), step.outputs.end());
      for (uint32_t id : written) last_use[memory[id]] = last_write[memory[id]] = std::max(last_use[memory[id]], slot);
      for (uint32_t id : step.inputs) last_use[memory[id]] = std::max(last_use[memory[id]], slot);
      slots[slot].splice(slots[slot].end(), steps_, steps_.begin());
    }
    for (std::list<Step> &slot : slots) steps_.splice(steps_.end(), slot);
  }

  const Graph &graph_;
  Values &values_;
  std::list<Step> steps_;
  std::vector<Step *> writer_;
  std::vector<std::vector<Step *>> readers_;
};

}  // namespace

void Rewrite(const Graph &graph, Values &values, Steps &steps) { steps = Rewriter(graph, values, steps).Run(); }

}  // namespace bridge

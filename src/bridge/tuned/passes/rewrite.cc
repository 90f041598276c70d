#include "tuned/passes/rewrite.h"

#include <numeric>

#include "session/roles.h"
#include "tuned/kernels/masked_loss.h"
#include "tuned/passes/lower.h"

namespace bridge {
namespace {

class Rewriter {
 public:
  Rewriter(const Graph &graph, Values &values, bool train, Steps &steps)
      : graph_(graph), values_(values), train_(train), steps_(steps) {}

  void Run() {
    for (auto pass : {&Rewriter::FuseLosses, &Rewriter::UnscalePools, &Rewriter::FuseTanhs, &Rewriter::CancelTransposes,
                      &Rewriter::ReadClampedOutputs, &Rewriter::FuseForward, &Rewriter::FuseNormGradients}) {
      DropUnused(graph_, values_, {}, steps_);
      Index();
      (this->*pass)();
    }
    DropUnused(graph_, values_, {}, steps_);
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

  // A frozen weight would not do, since it may be set later.
  bool IsLiteral(uint32_t id, float number) const {
    const bool literal = values_.IsFrozen(id) && values_[id].name.rfind("Default/data", 0) == 0;
    return literal && values_[id].type == kFloat32 && values_[id].ElementsNum() == 1 && *Floats(values_[id]) == number;
  }

  // Files compute tanh(x) as 2t / (t² + 1) with t = tanh(x / 2), for the library's rough kernel. Ours is accurate.
  void FuseTanhs() {
    constexpr int8_t kTanh = 10;
    const Pattern doubled{"DivFusion", {{"AddFusion", {"t", "t"}}, {"AddFusion", {{"Square", {"t"}}, "one"}}}};
    const Pattern halved{"Activation", {Pattern{"MulFusion", {"x", "half"}}}};
    const Matcher matcher(graph_, values_, writer_);
    for (Step &step : steps_) {
      Match outer, inner;
      if (step.label != doubled.op || !matcher.Matches(doubled, step.outputs[0], outer)) continue;
      if (!matcher.Matches(halved, outer.tensors["t"], inner)) continue;
      if (!IsLiteral(outer.tensors["one"], 1) || !IsLiteral(inner.tensors["half"], 0.5f)) continue;
      const Step &tanh = *inner.steps[0];
      const uint32_t x = inner.steps[1]->inputs[0];
      const bool fits = values_[x].ElementsNum() > 0 && ShapeOf(values_[x]) == ShapeOf(values_[step.outputs[0]]);
      if (!fits || graph_.nodes[tanh.node].attributes[attr::Activation::activation_type] != kTanh) continue;
      step = {Kind::kTanh, tanh.node, {x}, step.outputs, tanh.label};
    }
  }

  // Files halve and double around a pool for the library's kernel, which stops at the largest numbers. Ours does not.
  void UnscalePools() {
    const Pattern scaled{"MulFusion", {{"MaxPoolFusion", {{"MulFusion", {"x", "half"}}}}, "two"}};
    const Matcher matcher(graph_, values_, writer_);
    for (Step &step : steps_) {
      Match match;
      if (step.label != scaled.op || !matcher.Matches(scaled, step.outputs[0], match)) continue;
      Step pool = *match.steps[1];
      if (pool.kind != Kind::kMaxPool || !IsLiteral(match.tensors["half"], 0.5f) || !IsLiteral(match.tensors["two"], 2))
        continue;
      pool.inputs = {match.steps[2]->inputs[0]};
      pool.outputs = step.outputs;
      step = pool;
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

  bool IsFrozen(const Step &step) const {
    return std::all_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) { return values_.IsFrozen(id); });
  }

  bool CanAbsorb(const Step &source, const Step &step) const {
    if (source.clamp != Clamp::kNone) return false;
    if (step.kind == Kind::kBias) return IsLayer(source) && !source.has_bias && !source.has_norm;
    if (step.kind == Kind::kScaleAndShift) {
      const Step &moments = *writer_[step.inputs[1]];
      return source.kind == Kind::kConvolution && !source.has_norm && moments.kind == Kind::kFixedMoments &&
             (!train_ || IsFrozen(moments));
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
      joined.norm_changes |= step.kind == Kind::kScaleAndShift && !IsFrozen(*writer_[step.inputs[1]]);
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

  const Graph &graph_;
  Values &values_;
  const bool train_;
  Steps &steps_;
  std::vector<Step *> writer_;
  std::vector<std::vector<Step *>> readers_;
};

}  // namespace

void Rewrite(const Graph &graph, Values &values, bool train, Steps &steps) {
  Rewriter(graph, values, train, steps).Run();
}

bool ChangesState(const Graph &graph, const Step &step) {
  return (step.kind == Kind::kLibrary || step.kind == Kind::kBatchMoments) &&
         !WrittenInputs(graph.nodes[step.node]).empty();
}

void DropUnused(const Graph &graph, const Values &values, const std::vector<bool> &wanted, Steps &steps) {
  std::vector<bool> needed = wanted;
  needed.resize(values.size());
  const auto is_needed = [&](uint32_t id) { return needed[id] || !values.IsTemporary(id); };
  auto kept = steps.end();
  for (auto step = steps.end(); step != steps.begin();) {
    --step;
    // LSTMGradData leaves part of its result in an input.
    if (!ChangesState(graph, *step) && step->label != "LSTMGradData" &&
        std::none_of(step->outputs.begin(), step->outputs.end(), is_needed))
      continue;
    for (uint32_t id : step->inputs) needed[id] = true;
    if (--kept != step) *kept = std::move(*step);
  }
  steps.erase(steps.begin(), kept);
}

// An update runs as soon as nothing needs the old weight, so that its gradient is freed while it is in the cache.
void UpdateEarly(const Graph &graph, const Values &values, Steps &steps) {
  Ids memory(values.size());
  std::iota(memory.begin(), memory.end(), 0);
  std::vector<size_t> last_use(values.size()), last_write(values.size());
  std::vector<Steps> slots(1);
  for (Step &step : steps) {
    const Node &node = graph.nodes[step.node];
    if (step.kind == Kind::kView) memory[step.outputs[0]] = memory[step.inputs[0]];
    Ids written = ChangesState(graph, step) ? WrittenInputs(node) : Ids{};
    size_t slot = slots.size();
    const auto optimizer = AsOptimizer(node);
    if (optimizer) written.push_back(node.inputs[optimizer->gradient]);  // SGD adds its weight decay there.
    // Arithmetic on single numbers, such as Adam's step count, must not hold an update back.
    const auto single = [&](uint32_t id) { return !values.IsDynamic(id) && values[id].ElementsNum() == 1; };
    if (optimizer || (std::all_of(step.inputs.begin(), step.inputs.end(), single) &&
                      std::all_of(step.outputs.begin(), step.outputs.end(), single))) {
      slot = 0;
      for (uint32_t id : step.inputs)
        slot = std::max(slot, (Contains(written, id) ? last_use : last_write)[memory[id]]);
    } else {
      slots.emplace_back();
    }
    written.insert(written.end(), step.outputs.begin(), step.outputs.end());
    for (uint32_t id : written) last_use[memory[id]] = last_write[memory[id]] = std::max(last_use[memory[id]], slot);
    for (uint32_t id : step.inputs) last_use[memory[id]] = std::max(last_use[memory[id]], slot);
    slots[slot].push_back(std::move(step));
  }
  steps.clear();
  for (Steps &slot : slots) std::move(slot.begin(), slot.end(), std::back_inserter(steps));
}

}  // namespace bridge

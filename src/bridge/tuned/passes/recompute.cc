#include "tuned/passes/recompute.h"

#include <map>

namespace bridge {
namespace {

constexpr size_t kLeastFloats = 1 << 15, kLeastForLayers = 1 << 18, kDeepest = 4;

class Recomputer {
 public:
  Recomputer(const Graph &graph, Values &values, const Steps &steps)
      : graph_(graph), values_(values), kept_(values.size()), makers_(values.size()), depths_(values.size()) {
    for (uint32_t id = 0; id < values.size(); ++id) thrifty_ |= values.IsBorrowed(id);
    std::vector<bool> stored(values.size());
    for (const Step &step : steps) {
      if (!IsBackward(step)) continue;
      for (size_t position = 0; position < step.inputs.size(); ++position) {
        const uint32_t id = step.inputs[position];
        kept_[id] = true;
        if (!step.formula && !IsLayerInput(step, position)) stored[id] = true;
      }
    }
    for (const Step &step : steps) {
      if (IsBackward(step) || !IsCheap(step)) continue;
      const uint32_t id = step.outputs[0];
      if (stored[id] || Size(id) < kLeastFloats || !values.IsTemporary(id) || values[id].type != kFloat32) continue;
      const auto at_hand = [&](uint32_t input) {
        depths_[id] = std::max(depths_[id], depths_[input] + 1);
        return makers_[input] || kept_[input] || (thrifty_ ? 2 : 8) * Size(input) <= Size(id) ||
               !values.IsTemporary(input);
      };
      if (std::all_of(step.inputs.begin(), step.inputs.end(), at_hand) && depths_[id] <= kDeepest * (1 + thrifty_))
        makers_[id] = &step;
      if (!makers_[id]) depths_[id] = 0;
    }
  }

  void Add(Step step) {
    if (IsBackward(step)) {
      for (size_t position = 0; position < step.inputs.size(); ++position) Renew(step, position);
      if (!step.formula && step.kind != Kind::kView && !(thrifty_ && IsAttention(step))) copies_.clear();
    }
    steps.push_back(std::move(step));
  }

  Steps steps;

 private:
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  bool IsBackward(const Step &step) const { return graph_.nodes[step.node].name.rfind("Gradients", 0) == 0; }

  // A batch of products, of which neither factor is a weight.
  bool IsAttention(const Step &step) const {
    const auto computed = [&](uint32_t id) { return values_.IsTemporary(id); };
    return step.kind == Kind::kProduct && step.factors.count > 1 && !step.packed &&
           std::all_of(step.inputs.begin(), step.inputs.end(), computed);
  }

  bool IsCheap(const Step &step) const {
    if (!step.formula) return thrifty_ && IsAttention(step) && Size(step.outputs[0]) > Size(step.inputs[0]);
    const Code code = step.formula->code;
    if (code == Code::kCopy || code == Code::kSoftmax) return thrifty_ && step.formula->size == Size(step.outputs[0]);
    // The end of a residual block would bring all the blocks before it along.
    return code < Code::kSoftmax &&
           !(code == Code::kAdd && step.kind == Kind::kElementwise && step.clamp != Clamp::kNone);
  }

  // That takes a pass of its own, so it is for the largest only.
  bool IsLayerInput(const Step &step, size_t position) const {
    if (step.kind == Kind::kProduct) return thrifty_;
    return step.kind == Kind::kFilterGradient && position == 1 && Size(step.inputs[1]) >= kLeastForLayers;
  }

  void Renew(Step &step, size_t position) {
    const uint32_t id = step.inputs[position];
    if (!makers_[id]) return;
    if (!copies_.count(id)) {
      Step again = *makers_[id];
      for (size_t input = 0; input < again.inputs.size(); ++input) Renew(again, input);
      again.outputs = {copies_[id] = values_.Add(ShapeOf(values_[id]))};
      if (again.formula) again.formula->result.id = copies_[id];
      steps.push_back(again);
    }
    step.inputs[position] = copies_[id];
    if (step.formula) step.formula->operands[position].id = copies_[id];
  }

  const Graph &graph_;
  Values &values_;
  bool thrifty_ = false;  // A model with a frozen base is large for its device, and its dense layers dwarf the rest.
  std::vector<bool> kept_;
  std::vector<const Step *> makers_;  // Of what is computed again.
  std::vector<size_t> depths_;
  std::map<uint32_t, uint32_t> copies_;
};

}  // namespace

void Recompute(const Graph &graph, Values &values, Steps &steps) {
  Recomputer recomputer(graph, values, steps);
  for (const Step &step : steps) recomputer.Add(step);
  steps = std::move(recomputer.steps);
}

}  // namespace bridge

#include "tuned/passes/patterns.h"

namespace bridge {

bool Matcher::IsPlain(const Step &step) const {
  const Node &node = graph_.nodes[step.node];
  if (step.label != node.op || step.outputs.size() != 1 || values_.IsDynamic(step.outputs[0])) return false;
  if (node.Is({"AddFusion", "SubFusion", "MulFusion", "DivFusion"}) &&
      node.attributes[attr::AddFusion::activation_type])
    return false;
  const auto whole = [&](uint32_t id) { return values_[id].ElementsNum() == values_[step.outputs[0]].ElementsNum(); };
  return !(node.Broadcasts() || node.op == "Where") || std::any_of(step.inputs.begin(), step.inputs.end(), whole);
}

bool Matcher::Matches(const Pattern &pattern, uint32_t id, Match &match) const {
  const auto reshapes = [&](const Step *step) {
    return step && (step->kind == Kind::kView || step->label == "Reshape") && !values_.IsDynamic(step->outputs[0]);
  };
  while (reshapes(writers_[id])) id = writers_[id]->inputs[0];
  if (pattern.op.empty()) return match.tensors.try_emplace(pattern.name, id).first->second == id;
  const Step *step = writers_[id];
  if (!step || step->label != pattern.op || step->inputs.size() < pattern.inputs.size() || !IsPlain(*step))
    return false;
  match.steps.push_back(step);
  for (size_t position = 0; position < pattern.inputs.size(); ++position) {
    if (!Matches(pattern.inputs[position], step->inputs[position], match)) return false;
  }
  return true;
}

}  // namespace bridge

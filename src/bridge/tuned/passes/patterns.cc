// Matches a pattern by walking back from a tensor through the steps that compute it.
#include "tuned/passes/patterns.h"

namespace bridge {

// Whether the step is its node's operator and no more: nothing is fused into it, and not all its inputs are broadcast.
bool Matcher::IsPlain(const Step &step) const {
  const Node &node = graph_.nodes[step.node];
  if (step.label != node.op || step.outputs.size() != 1 || values_.IsDynamic(step.outputs[0])) return false;
  if (node.Is({"AddFusion", "SubFusion", "MulFusion", "DivFusion"}) &&
      node.attributes[attr::AddFusion::activation_type])
    return false;
  const auto has_output_size = [&](uint32_t id) {
    return values_[id].ElementsNum() == values_[step.outputs[0]].ElementsNum();
  };
  const bool broadcasts = node.Broadcasts() || node.op == "Where";
  return !broadcasts || std::any_of(step.inputs.begin(), step.inputs.end(), has_output_size);
}

bool Matcher::Matches(const Pattern &pattern, uint32_t id, Match &match) const {
  const auto is_reshape = [&](const Step *step) {
    return step && (step->kind == StepKind::kView || step->label == "Reshape") && !values_.IsDynamic(step->outputs[0]);
  };
  while (is_reshape(writers_[id])) id = writers_[id]->inputs[0];
  if (pattern.op.empty()) {
    const auto binding = match.tensors.try_emplace(pattern.name, id).first;
    return binding->second == id;
  }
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

// Turns `SGD(Where(condition, gradient, 0), Where(condition, momentum, 0))` into `if (condition) SGD(gradient, ...)`.
#include "tuned/passes/idle_updates.h"

#include "tuned/passes/queries.h"

namespace bridge {
namespace {

constexpr size_t kSgdInputs = 6, kSgdGradient = 1, kSgdMomentum = 4;
enum WhereInput { kCondition, kIfTrue, kIfFalse, kWhereInputs };

// Whether the step computes `condition ? x : 0` for a scalar condition.
bool IsGate(const Graph &graph, const Values &values, const Step *step) {
  if (!step || step->kind != StepKind::kLibrary || graph.nodes[step->node].op != "Where") return false;
  const Ids &inputs = step->inputs;
  if (inputs.size() != kWhereInputs || !HaveStaticSizes(values, inputs)) return false;
  const lite::Tensor &condition = values[inputs[kCondition]], &if_false = values[inputs[kIfFalse]];
  return condition.type == kMSDataTypeNumberTypeBool && condition.ElementsNum() == 1 &&
         values.IsFrozen(inputs[kIfFalse]) && if_false.type == kFloat32 && if_false.ElementsNum() == 1 &&
         *Floats(if_false) == 0 && values[inputs[kIfTrue]].Size() == values[step->outputs[0]].Size();
}

}  // namespace

void GuardIdleUpdates(const Graph &graph, const Values &values, Steps &steps) {
  std::vector<Step *> writers(values.size());
  std::vector<size_t> read_counts(values.size());
  for (Step &step : steps) {
    for (uint32_t id : step.outputs) writers[id] = &step;
    for (uint32_t id : step.inputs) ++read_counts[id];
  }
  for (Step &step : steps) {
    const Node &node = graph.nodes[step.node];
    if (node.op != "SGD" || node.attributes[attr::SGD::weight_decay] > 0) continue;
    const uint32_t gradient = step.inputs[kSgdGradient];
    Step *gate = writers[gradient];
    const Step *momentum_gate = writers[step.inputs[kSgdMomentum]];
    if (!IsGate(graph, values, gate) || !IsGate(graph, values, momentum_gate)) continue;
    const uint32_t condition = gate->inputs[kCondition];
    if (momentum_gate->inputs[kCondition] != condition) continue;
    uint32_t owner = gate->inputs[kIfTrue];  // If that is a weight, it could change before the step reads it.
    while (writers[owner] && writers[owner]->kind == StepKind::kView) owner = writers[owner]->inputs[0];
    if (!values.IsTemporary(owner) || !values.IsTemporary(gradient) || read_counts[gradient] != 1) continue;
    *gate = {StepKind::kView, gate->node, {gate->inputs[kIfTrue]}, {gradient}, gate->label};
    step.inputs.push_back(condition);
  }
}

bool IsIdle(const Step &step, const Node &node, const Values &values) {
  return step.inputs.size() > kSgdInputs && node.op == "SGD" &&
         !*static_cast<const bool *>(values[step.inputs[kSgdInputs]].data);
}

}  // namespace bridge

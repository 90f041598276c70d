// Passes that follow the uses of tensors: they drop steps, let them write in place, and move them earlier.
#include "tuned/kernels/chain.h"
#include "tuned/passes/passes.h"

namespace bridge {

Usage::Usage(Program &program)
    : writers(program.values.size()), write_counts(writers.size()), read_counts(write_counts) {
  owners = IdRange(writers.size());
  for (uint32_t id : owners) read_counts[id] = !program.values.IsTemporary(id);
  for (uint32_t id : program.results) read_counts[id] = 1;
  for (Step &step : program.steps) {
    if (step.kind == StepKind::kView) owners[step.outputs[0]] = owners[step.inputs[0]];
    for (uint32_t id : step.inputs) ++read_counts[id];
    for (uint32_t id : step.outputs) {
      writers[id] = &step;
      ++write_counts[id];
    }
  }
}

void DropUnused(Program &program, const Ids &given) {
  std::vector<bool> is_read(program.values.size());
  for (uint32_t id : program.results) is_read[id] = true;
  const auto is_needed = [&](uint32_t id) {
    return (is_read[id] || !program.values.IsTemporary(id)) && !Contains(given, id);
  };
  // It walks backwards, and gathers the steps that stay at the end of the list.
  Steps &steps = program.steps;
  size_t first_kept = steps.size();
  for (size_t index = steps.size(); index-- > 0;) {
    Step &step = steps[index];
    // LSTMGradData leaves part of its result in an input.
    const bool has_side_effect = ChangesState(program.graph, step) || step.label == "LSTMGradData";
    if (!has_side_effect && !AnyOf(step.outputs, is_needed)) continue;
    for (uint32_t id : step.inputs) is_read[id] = true;
    if (--first_kept != index) steps[first_kept] = std::move(step);
  }
  steps.erase(steps.begin(), steps.begin() + first_kept);
}

// It removes each Assign to an input of the graph whose new value a chain can write straight over the old one.
void AssignInPlace(Program &program) {
  const Graph &graph = program.graph;
  const Values &values = program.values;
  // The library's SGD adds its weight decay to the gradient's tensor, which would then be the stored value.
  const auto decays = [](const Node &node) { return node.op == "SGD" && node.attributes[attr::SGD::weight_decay] > 0; };
  if (AnyOf(graph.nodes, decays)) return;
  const Usage usage(program);
  for (Step &assign : program.steps) {
    if (assign.kind != StepKind::kLibrary || assign.label != "Assign") continue;
    const uint32_t target = assign.inputs[0], value = assign.inputs[1];
    if (!Contains(graph.inputs, target) || !values.IsTemporary(value) || usage.write_counts[value] != 1) continue;
    Step &chain = *usage.writers[value];
    // Besides the chain, only this step and the next run may read the target.
    const size_t reads = std::count(chain.inputs.begin(), chain.inputs.end(), target) + 2;
    if (!chain.chain || usage.read_counts[target] != reads || usage.read_counts[assign.outputs[0]]) continue;
    // Another Assign of this value may have taken it.
    if (!Contains(chain.outputs, value) || !chain.chain->CanOverwrite(values[target], values[value])) continue;
    std::replace(chain.outputs.begin(), chain.outputs.end(), value, target);
    assign = {StepKind::kView, assign.node, {target}, {value}, "Assign"};
  }
  // Each value is now a view of its target, and a view has to stand before its readers.
  std::stable_partition(program.steps.begin(), program.steps.end(),
                        [](const Step &step) { return step.kind == StepKind::kView && step.label == "Assign"; });
}

// A step that stays opens a new slot, and a step that moves joins the slot of the last step that it depends on.
void MoveUpdatesEarly(Program &program) {
  const Values &values = program.values;
  const Ids owners = Usage(program).owners;
  std::vector<size_t> last_use(values.size()), last_write(values.size());  // The slots, for each owner.
  const auto is_scalar = [&](uint32_t id) { return !values.IsDynamic(id) && values[id].ElementsNum() == 1; };
  std::vector<Steps> slots(1);
  for (Step &step : program.steps) {
    Ids written = OverwrittenInputs(program.graph, step);
    size_t slot = 0;
    // Arithmetic on scalars, such as Adam's step count, moves too, so that it does not hold an update back.
    const bool has_only_scalars = AllOf(step.inputs, is_scalar) && AllOf(step.outputs, is_scalar);
    if (AsOptimizer(program.graph.nodes[step.node]) || has_only_scalars) {
      for (uint32_t id : step.inputs)
        slot = std::max(slot, Contains(written, id) ? last_use[owners[id]] : last_write[owners[id]]);
    } else {
      slot = slots.size();
      slots.emplace_back();
    }
    Append(written, step.outputs);
    for (uint32_t id : written) last_use[owners[id]] = last_write[owners[id]] = std::max(last_use[owners[id]], slot);
    for (uint32_t id : step.inputs) last_use[owners[id]] = std::max(last_use[owners[id]], slot);
    slots[slot].push_back(std::move(step));
  }
  program.steps.clear();
  for (Steps &slot : slots) std::move(slot.begin(), slot.end(), std::back_inserter(program.steps));
}

}  // namespace bridge

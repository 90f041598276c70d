// Dead-code elimination, and two passes that move steps earlier. Those two put the steps into a list of slots: a step
// that stays opens a new slot, and a step that moves is appended to the slot of the last step that it depends on.
#include "tuned/passes/ordering.h"

#include "tuned/passes/queries.h"

namespace bridge {
namespace {

Steps JoinSlots(std::vector<Steps> slots) {
  Steps steps;
  for (Steps &slot : slots) std::move(slot.begin(), slot.end(), std::back_inserter(steps));
  return steps;
}

}  // namespace

void DropUnused(const Graph &graph, const Values &values, const std::vector<bool> &wanted, Steps &steps) {
  std::vector<bool> needed = wanted;
  needed.resize(values.size());
  const auto is_needed = [&](uint32_t id) { return needed[id] || !values.IsTemporary(id); };
  // It walks backwards, and gathers the steps that stay at the end of the list.
  size_t first_kept = steps.size();
  for (size_t index = steps.size(); index-- > 0;) {
    Step &step = steps[index];
    // LSTMGradData leaves part of its result in an input.
    const bool has_side_effect = ChangesState(graph, step) || step.label == "LSTMGradData";
    if (!has_side_effect && !AnyOf(step.outputs, is_needed)) continue;
    for (uint32_t id : step.inputs) needed[id] = true;
    --first_kept;
    if (first_kept != index) steps[first_kept] = std::move(step);
  }
  steps.erase(steps.begin(), steps.begin() + first_kept);
}

void MoveUpdatesEarly(const Graph &graph, const Values &values, Steps &steps) {
  Ids owner(values.size());  // For each tensor, the one that owns its memory.
  std::iota(owner.begin(), owner.end(), 0);
  std::vector<size_t> last_use(values.size()), last_write(values.size());  // The slots, for each owner.
  const auto is_scalar = [&](uint32_t id) { return !values.IsDynamic(id) && values[id].ElementsNum() == 1; };
  std::vector<Steps> slots(1);
  for (Step &step : steps) {
    const Node &node = graph.nodes[step.node];
    if (step.kind == StepKind::kView) owner[step.outputs[0]] = owner[step.inputs[0]];
    Ids written = ChangesState(graph, step) ? WrittenInputs(node) : Ids{};
    const auto optimizer = AsOptimizer(node);
    if (optimizer) written.push_back(node.inputs[optimizer->gradient]);  // SGD adds its weight decay there.

    size_t slot = 0;
    // Arithmetic on scalars, such as Adam's step count, moves too, so that it does not hold an update back.
    if (optimizer || (AllOf(step.inputs, is_scalar) && AllOf(step.outputs, is_scalar))) {
      for (uint32_t id : step.inputs) {
        const size_t earliest = Contains(written, id) ? last_use[owner[id]] : last_write[owner[id]];
        slot = std::max(slot, earliest);
      }
    } else {
      slot = slots.size();
      slots.emplace_back();
    }

    written.insert(written.end(), step.outputs.begin(), step.outputs.end());
    for (uint32_t id : written) last_use[owner[id]] = last_write[owner[id]] = std::max(last_use[owner[id]], slot);
    for (uint32_t id : step.inputs) last_use[owner[id]] = std::max(last_use[owner[id]], slot);
    slots[slot].push_back(std::move(step));
  }
  steps = JoinSlots(std::move(slots));
}

void MoveConcatCopiesEarly(const Values &values, Steps &steps) {
  constexpr size_t kManyInputs = 8;
  std::vector<size_t> writer_counts(values.size());
  for (const Step &step : steps) {
    for (uint32_t id : step.outputs) ++writer_counts[id];
  }
  std::vector<size_t> ready_slot(values.size());  // It stays 0 for a tensor that no step computes.
  std::vector<Steps> slots(1);
  for (Step &step : steps) {
    const bool moves =
        IsConcatCopy(step, values) && writer_counts[step.outputs[0]] > kManyInputs && ready_slot[step.inputs[0]];
    const size_t slot = moves ? ready_slot[step.inputs[0]] : slots.size();
    if (!moves) slots.emplace_back();
    for (uint32_t id : step.outputs) ready_slot[id] = std::max(ready_slot[id], slot);
    slots[slot].push_back(std::move(step));
  }
  steps = JoinSlots(std::move(slots));
}

}  // namespace bridge

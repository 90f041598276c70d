// Finds the assignments that a chain can make itself. They then need neither a second buffer nor a copy.
#include "tuned/passes/in_place.h"

#include <map>

#include "tuned/kernels/chain.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// The library's SGD adds its weight decay to the gradient's tensor, which would then be the stored value.
bool OverwritesGradient(const Node &node) { return node.op == "SGD" && node.attributes[attr::SGD::weight_decay] > 0; }

}  // namespace

void AssignInPlace(const Graph &graph, const Values &values, Steps &steps) {
  const auto is_written = [&](uint32_t id) { return values.IsWritten(id); };
  if (!AnyOf(graph.inputs, is_written) || AnyOf(graph.nodes, OverwritesGradient)) return;
  std::vector<Ids> readers(values.size()), writers(values.size());  // The indices of the steps, for each tensor.
  for (uint32_t index = 0; index < steps.size(); ++index) {
    for (uint32_t id : steps[index].inputs) {
      if (!Contains(readers[id], index)) readers[id].push_back(index);
    }
    for (uint32_t id : steps[index].outputs) writers[id].push_back(index);
  }

  std::vector<bool> is_removed(steps.size());
  std::map<uint32_t, Steps> views_after;  // By the index of a chain.
  for (uint32_t index = 0; index < steps.size(); ++index) {
    const Step &assign = steps[index];
    if (assign.kind != StepKind::kLibrary || graph.nodes[assign.node].op != "Assign") continue;
    const uint32_t target = assign.inputs[0], value = assign.inputs[1];
    if (!Contains(graph.inputs, target) || !values.IsTemporary(value) || writers[value].size() != 1) continue;
    if (!values.IsTemporary(assign.outputs[0]) || !readers[assign.outputs[0]].empty()) continue;
    const uint32_t chain_index = writers[value][0];
    Step &chain = steps[chain_index];
    const bool is_only_reader = readers[target] == Ids{chain_index, index};
    if (!chain.chain || !is_only_reader || !chain.chain->CanOverwrite(values[target], values[value])) continue;
    if (!Contains(chain.outputs, value)) continue;  // Another Assign of this value has taken it.
    // The chain writes to the target, and the value's tensor becomes a view of that.
    std::replace(chain.outputs.begin(), chain.outputs.end(), value, target);
    views_after[chain_index].push_back({StepKind::kView, assign.node, {target}, {value}, "Assign"});
    is_removed[index] = true;
  }

  Steps result;
  for (uint32_t index = 0; index < steps.size(); ++index) {
    if (!is_removed[index]) result.push_back(std::move(steps[index]));
    for (Step &view : views_after[index]) result.push_back(std::move(view));
  }
  steps = std::move(result);
}

}  // namespace bridge

// Looks up the tensors of the listed composites by their names.
#include "session/composites.h"

#include <unordered_map>

namespace bridge {

std::vector<Composite> FindComposites(const Graph &graph, const std::vector<NamedComposite> &listed) {
  // The graph may have far more tensors than the composites name, so only those names go into the table.
  std::unordered_map<std::string_view, uint32_t> ids_by_name;
  for (const NamedComposite &entry : listed) {
    for (const auto *names : {&entry.operands, &entry.results, &entry.result_gradients, &entry.operand_gradients}) {
      for (const std::string &name : *names) ids_by_name[name] = kNoTensor;
    }
  }
  for (size_t id = 0; id < graph.tensors.size(); ++id) {
    const auto entry = ids_by_name.find(graph.tensors[id].name);
    if (entry != ids_by_name.end() && !entry->first.empty()) entry->second = id;
  }
  const auto find_all = [&](const std::vector<std::string> &names) {
    Ids ids;
    for (const std::string &name : names) ids.push_back(ids_by_name.at(name));
    return ids;
  };
  const auto lacks_any = [&](const std::vector<std::string> &names) {
    return AnyOf(names, [&](const std::string &name) { return !name.empty() && ids_by_name.at(name) == kNoTensor; });
  };

  std::vector<Composite> composites;
  for (const NamedComposite &entry : listed) {
    if (lacks_any(entry.operands)) continue;
    composites.push_back({entry.kind, entry.is_dense, entry.cell, find_all(entry.operands), find_all(entry.results),
                          find_all(entry.result_gradients), find_all(entry.operand_gradients), entry.batch_axis});
    Ids &gradients = composites.back().operand_gradients;
    if (lacks_any(entry.result_gradients)) gradients.assign(gradients.size(), kNoTensor);
  }
  return composites;
}

}  // namespace bridge

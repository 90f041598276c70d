#include "session/undo.h"

#include "session/roles.h"

namespace bridge {

bool IsUpdate(const Node &node, const Values &values) {
  if (node.op == "Assign") return values[node.inputs[0]].ElementsNum() > 1;
  return AsOptimizer(node) || node.op == "AdamWeightDecay";
}

Undo::Undo(const Graph &graph, const Values &values) {
  size_t size = 0;
  for (const Node &node : graph.nodes) {
    for (uint32_t id : WrittenInputs(node)) {
      if (IsUpdate(node, values) || !graph.tensors[id].constant()) continue;
      tensors_.push_back(&values[id]);
      size += values[id].Size();
    }
  }
  saved_.resize(size);
}

void Undo::Save() {
  char *to = saved_.data();
  for (const lite::Tensor *tensor : tensors_) to = std::copy_n(static_cast<char *>(tensor->data), tensor->Size(), to);
}

void Undo::Restore() const {
  const char *from = saved_.data();
  for (lite::Tensor *tensor : tensors_) {
    memcpy(tensor->data, from, tensor->Size());
    from += tensor->Size();
  }
}

}  // namespace bridge

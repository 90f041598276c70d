// Finds the constants that a training step overwrites other than by a weight update, and saves and restores them.
#include "session/undo.h"

#include "session/roles.h"

namespace bridge {

bool IsUpdate(const Node &node, const Values &values) {
  // An assignment to a single number advances a counter.
  if (node.op == "Assign") return values[node.inputs[0]].ElementsNum() > 1;
  return AsOptimizer(node) || node.op == "AdamWeightDecay";
}

Undo::Undo(const Graph &graph, const Values &values) {
  size_t size = 0;
  for (const Node &node : graph.nodes) {
    for (uint32_t id : WrittenInputs(node)) {
      if (IsUpdate(node, values) || graph.tensors[id].producer != kNoProducer) continue;
      tensors_.push_back(&values[id]);
      size += values[id].Size();
    }
  }
  saved_.resize(size);
}

void Undo::Save() {
  char *cursor = saved_.data();
  for (const lite::Tensor *tensor : tensors_) {
    std::copy_n(static_cast<char *>(tensor->data), tensor->Size(), cursor);
    cursor += tensor->Size();
  }
}

void Undo::Restore() const {
  const char *cursor = saved_.data();
  for (lite::Tensor *tensor : tensors_) {
    memcpy(tensor->data, cursor, tensor->Size());
    cursor += tensor->Size();
  }
}

}  // namespace bridge

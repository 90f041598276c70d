// Rolls back a training step that fails before its first weight update. By then the step may have changed batch norm's
// running statistics, and counters such as Adam's. Those are small, so they are saved before every step.
#pragma once

#include <vector>

#include "session/values.h"

namespace bridge {

// Whether the node changes weights or optimizer state, of which `Undo` keeps no copy.
bool IsUpdate(const Node &node, const Values &values);

class Undo {
 public:
  Undo(const Graph &graph, const Values &values);

  // Copies the values of the statistics and counters.
  void Save();
  // Writes back what `Save` copied last.
  void Restore() const;

 private:
  Tensors tensors_;
  std::vector<char> saved_;  // The tensors' bytes, back to back.
};

}  // namespace bridge

// What a training step changes before its first update: running statistics, and counters such as Adam's.
#pragma once

#include <vector>

#include "session/values.h"

namespace bridge {

// Whether the node changes weights or optimizer state, of which `Undo` keeps no copy.
bool IsUpdate(const Node &node, const Values &values);

class Undo {
 public:
  Undo(const Graph &graph, const Values &values);

  void Save();
  void Restore() const;

 private:
  Tensors tensors_;
  std::vector<char> saved_;
};

}  // namespace bridge

// Where the temporary tensors of one sequence of steps lie in the arena.
#pragma once

#include "arena.h"
#include "values.h"

namespace bridge {

class Layout {
 public:
  // Call for each step, in run order.
  void Add(const Values &values, const Ids &inputs, const Ids &outputs);
  // `alive` tensors can still be read after the last step.
  void Finish(const Ids &alive = {});

  // Points the tensors into `arena`, which grows if it must.
  void Bind(Values &values, Buffer &arena) const;

 private:
  void Read(const Ids &tensors);

  static constexpr int kNoBlock = -1;
  std::vector<int> block_of_;
  std::vector<Block> blocks_;
  size_t steps_ = 0, size_ = 0;
};

}  // namespace bridge

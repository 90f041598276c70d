// Where the temporary tensors of one sequence of steps lie in the arena.
#pragma once

#include "session/arena.h"
#include "session/values.h"

namespace bridge {

class Layout {
 public:
  // Call for each step, in run order.
  void Add(const Values &values, const Ids &inputs, const Ids &outputs);
  // A step whose output is the memory of its input.
  void AddView(const Values &values, uint32_t input, uint32_t output);
  // `alive` tensors can still be read after the last step.
  void Finish(const Ids &alive = {});

  // Points the tensors into `arena`, which grows if it must.
  void Bind(Values &values, Buffer &arena) const;
  // Call before each run: a caller may have given an input or a weight other memory.
  void BindViews(Values &values) const;

 private:
  void Read(const Ids &tensors);

  static constexpr int kNoBlock = -1;
  std::vector<int> block_of_;
  std::vector<Block> blocks_;
  std::vector<std::pair<uint32_t, uint32_t>> views_;
  size_t steps_ = 0, size_ = 0;
};

}  // namespace bridge

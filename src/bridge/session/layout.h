// The memory planner. It packs blocks with known lifetimes into one allocation, the arena, so that two blocks share
// bytes only if they are never alive at the same time.
#pragma once

#include "session/values.h"

namespace bridge {

struct Block {
  size_t size;        // In bytes.
  size_t first_step;  // The step that writes the block.
  size_t last_step;   // The last step that reads it.
  size_t offset = 0;  // From the start of the arena.
};

// Sets each block's offset to a multiple of the cache line, and returns the size that the arena needs.
size_t PlaceBlocks(std::vector<Block> &blocks);

// The place of each temporary tensor of one sequence of steps. Call `Add` or `AddView` for each step in run order, then
// `Finish`, and then `Bind` before running the steps.
class Layout {
 public:
  // Records the next step, which reads `inputs` and writes `outputs`.
  void Add(const Values &values, const Ids &inputs, const Ids &outputs);
  // Records a step, such as a reshape, whose output shares the memory of its input.
  void AddView(const Values &values, uint32_t input, uint32_t output);
  // Assigns the offsets. The tensors in `alive` can still be read after the last step.
  void Finish(const Ids &alive = {});
  // Takes over blocks that were placed elsewhere. No tensor lies in one until `Assign` says so.
  void Replace(std::vector<Block> blocks, size_t arena_size);
  // Makes `Bind` point the tensor at that block, unless it has one.
  void Assign(uint32_t id, size_t block);
  size_t arena_size() const { return arena_size_; }
  size_t OffsetOf(size_t block) const { return blocks_[block].offset; }

  // Points the tensors into `arena`, which grows if it must.
  void Bind(Values &values, Buffer &arena) const;
  // Points each view of a tensor outside the arena at that tensor's data. Call it before each run, since a caller may
  // have given an input or a weight other memory.
  void BindViews(Values &values) const;

 private:
  // Extends the tensors' lifetimes to the current step.
  void MarkUsed(const Ids &tensors);

  static constexpr int kNoBlock = -1;
  std::vector<int> block_of_;  // For each tensor, its index in `blocks_`, or kNoBlock.
  std::vector<Block> blocks_;
  std::vector<std::pair<uint32_t, uint32_t>> external_views_;  // The input and output of each view outside the arena.
  size_t current_step_ = 0;
  size_t arena_size_ = 0;
};

}  // namespace bridge

// Finds the lifetime of each temporary tensor from the steps that use it, and has arena.h place the tensors.
#include "session/layout.h"

namespace bridge {

void Layout::MarkUsed(const Ids &tensors) {
  for (uint32_t id : tensors) {
    if (id < block_of_.size() && block_of_[id] != kNoBlock) blocks_[block_of_[id]].last_step = current_step_;
  }
}

void Layout::Add(const Values &values, const Ids &inputs, const Ids &outputs) {
  block_of_.resize(values.size(), kNoBlock);
  MarkUsed(inputs);
  for (uint32_t id : outputs) {
    if (!values.IsTemporary(id) || block_of_[id] != kNoBlock) continue;
    block_of_[id] = blocks_.size();
    blocks_.push_back({values[id].Size(), current_step_, current_step_});
  }
  MarkUsed(outputs);  // An output may have a block from an earlier step.
  ++current_step_;
}

void Layout::AddView(const Values &values, uint32_t input, uint32_t output) {
  block_of_.resize(values.size(), kNoBlock);
  block_of_[output] = block_of_[input];
  if (block_of_[input] == kNoBlock) external_views_.emplace_back(input, output);
}

void Layout::BindViews(Values &values) const {
  for (const auto &[input, output] : external_views_) Borrow(values[output], values[input].data);
}

void Layout::Finish(const Ids &alive) {
  MarkUsed(alive);
  arena_size_ = PlaceBlocks(blocks_);
}

void Layout::Replace(std::vector<Block> blocks, size_t arena_size) {
  blocks_ = std::move(blocks);
  arena_size_ = arena_size;
  std::fill(block_of_.begin(), block_of_.end(), kNoBlock);
}

void Layout::Assign(uint32_t id, size_t block) {
  if (block_of_[id] == kNoBlock) block_of_[id] = block;
}

void Layout::Bind(Values &values, Buffer &arena) const {
  for (size_t id = 0; id < values.size(); ++id) {
    if (values.IsTemporary(id)) Borrow(values[id], nullptr);
  }
  arena.Reserve(arena_size_);
  for (size_t id = 0; id < block_of_.size(); ++id) {
    if (block_of_[id] != kNoBlock) Borrow(values[id], arena.data() + blocks_[block_of_[id]].offset);
  }
}

}  // namespace bridge

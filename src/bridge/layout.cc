#include "layout.h"

namespace bridge {

void Layout::Read(const Ids &tensors) {
  for (uint32_t id : tensors) {
    if (id < block_of_.size() && block_of_[id] != kNoBlock) blocks_[block_of_[id]].last = steps_;
  }
}

void Layout::Add(const Values &values, const Ids &inputs, const Ids &outputs) {
  block_of_.resize(values.size(), kNoBlock);
  Read(inputs);
  for (uint32_t id : outputs) {
    if (!values.IsTemporary(id)) continue;
    block_of_[id] = blocks_.size();
    blocks_.push_back({values[id].Size(), steps_, steps_});
  }
  ++steps_;
}

void Layout::Finish(const Ids &alive) {
  Read(alive);
  size_ = PlaceBlocks(blocks_);
}

void Layout::Bind(Values &values, Buffer &arena) const {
  for (size_t id = 0; id < values.size(); ++id) {
    if (values.IsTemporary(id)) Lend(values[id], nullptr);
  }
  arena.Reserve(size_);
  for (size_t id = 0; id < block_of_.size(); ++id) {
    if (block_of_[id] != kNoBlock) Lend(values[id], arena.data() + blocks_[block_of_[id]].offset);
  }
}

}  // namespace bridge

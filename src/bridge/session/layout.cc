// Finds the lifetime of each temporary tensor from the steps that use it, and assigns offsets in the arena. The largest
// blocks get a tight but slow search, and any others a fast one.
#include "session/layout.h"

#include <queue>

namespace bridge {
namespace {

using Blocks = std::vector<Block *>;

// Puts each block in the lowest gap that is large enough and is free for its whole lifetime. Returns the arena's size.
// The time grows with the square of the number of blocks.
size_t PlaceFirstFit(const Blocks &largest_first) {
  const auto by_offset = [](Block *a, Block *b) { return a->offset < b->offset; };
  Blocks placed;  // Sorted by offset.
  size_t arena_size = 0;
  for (Block *block : largest_first) {
    block->offset = 0;
    for (const Block *other : placed) {
      if (block->last_step < other->first_step || other->last_step < block->first_step) continue;
      if (block->offset + block->size <= other->offset) break;
      block->offset = std::max(block->offset, RoundUp(other->offset + other->size, kCacheLine));
    }
    placed.insert(std::upper_bound(placed.begin(), placed.end(), block, by_offset), block);
    arena_size = std::max(arena_size, block->offset + block->size);
  }
  return arena_size;
}

// Places the blocks behind the first `arena_size` bytes, and returns the new size. A block reuses the slot of a dead
// block of the same size if there is one, and otherwise extends the arena.
size_t PlaceBySize(Blocks blocks, size_t arena_size) {
  using Slot = std::pair<size_t, size_t>;  // The last step of the block in the slot, and the slot's offset.
  using EarliestFirst = std::priority_queue<Slot, std::vector<Slot>, std::greater<>>;
  std::map<size_t, EarliestFirst> slots_by_size;
  std::stable_sort(blocks.begin(), blocks.end(), [](Block *a, Block *b) { return a->first_step < b->first_step; });
  for (Block *block : blocks) {
    const size_t slot_size = RoundUp(block->size, kCacheLine);
    EarliestFirst &slots = slots_by_size[slot_size];
    const bool has_free_slot = !slots.empty() && slots.top().first < block->first_step;
    if (has_free_slot) {
      block->offset = slots.top().second;
      slots.pop();
    } else {
      block->offset = RoundUp(arena_size, kCacheLine);
      arena_size = block->offset + slot_size;
    }
    slots.emplace(block->last_step, block->offset);
  }
  return arena_size;
}

}  // namespace

size_t PlaceBlocks(std::vector<Block> &blocks) {
  constexpr size_t kMaxFirstFitBlocks = 4096;
  Blocks sorted;
  for (Block &block : blocks) sorted.push_back(&block);
  std::stable_sort(sorted.begin(), sorted.end(), [](Block *a, Block *b) { return a->size > b->size; });
  const auto first_small = sorted.begin() + std::min(sorted.size(), kMaxFirstFitBlocks);
  const size_t size_for_large = PlaceFirstFit({sorted.begin(), first_small});
  return PlaceBySize({first_small, sorted.end()}, size_for_large);
}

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

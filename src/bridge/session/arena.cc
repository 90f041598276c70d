// Assigns offsets in the arena. The largest blocks get a tight but slow search, and any others a fast one.
#include "session/arena.h"

#include <algorithm>
#include <map>
#include <queue>

#include "session/buffer.h"

namespace bridge {
namespace {

using Blocks = std::vector<Block *>;

bool LifetimesOverlap(const Block &a, const Block &b) {
  return a.first_step <= b.last_step && b.first_step <= a.last_step;
}

// Puts each block in the lowest gap that is large enough and is free for its whole lifetime. Returns the arena's size.
// The time grows with the square of the number of blocks.
size_t PlaceFirstFit(const Blocks &largest_first) {
  const auto by_offset = [](Block *a, Block *b) { return a->offset < b->offset; };
  Blocks placed;  // Sorted by offset.
  size_t arena_size = 0;
  for (Block *block : largest_first) {
    block->offset = 0;
    for (const Block *other : placed) {
      if (!LifetimesOverlap(*block, *other)) continue;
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

}  // namespace bridge

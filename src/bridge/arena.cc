#include "arena.h"

#include <algorithm>

#include "buffer.h"

namespace bridge {

// Largest first, each in the lowest gap that fits.
size_t PlaceBlocks(std::vector<Block> &blocks) {
  std::vector<Block *> waiting, placed;
  for (Block &block : blocks) waiting.push_back(&block);
  std::stable_sort(waiting.begin(), waiting.end(), [](Block *a, Block *b) { return a->size > b->size; });
  size_t total = 0;
  for (Block *block : waiting) {
    block->offset = 0;
    for (const Block *other : placed) {
      if (other->last < block->first || block->last < other->first) continue;
      if (block->offset + block->size <= other->offset) break;
      block->offset = std::max(block->offset, RoundUp(other->offset + other->size, kCacheLine));
    }
    placed.insert(
        std::upper_bound(placed.begin(), placed.end(), block, [](Block *a, Block *b) { return a->offset < b->offset; }),
        block);
    total = std::max(total, block->offset + block->size);
  }
  return total;
}

}  // namespace bridge

#include "session/arena.h"

#include <algorithm>
#include <map>
#include <queue>

#include "session/buffer.h"

namespace bridge {
namespace {

using Blocks = std::vector<Block *>;

// Each in the lowest gap that fits. The time grows with the square of their number.
size_t PlaceTightly(const Blocks &largest_first) {
  Blocks placed;
  size_t total = 0;
  for (Block *block : largest_first) {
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

// From `total` on, each in the place of one of its own size that has ended.
size_t PlaceQuickly(Blocks blocks, size_t total) {
  using Place = std::pair<size_t, size_t>;  // The last step of its block, and its offset.
  std::map<size_t, std::priority_queue<Place, std::vector<Place>, std::greater<>>> by_size;
  std::stable_sort(blocks.begin(), blocks.end(), [](Block *a, Block *b) { return a->first < b->first; });
  for (Block *block : blocks) {
    auto &places = by_size[RoundUp(block->size, kCacheLine)];
    if (!places.empty() && places.top().first < block->first) {
      block->offset = places.top().second;
      places.pop();
    } else {
      block->offset = RoundUp(total, kCacheLine);
      total = block->offset + RoundUp(block->size, kCacheLine);
    }
    places.emplace(block->last, block->offset);
  }
  return total;
}

}  // namespace

size_t PlaceBlocks(std::vector<Block> &blocks) {
  constexpr size_t kMostPlacedTightly = 4096;
  Blocks all;
  for (Block &block : blocks) all.push_back(&block);
  std::stable_sort(all.begin(), all.end(), [](Block *a, Block *b) { return a->size > b->size; });
  const auto small = all.begin() + std::min(all.size(), kMostPlacedTightly);
  return PlaceQuickly({small, all.end()}, PlaceTightly({all.begin(), small}));
}

}  // namespace bridge

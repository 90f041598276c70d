// The memory planner. It packs blocks with known lifetimes into one allocation, the arena, so that two blocks share
// bytes only if they are never alive at the same time.
#pragma once

#include <cstddef>
#include <vector>

namespace bridge {

struct Block {
  size_t size;        // In bytes.
  size_t first_step;  // The step that writes the block.
  size_t last_step;   // The last step that reads it.
  size_t offset = 0;  // From the start of the arena.
};

// Sets each block's offset to a multiple of the cache line, and returns the size that the arena needs.
size_t PlaceBlocks(std::vector<Block> &blocks);

}  // namespace bridge

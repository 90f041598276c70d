// Places blocks in one allocation, so that two share bytes only if they are never alive together.
#pragma once

#include <cstddef>
#include <vector>

namespace bridge {

struct Block {
  size_t size;
  size_t first, last;  // The steps at which it is written and last read.
  size_t offset = 0;
};

// Sets the offsets and returns the size of the whole.
size_t PlaceBlocks(std::vector<Block> &blocks);

}  // namespace bridge

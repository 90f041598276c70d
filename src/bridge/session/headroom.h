// Asks ahead whether allocations can fail, where a failure would be hard to recover from.
#pragma once

#include <cstddef>

namespace bridge {

// Whether the process's limits let it allocate that many more bytes. It allocates nothing.
bool HasHeadroom(size_t bytes);

// Whether there is room for the stacks of that many more threads, and for their first allocations.
bool HasHeadroomForThreads(int count);

}  // namespace bridge

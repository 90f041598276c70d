// Checks in advance whether memory can be allocated, for places where a failed allocation would be hard to recover
// from.
#pragma once

#include <cstddef>

namespace bridge {

// Whether the process's limits let it allocate `bytes` more. Nothing stays allocated.
bool HasHeadroom(size_t bytes);

// Whether there is room for the stacks of `count` more threads, and for their first allocations.
bool HasHeadroomForThreads(int count);

}  // namespace bridge

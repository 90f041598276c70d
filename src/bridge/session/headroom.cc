// Tests the process's memory limits by mapping address space, without touching it, and unmapping it again.
#include "session/headroom.h"

#include <pthread.h>
#include <sys/mman.h>

namespace bridge {

bool HasHeadroom(size_t bytes) {
  void *block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return false;
  munmap(block, bytes);
  return true;
}

bool HasHeadroomForThreads(int count) {
  if (count < 1) return true;
  constexpr size_t kFirstAllocationBytes = 1 << 20;
  size_t stack_bytes = 0;
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack_bytes);
  pthread_attr_destroy(&defaults);
  return HasHeadroom(count * (stack_bytes + kFirstAllocationBytes));
}

}  // namespace bridge

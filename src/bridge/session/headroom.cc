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
  constexpr size_t kFirstAllocations = 1 << 20;
  size_t stack = 0;
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack);
  pthread_attr_destroy(&defaults);
  return count < 1 || HasHeadroom(count * (stack + kFirstAllocations));
}

}  // namespace bridge

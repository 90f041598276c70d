// Memory allocation: `Buffer` for the bridge's own data, malloc'd copies for callers of the C API, and checks in
// advance for places where a failed allocation would be hard to recover from.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "api/failure.h"

namespace bridge {

constexpr size_t kCacheLine = 64;

constexpr size_t RoundUp(size_t size, size_t step) { return (size + step - 1) / step * step; }

// Owns a block of zero-initialized memory that is aligned to a cache line. There is padding behind it, because vector
// kernels read a little past the end of their data.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) : size_(size) {
    RequirePhysicalMemory(size);
    block_.reset(static_cast<char *>(calloc(size + kPadding, 1)), free);
    if (!block_) throw std::bad_alloc();
    RequestHugePages();
  }
  Buffer(Buffer &&) = default;
  Buffer &operator=(Buffer &&) = default;

  char *data() const { return block_.get() + BytesToBoundary(kCacheLine); }
  float *floats() const { return reinterpret_cast<float *>(data()); }
  size_t size() const { return block_ ? size_ : 0; }
  // Returns a handle that keeps the present block alive.
  std::shared_ptr<const void> owner() const { return block_; }

  // Makes the buffer at least `size` bytes long. If it has to grow, its contents are lost.
  void Reserve(size_t size) {
    if (block_ && size <= size_) return;
    block_.reset();  // Free the old block first, so that the two never exist together.
    *this = Buffer(size);
  }

 private:
  static constexpr size_t kPadding = 5 * kCacheLine;  // One line is for the alignment, and the rest for over-reads.

  // Linux would grant more memory than the machine has, and kill the process when the first step touches it.
  static void RequirePhysicalMemory(size_t size) {
    constexpr size_t kMiB = 1 << 20;
    static const size_t physical = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    if (size <= physical) return;
    throw Failure(kMSStatusLiteMemoryFailed, "the model needs " + std::to_string(size / kMiB) +
                                                 " MiB in one block, and this machine has " +
                                                 std::to_string(physical / kMiB) + " MiB");
  }

  // Returns the distance from the start of the block to the next multiple of `alignment`, a power of two.
  size_t BytesToBoundary(size_t alignment) const { return -reinterpret_cast<uintptr_t>(block_.get()) % alignment; }

  // With small pages, a pass over a large tensor waits for the page tables. The request covers only the huge pages that
  // lie wholly inside the block.
  void RequestHugePages() const {
    constexpr size_t kHugePage = 2 << 20;
    const size_t skipped = BytesToBoundary(kHugePage);
    if (size_ < skipped + kHugePage) return;
    madvise(block_.get() + skipped, (size_ - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }

  std::shared_ptr<char> block_;
  size_t size_ = 0;
};

// Returns a copy for a C caller to free. It is never null, even if `count` is 0.
template <class T>
T *MallocCopy(const T *items, size_t count) {
  auto *copy = static_cast<T *>(malloc(count * sizeof(T) + 1));
  if (!copy) throw std::bad_alloc();
  if (count) memcpy(copy, items, count * sizeof(T));
  return copy;
}

inline char *MallocString(const std::string &text) { return MallocCopy(text.c_str(), text.size() + 1); }

// Whether the process's limits let it allocate `bytes` more. The test maps address space, and does not touch it.
inline bool HasHeadroom(size_t bytes) {
  void *block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block != MAP_FAILED) munmap(block, bytes);
  return block != MAP_FAILED;
}

// Whether there is room for the stacks of `count` more threads, and for their first allocations.
inline bool HasHeadroomForThreads(int count) {
  constexpr size_t kFirstAllocationBytes = 1 << 20;
  size_t stack_bytes = 0;
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack_bytes);
  pthread_attr_destroy(&defaults);
  return count < 1 || HasHeadroom(count * (stack_bytes + kFirstAllocationBytes));
}

}  // namespace bridge

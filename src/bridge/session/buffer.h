// Aligned memory with one owner.
#pragma once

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

// Zeroed. Vector kernels read a little past the end of their data, so there is slack behind it.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) : size_(size) {
    // Linux would grant more than it has, and kill the process at the first step.
    static const size_t physical = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    if (size > physical) {
      throw Failure(kMSStatusLiteMemoryFailed, "the model needs " + std::to_string(size >> 20) +
                                                   " MiB in one block, and this machine has " +
                                                   std::to_string(physical >> 20) + " MiB");
    }
    block_.reset(static_cast<char *>(calloc(size + 5 * kCacheLine, 1)));
    if (!block_) throw std::bad_alloc();
    // With small pages, a pass over a large tensor waits for the page tables. Only whole pages inside are asked for.
    constexpr size_t kLargePage = 2 << 20;
    const size_t skipped = -reinterpret_cast<uintptr_t>(block_.get()) % kLargePage;
    if (size >= skipped + kLargePage)
      madvise(block_.get() + skipped, (size - skipped) / kLargePage * kLargePage, MADV_HUGEPAGE);
  }

  char *data() const {
    char *start = block_.get();
    return start + (-reinterpret_cast<uintptr_t>(start) % kCacheLine);
  }
  float *floats() const { return reinterpret_cast<float *>(data()); }
  size_t size() const { return block_ ? size_ : 0; }

  // Growing loses the contents.
  void Reserve(size_t size) {
    if (block_ && size <= size_) return;
    block_.reset();
    *this = Buffer(size);
  }

 private:
  struct Free {
    void operator()(char *block) const { free(block); }
  };
  std::unique_ptr<char, Free> block_;
  size_t size_ = 0;
};

// A copy for a C caller to free.
template <class T>
T *MallocCopy(const T *items, size_t count) {
  auto *copy = static_cast<T *>(malloc(count * sizeof(T) + 1));
  if (!copy) throw std::bad_alloc();
  if (count) memcpy(copy, items, count * sizeof(T));
  return copy;
}

}  // namespace bridge

// Prefetches the next block of a weight matrix a few cache lines at a time, while the current block is multiplied.
#pragma once

#include <cstddef>

namespace bridge {

// The methods are always inlined, so that the linker cannot pick a copy that was built for AVX-512.
class Prefetcher {
 public:
  // The block is `rows` rows of `length` bytes, `stride` bytes apart. It is fetched at an even pace, and completely
  // when the calls to Advance add up to `total_work`.
  __attribute__((always_inline)) Prefetcher(const void *data, size_t rows, size_t length, size_t stride,
                                            size_t total_work)
      : row_(static_cast<const char *>(data)),
        rows_left_(length ? rows : 0),
        length_(length),
        stride_(stride),
        lines_per_work_(1.f * rows * (length / kLineBytes + 1) / total_work) {}

  __attribute__((always_inline)) void Advance(size_t work) {
    lines_due_ += lines_per_work_ * work;
    int lines = lines_due_;
    lines_due_ -= lines;
    while (lines-- && rows_left_) {
      // A row need not be aligned, so its last byte may lie in one more line.
      const bool row_ends = offset_ + 1 >= length_;
      __builtin_prefetch(row_ + (row_ends ? length_ - 1 : offset_), /*write=*/0, /*locality=*/2);
      offset_ = row_ends ? 0 : offset_ + kLineBytes;
      if (row_ends) {
        row_ += stride_;
        --rows_left_;
      }
    }
  }

 private:
  static constexpr size_t kLineBytes = 64;
  const char *row_;
  size_t rows_left_, length_, stride_, offset_ = 0;
  float lines_per_work_, lines_due_ = 0;
};

}  // namespace bridge

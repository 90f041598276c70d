// Fetches the next block of a weight from memory, a little at a time, while the one before is multiplied.
#pragma once

#include <cstddef>

namespace bridge {

class Lookahead {
 public:
  // `rows` runs of `length` bytes, `step` bytes apart. All are fetched once the calls to Fetch add up to `work`.
  __attribute__((always_inline)) Lookahead(const void *data, size_t rows, size_t length, size_t step, size_t work)
      : row_(static_cast<const char *>(data)),
        rows_(length ? rows : 0),
        length_(length),
        step_(step),
        rate_(1.f * rows * (length / kLine + 1) / work) {}

  __attribute__((always_inline)) void Fetch(size_t work) {
    due_ += rate_ * work;
    int lines = due_;
    for (due_ -= lines; lines-- && rows_;) {
      const bool ends = at_ + 1 >= length_;
      __builtin_prefetch(row_ + (ends ? length_ - 1 : at_), 0, 2);
      at_ = ends ? 0 : at_ + kLine;
      if (ends) row_ += step_, --rows_;
    }
  }

 private:
  static constexpr size_t kLine = 64;
  const char *row_;
  size_t rows_, length_, step_, at_ = 0;
  float rate_, due_ = 0;
};

}  // namespace bridge

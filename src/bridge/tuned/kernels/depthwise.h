// Depthwise convolution and its gradients. They are no matrix products, and the library's gradients are scalar.
#pragma once

#include "tuned/kernels/window.h"
#include "tuned/simd/lanes.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

class Depthwise {
 public:
  Depthwise(const Window &window, bool forward);

  // The same three as Convolution's.
  size_t PackedFloats() const { return window_.taps() * window_.inputs; }
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  // Evenly spaced pixels of a row that meet the same taps of the filter. `taps` are those of the first.
  struct Series {
    size_t first, count;
    std::vector<Tap> taps;
  };

  Window window_;
  bool forward_;
  Taps rows_;
  std::vector<Series> series_;
};

void DepthwiseFilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters);

}  // namespace bridge

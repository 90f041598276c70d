// Depthwise convolution and its gradients. They cannot run as matmuls, and the library's gradients are scalar.
#pragma once

#include "tuned/kernels/clamp.h"
#include "tuned/kernels/window.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

class Depthwise {
 public:
  Depthwise(const Window &window, Direction direction);

  // These three work as Convolution's do. The packed layout is taps by channels.
  size_t PackedFloats() const { return window_.taps() * window_.in_channels; }
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  // Evenly spaced pixels of a result's row that use the same columns of the filter. `taps` are those of the first.
  struct Series {
    size_t first, count;
    std::vector<Tap> taps;
  };

  Window window_;
  bool forward_;
  Taps row_taps_;  // The taps for each row of the result.
  std::vector<Series> series_;
};

void DepthwiseFilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters);

}  // namespace bridge

// Convolution and its gradients as matrix products, by the way that suits the shapes.
//
// The usual way copies no windows and does no work on padding. The rows of each product are the images of the batch at
// one position, so a run of taps is a run of memory.
#pragma once

#include "tuned/kernels/tiles.h"
#include "tuned/kernels/window.h"

namespace bridge {

class Convolution {
 public:
  // The gradient of the input is a convolution too: of the output's gradient, with the filters turned round.
  enum Direction { kForward, kBackward };
  Convolution(const Window &window, Direction direction);

  size_t PackedFloats() const { return window_.groups * Panels::Floats(depth_, columns_); }
  // `scales`, if given, multiplies each filter of a forward convolution.
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  // Taps that follow each other both in the image and in the packed filters.
  struct Stretch {
    int filter, image, count;
  };

  Panels PanelsOf(float *packed, size_t group) const {
    return {packed + group * Panels::Floats(depth_, columns_), depth_, columns_};
  }
  void RunPosition(size_t position, const float *from, size_t images, const Panels &panels, const Result &result,
                   Scratch &scratch) const;
  void RunByPosition(ThreadPool &pool, const float *from, float *packed, const Result &result) const;
  void RunByWindows(ThreadPool &pool, const float *from, float *packed, const Result &result) const;
  void RunByImage(ThreadPool &pool, const float *from, float *packed, const Result &result) const;
  void RunByRow(ThreadPool &pool, const float *from, float *packed, const Result &result) const;
  double cost() const { return ProductCost(window_.multiplications()) + MovingCost(window_.floats()); }

  Window window_;
  bool forward_;
  size_t channels_, columns_, depth_;  // Of one group: read at each tap, written, and read in all.
  Taps rows_;
  std::vector<std::vector<Stretch>> stretches_;
};

void FilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters);

}  // namespace bridge

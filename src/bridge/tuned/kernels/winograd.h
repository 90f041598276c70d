// A convolution by Winograd's minimal filtering: fewer multiplications, for more rounding.
//
// Each *patch* of the output comes from a patch of the input. That and the filters are transformed into some *points*.
// Each point is then one matmul over the channels, and an inverse transform gives the output's pixels.
#pragma once

#include <optional>

#include "tuned/kernels/convolution.h"

namespace bridge {

class Winograd {
 public:
  struct Method;

  // Returns nothing if no method fits the window, or if a plain convolution would be about as fast.
  static std::optional<Winograd> For(Window window, Direction direction);

  // These three work as Convolution's do.
  size_t PackedFloats() const { return matrices_ * MatrixStep(window_.out_channels) + window_.out_channels; }
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;
  size_t ScratchFloats() const { return points_ * band_ * (depth_ + block_) + window_.taps() * MatrixStep(block_); }

 private:
  Winograd(const Window &window, Direction direction, const Method &method);
  size_t MatrixStep(size_t columns) const { return Panels::Floats(depth_, columns) + kLineFloats; }
  void RunBand(size_t first, size_t left, size_t right, const float *from, float *packed, const MatmulOutput &result,
               Scratch &scratch) const;

  Window window_;
  bool forward_;
  const Method *method_;
  size_t points_, patches_, depth_;
  size_t band_, block_;  // So many patches and output channels are computed at once.
  // The packed filters are a matrix for each point, or else one for each tap, and then a scale for each filter. Taps
  // take a fraction of the memory, but have to be transformed as they are used.
  size_t matrices_;
  double cost_;
};

}  // namespace bridge

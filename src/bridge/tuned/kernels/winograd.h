// A 3×3 convolution by Winograd's minimal filtering: fewer multiplications, for larger filters and more rounding.
//
// Each square of the output comes from a square of the input that is two pixels wider. That square and the filters are
// transformed into as many *points* as the square has pixels. Each point is then one matmul over the channels, and an
// inverse transform gives the output's pixels.
#pragma once

#include <optional>

#include "tuned/kernels/tiles.h"
#include "tuned/kernels/window.h"

namespace bridge {

class Winograd {
 public:
  // Returns nothing if the window is not 3×3 with a stride of 1, or if a plain convolution would be about as fast.
  static std::optional<Winograd> For(const Window &window);

  size_t PackedFloats() const { return points() * Panels::Floats(window_.in_channels, window_.out_channels); }
  // These work as Convolution's do.
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  Winograd(const Window &window, int side) : window_(window), side_(side) {}

  size_t points() const { return (side_ + 2) * (side_ + 2); }
  size_t squares() const { return window_.batch * CeilDiv(window_.y.output, side_) * CeilDiv(window_.x.output, side_); }
  double cost() const;
  Panels PanelsOf(float *packed, size_t point) const {
    return {packed + point * Panels::Floats(window_.in_channels, window_.out_channels), window_.in_channels,
            window_.out_channels};
  }
  template <int kSide>
  void RunSquares(size_t first, size_t count, const float *from, float *packed, const MatmulOutput &result,
                  Scratch &scratch) const;

  Window window_;
  int side_;  // The side of an output square: 2 or 4.
};

}  // namespace bridge

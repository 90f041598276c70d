// A 3×3 convolution by Winograd's minimal filtering: fewer multiplications, for larger filters and more rounding.
//
// Each square of the output comes from a square of the input that is two pixels wider. Once both the squares and the
// filters are transformed, each of a square's points is one matrix product over the channels.
#pragma once

#include <optional>

#include "tuned/kernels/tiles.h"
#include "tuned/kernels/window.h"

namespace bridge {

class Winograd {
 public:
  // Nothing if the window is of another kind, or if a plain convolution would be about as fast.
  static std::optional<Winograd> For(const Window &window);

  size_t PackedFloats() const { return points() * Panels::Floats(window_.inputs, window_.outputs); }
  // `scales`, if given, multiplies each filter.
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  Winograd(const Window &window, int side) : window_(window), side_(side) {}

  size_t points() const { return (side_ + 2) * (side_ + 2); }
  size_t squares() const { return window_.batch * CeilDiv(window_.y.output, side_) * CeilDiv(window_.x.output, side_); }
  double cost() const;
  Panels PanelsOf(float *packed, size_t point) const {
    return {packed + point * Panels::Floats(window_.inputs, window_.outputs), window_.inputs, window_.outputs};
  }
  template <int kSide>
  void RunSquares(size_t first, size_t count, const float *from, float *packed, const Result &result,
                  Scratch &scratch) const;

  Window window_;
  int side_;  // Of a square of the output: 2 or 4.
};

}  // namespace bridge

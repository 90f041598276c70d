// Where a kernel's result goes, and what is done to it on the way to memory.
#pragma once

#include <cstddef>
#include <limits>

namespace bridge {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The bounds of an activation. That of a step or a MatmulOutput is always one of the three below.
struct Clamp {
  // NaN stays NaN.
  float Apply(float value) const {
    value = value < low ? low : value;
    return value > high ? high : value;
  }
  bool operator==(Clamp other) const { return low == other.low && high == other.high; }
  bool operator!=(Clamp other) const { return !(*this == other); }

  float low, high;
};
inline constexpr Clamp kNoClamp{-kInfinity, kInfinity}, kRelu{0, kInfinity}, kRelu6{0, 6};

// The result of a matmul or a convolution, which has a row for each pixel.
struct MatmulOutput {
  float *data;
  size_t stride;
  const float *bias = nullptr;  // It must be readable up to the next multiple of kMaxLanes.
  Clamp clamp = kNoClamp;
  bool accumulate = false;  // The result is added to what `data` holds, in place of the bias.

  MatmulOutput At(size_t row, size_t column) const {
    return {data + row * stride + column, stride, bias ? bias + column : nullptr, clamp, accumulate};
  }
  // Returns the output for one of several matmuls that add up to the result. Only the last one clamps.
  MatmulOutput Term(bool is_first, bool is_last) const {
    return {data, stride, bias, is_last ? clamp : kNoClamp, accumulate || !is_first};
  }
};

}  // namespace bridge

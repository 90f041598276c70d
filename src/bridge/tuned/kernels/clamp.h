// ReLU and ReLU6, the activations that kernels apply to their results on the way to memory.
#pragma once

#include <limits>

namespace bridge {

// The values are those of the file format's activation types, so an attribute can be cast and checked with IsValid.
enum class Clamp { kNone = 0, kRelu = 1, kRelu6 = 3 };

constexpr bool IsValid(Clamp clamp) { return clamp == Clamp::kNone || clamp == Clamp::kRelu || clamp == Clamp::kRelu6; }

struct ClampBounds {
  explicit ClampBounds(Clamp clamp)
      : low(clamp == Clamp::kNone ? -kInfinity : 0), high(clamp == Clamp::kRelu6 ? 6 : kInfinity) {}

  // Clamps a float or a vector. NaN stays NaN.
  template <class T>
  T Apply(T value) const {
    value = value < low ? T{} + low : value;
    return value > high ? T{} + high : value;
  }

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  float low, high;
};

}  // namespace bridge

// Exp, sigmoid, tanh, erf and the normal distribution for vectors. Each is within a few roundings of the exact value.
#pragma once

#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// The exponential of this still fits a float, and that of its negative counts as 0.
constexpr float kExpLimit = 88;

// Splits exp(x) into power * (1 + rest), where `power` is a power of two, or 0 if that would be subnormal. `x` must not
// exceed kExpLimit.
struct ExpParts {
  BRIDGE_INLINE explicit ExpParts(Vector x) {
    // Adding kRounder rounds to an integer, and leaves it in the low bits with a float's exponent bias added.
    constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
    constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;  // Their sum is ln 2.
    constexpr int kMantissaBits = 23;
    x = AtLeast(x, Splat(-kExpLimit));
    const Vector shifted = x * kLog2E + kRounder;
    const Vector exponent = shifted - kRounder;
    const Vector r = x - exponent * kLn2High - exponent * kLn2Low;
    power = Vector(IntVector(shifted) << kMantissaBits);
    // This polynomial approximates exp(r) - 1.
    rest = r + r * r * (0.5f + r * (0.16666519f + r * (0.04166685f + r * (0.0083689f + r * 0.00138992f))));
  }
  Vector power, rest;
};

// Returns exp(x) for `x` up to kExpLimit.
BRIDGE_INLINE Vector BoundedExp(Vector x) {
  const ExpParts e(x);
  return e.power * e.rest + e.power;
}

// Above the limit it computes e * exp(x - 1), which overflows to infinity where it should.
BRIDGE_INLINE Vector Exp(Vector x) {
  constexpr float kE = 2.71828183f;
  return BoundedExp(x > kExpLimit ? AtMost(x - 1, Splat(kExpLimit)) : x) * (x > kExpLimit ? Splat(kE) : Splat(1));
}

BRIDGE_INLINE Vector Sigmoid(Vector x) {
  const Vector exponential = BoundedExp(-Abs(x));
  return (x < 0 ? exponential : Splat(1)) / (1 + exponential);
}

// tanh(x) = expm1(2x) / (expm1(2x) + 2), which stays accurate near 0. From x = 10 on it rounds to 1.
BRIDGE_INLINE Vector Tanh(Vector x) {
  const ExpParts e(AtMost(x + x, Splat(20)));
  const Vector expm1 = e.power * e.rest + (e.power - 1);
  return expm1 / (expm1 + 2);
}

// Returns erfc(size) / exp(-size²), by formula 7.1.26 of Abramowitz and Stegun. erfc is then within 1.5e-7.
BRIDGE_INLINE Vector ScaledErfc(Vector size) {
  const Vector t = 1 / (1 + size * 0.3275911f);
  return t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
}

// Below |x| = 1/4, where 1 - erfc would cancel, it takes the Taylor series.
BRIDGE_INLINE Vector Erf(Vector x) {
  const Vector square = x * x;
  const Vector magnitude = 1 - ScaledErfc(Abs(x)) * BoundedExp(-square);
  const Vector series = x * (1.12837917f + square * (-0.376126389f + square * (0.112837917f - square * 0.0268661706f)));
  return square < 0.0625f ? series : (x < 0 ? -magnitude : magnitude);
}

// The cumulative distribution function and the density of the standard normal distribution at x.
struct NormalDistribution {
  BRIDGE_INLINE explicit NormalDistribution(Vector x) {
    constexpr float kInverseSqrt2 = 0.707106781f, kInverseSqrt2Pi = 0.398942280f;
    const Vector bell = BoundedExp(x * x * -0.5f);
    const Vector tail = ScaledErfc(Abs(x) * kInverseSqrt2) * 0.5f * bell;
    cdf = x < 0 ? tail : 1 - tail;
    density = bell * kInverseSqrt2Pi;
  }
  Vector cdf, density;
};

}  // namespace
}  // namespace bridge

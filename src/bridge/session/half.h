// Conversions between float and IEEE half precision, which has a sign bit, 5 bits of exponent and 10 of mantissa. The
// library's own conversion truncates, and is wrong below 2^-14.
#pragma once

#include <cmath>
#include <cstdint>

namespace bridge {
namespace float16 {

constexpr uint16_t kSignBit = 0x8000;
constexpr uint16_t kInfinity = 0x7c00;
constexpr uint16_t kNan = 0x7e00;
constexpr int kMantissaBits = 10;
constexpr int kImplicitOne = 1 << kMantissaBits;  // The leading bit of a normal number, which is not stored.
constexpr int kExponentMask = 31;                 // As an exponent field, this marks an infinity or a NaN.
constexpr int kExponentBias = 15;
constexpr int kMinExponent = -14;  // That of the smallest normal number, and of all subnormal numbers.
constexpr float kMinNormal = 0x1p-14f;
constexpr float kOverflow = 65520;  // The smallest magnitude that rounds to infinity.

}  // namespace float16

// Rounds to the nearest half-precision number, and returns its bits.
inline uint16_t ToHalf(float value) {
  using namespace float16;
  const uint16_t sign = std::signbit(value) ? kSignBit : 0;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return sign | kNan;
  if (magnitude >= kOverflow) return sign | kInfinity;
  const int exponent = magnitude < kMinNormal ? kMinExponent : std::ilogb(magnitude);
  const long significand = std::lrint(std::ldexp(magnitude, kMantissaBits - exponent));
  // The addition carries a normal number's leading bit into the exponent field, which completes the bias. A significand
  // that has rounded up to the next power of two carries once more, as it should.
  return sign | (((exponent - kMinExponent) << kMantissaBits) + significand);
}

inline float FromHalf(uint16_t half) {
  using namespace float16;
  const int exponent_field = (half >> kMantissaBits) & kExponentMask;
  const int mantissa = half & (kImplicitOne - 1);
  float magnitude;
  if (exponent_field == kExponentMask) {
    magnitude = mantissa ? NAN : INFINITY;
  } else if (exponent_field == 0) {
    magnitude = std::ldexp(static_cast<float>(mantissa), kMinExponent - kMantissaBits);
  } else {
    magnitude = std::ldexp(static_cast<float>(kImplicitOne + mantissa), exponent_field - kExponentBias - kMantissaBits);
  }
  return (half & kSignBit) ? -magnitude : magnitude;
}

}  // namespace bridge

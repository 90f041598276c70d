// IEEE half precision. The library's own conversion truncates, and is wrong below 2^-14.
#pragma once

#include <cmath>
#include <cstdint>

namespace bridge {

inline uint16_t ToHalf(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  // A mantissa that rounds up to 2048 carries into the exponent, as it should.
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
}

inline float FromHalf(uint16_t half) {
  const int exponent = half >> 10 & 31, mantissa = half & 1023;
  float size = exponent ? std::ldexp(1024.f + mantissa, exponent - 25) : std::ldexp(1.f * mantissa, -24);
  if (exponent == 31) size = mantissa ? NAN : INFINITY;
  return half & 0x8000 ? -size : size;
}

}  // namespace bridge

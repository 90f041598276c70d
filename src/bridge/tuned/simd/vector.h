// The widest vector of this build, and functions of it. The functions are within a few roundings of exact.
#pragma once

#include "tuned/kernels/wide/loops.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define BRIDGE_LANES lanes16
#else
#define BRIDGE_LANES lanes8
#endif

#define BRIDGE_INLINE inline __attribute__((always_inline))

namespace bridge::BRIDGE_LANES {
namespace {

#if defined(__AVX512F__)
constexpr size_t kWidth = 16;
#elif defined(__x86_64__)
constexpr size_t kWidth = 8;
#else
constexpr size_t kWidth = 4;
#endif

using Vector = float __attribute__((vector_size(kWidth * sizeof(float))));
using Integers = int __attribute__((vector_size(sizeof(Vector))));
typedef Vector Unaligned __attribute__((aligned(alignof(float)), may_alias));

BRIDGE_INLINE Vector All(float number) { return number - Vector{}; }

// It may read past the end of a tensor, into the slack that every Buffer has.
BRIDGE_INLINE Vector Get(const float *from) { return *reinterpret_cast<const Unaligned *>(from); }
BRIDGE_INLINE void Put(float *to, Vector x) { *reinterpret_cast<Unaligned *>(to) = x; }

BRIDGE_INLINE Integers Before(size_t count) {
  Integers lanes;
  for (size_t lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int>(count);
}

#if defined(__AVX512F__)
BRIDGE_INLINE void Put(float *to, Vector x, size_t count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, x); }
BRIDGE_INLINE Vector Root(Vector x) { return _mm512_maskz_sqrt_ps(-1, x); }
BRIDGE_INLINE Vector Fused(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__x86_64__)
BRIDGE_INLINE void Put(float *to, Vector x, size_t count) { _mm256_maskstore_ps(to, __m256i(Before(count)), x); }
BRIDGE_INLINE Vector Root(Vector x) { return _mm256_sqrt_ps(x); }
BRIDGE_INLINE Vector Fused(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
#else
BRIDGE_INLINE void Put(float *to, Vector x, size_t count) {
  for (size_t lane = 0; lane < count; ++lane) to[lane] = x[lane];
}
BRIDGE_INLINE Vector Root(Vector x) { return vsqrtq_f32(x); }
BRIDGE_INLINE Vector Fused(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
#endif

BRIDGE_INLINE Integers Widened(const int8_t *codes) {
#if defined(__AVX512F__)
  const __m512i whole = _mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(reinterpret_cast<const __m128i *>(codes)));
#elif defined(__x86_64__)
  const __m256i whole = _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(codes)));
#else
  const int32x4_t whole = vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(codes))));
#endif
  return Integers(whole);
}

// In these three, a NaN in `x` stays one.
BRIDGE_INLINE Vector AtLeast(Vector x, Vector low) { return low > x ? low : x; }
BRIDGE_INLINE Vector AtMost(Vector x, Vector high) { return high < x ? high : x; }
BRIDGE_INLINE Vector Between(Vector x, float low, float high) { return AtMost(AtLeast(x, All(low)), All(high)); }

BRIDGE_INLINE Vector Absolute(Vector x) { return Vector(Integers(x) & 0x7fffffff); }

// Joins the lanes in pairs, until each has the result.
template <class Join>
BRIDGE_INLINE float Across(Vector x, Join join) {
#if defined(__AVX512F__)
  x = join(x, _mm512_maskz_shuffle_f32x4(-1, x, x, 0x4e));
  x = join(x, _mm512_maskz_shuffle_f32x4(-1, x, x, 0xb1));
  x = join(x, _mm512_maskz_permute_ps(-1, x, 0x4e));
  return join(x, _mm512_maskz_permute_ps(-1, x, 0xb1))[0];
#elif defined(__x86_64__)
  x = join(x, _mm256_permute2f128_ps(x, x, 1));
  x = join(x, _mm256_permute_ps(x, 0x4e));
  return join(x, _mm256_permute_ps(x, 0xb1))[0];
#else
  x = join(x, vextq_f32(x, x, 2));
  return join(x, vextq_f32(x, x, 1))[0];
#endif
}

// exp(x) = power * (1 + rest), for x up to 88. The power of two is 0 where it would be subnormal.
struct Exponential {
  BRIDGE_INLINE explicit Exponential(Vector x) {
    constexpr float kRounder = 0x1.8p23f + 127, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
    x = AtLeast(x, All(-88));
    const Vector shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
    const Vector r = x - whole * kLn2High - whole * kLn2Low;
    power = Vector(Integers(shifted) << 23);
    rest = r + r * r * (0.5f + r * (0.16666519f + r * (0.04166685f + r * (0.0083689f + r * 0.00138992f))));
  }
  Vector power, rest;
};

BRIDGE_INLINE Vector SmallExp(Vector x) {
  const Exponential e(x);
  return e.power * e.rest + e.power;
}

BRIDGE_INLINE Vector Exp(Vector x) {
  return SmallExp(x > 88 ? AtMost(x - 1, All(88)) : x) * (x > 88 ? All(2.71828183f) : All(1));
}

BRIDGE_INLINE Vector Sigmoid(Vector x) {
  const Vector small = SmallExp(-Absolute(x));
  return (x < 0 ? small : All(1)) / (1 + small);
}

BRIDGE_INLINE Vector Tanh(Vector x) {
  const Exponential e(AtMost(x + x, All(20)));
  const Vector less_one = e.power * e.rest + (e.power - 1);
  return less_one / (less_one + 2);
}

// erfc(size) / exp(-size²), by formula 7.1.26 of Abramowitz and Stegun. erfc is then within 1.5e-7.
BRIDGE_INLINE Vector ScaledErfc(Vector size) {
  const Vector t = 1 / (1 + size * 0.3275911f);
  return t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
}

BRIDGE_INLINE Vector Erf(Vector x) {
  const Vector square = x * x, far = 1 - ScaledErfc(Absolute(x)) * SmallExp(-square);
  const Vector near = x * (1.12837917f + square * (-0.376126389f + square * (0.112837917f - square * 0.0268661706f)));
  return square < 0.0625f ? near : x < 0 ? -far : far;
}

// The normal distribution at x.
struct Normal {
  BRIDGE_INLINE explicit Normal(Vector x) {
    const Vector bell = SmallExp(x * x * -0.5f), tail = ScaledErfc(Absolute(x) * 0.707106781f) * 0.5f * bell;
    below = x < 0 ? tail : 1 - tail;
    density = bell * 0.398942280f;
  }
  Vector below, density;
};

}  // namespace
}  // namespace bridge::BRIDGE_LANES

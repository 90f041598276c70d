// The vector layer of all kernels: a `Vector` of `kLanes` floats, with loads, stores and operations across lanes. It is
// the compiler's vector type, so arithmetic, comparisons and `?:` work lane by lane.
//
// A Vector is one register: 8 floats with AVX2 and 4 with NEON. The files in kernels/wide/ are compiled with
// BRIDGE_WIDE, and on x86-64 once more for AVX-512, with 16 floats. So all that is defined here has internal linkage.
#pragma once

#include <cstdint>
#include <cstring>

#include "tuned/simd/cpu.h"

#if defined(BRIDGE_WIDE) && defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define BRIDGE_INLINE inline __attribute__((always_inline))

namespace bridge {
namespace {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__x86_64__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
// A cast between Vector and IntVector keeps the bits. Comparisons give an IntVector, with all bits set for true.
using IntVector = int __attribute__((vector_size(sizeof(Vector))));
// This type moves whole registers. GCC would cut a memcpy into halves, from which a later load cannot be forwarded.
typedef Vector UnalignedVector __attribute__((aligned(alignof(float)), may_alias));

BRIDGE_INLINE Vector Splat(float number) { return number - Vector{}; }

// A load may read past the end of a tensor, into the slack that every Buffer has.
BRIDGE_INLINE Vector Load(const float *from) { return *reinterpret_cast<const UnalignedVector *>(from); }
BRIDGE_INLINE void Store(float *to, Vector x) { *reinterpret_cast<UnalignedVector *>(to) = x; }

// Returns a mask that is true in the first `count` lanes.
BRIDGE_INLINE IntVector FirstLanes(size_t count) {
  IntVector lanes;
  for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int>(count);
}

// Stores the first `count` lanes, which may be all.
BRIDGE_INLINE void StoreFirst(float *to, Vector x, size_t count) {
#if defined(__aarch64__)
  if (count == kLanes) return Store(to, x);
  if (count & 2) vst1_f32(to, vget_low_f32(x));
  if (count & 1) to[count - 1] = count == 1 ? x[0] : x[2];
#elif !defined(BRIDGE_WIDE)
  if (count == kLanes) return Store(to, x);
  const float *from = reinterpret_cast<const float *>(&x);
  if (count & 4) memcpy(to, from, 4 * sizeof(float));
  if (count & 2) memcpy(to + (count & 4), from + (count & 4), 2 * sizeof(float));
  if (count & 1) memcpy(to + (count & 6), from + (count & 6), sizeof(float));
#elif defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
  _mm256_maskstore_ps(to, __m256i(FirstLanes(count)), x);
#endif
}

// In these three, a NaN in `x` stays NaN. What a NaN in a bound gives depends on the CPU.
#if defined(__aarch64__)
BRIDGE_INLINE Vector AtLeast(Vector x, Vector low) { return vmaxq_f32(x, low); }
BRIDGE_INLINE Vector AtMost(Vector x, Vector high) { return vminq_f32(x, high); }
#else
BRIDGE_INLINE Vector AtLeast(Vector x, Vector low) { return low > x ? low : x; }
BRIDGE_INLINE Vector AtMost(Vector x, Vector high) { return high < x ? high : x; }
#endif
BRIDGE_INLINE Vector Clip(Vector x, float low, float high) { return AtMost(AtLeast(x, Splat(low)), Splat(high)); }

BRIDGE_INLINE Vector Abs(Vector x) { return Vector(IntVector(x) & 0x7fffffff); }

// The rest needs the intrinsics, whose header for x86-64 is slow to compile.
#if defined(BRIDGE_WIDE)

#if defined(__AVX512F__)
BRIDGE_INLINE Vector Sqrt(Vector x) { return _mm512_maskz_sqrt_ps(-1, x); }
BRIDGE_INLINE Vector MultiplyAdd(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__x86_64__)
BRIDGE_INLINE Vector Sqrt(Vector x) { return _mm256_sqrt_ps(x); }
BRIDGE_INLINE Vector MultiplyAdd(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
#else
BRIDGE_INLINE Vector Sqrt(Vector x) { return vsqrtq_f32(x); }
BRIDGE_INLINE Vector MultiplyAdd(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
#endif

// Loads kLanes int8 values, and extends each to 32 bits.
BRIDGE_INLINE IntVector LoadInt8(const int8_t *from) {
#if defined(__AVX512F__)
  return IntVector(_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(reinterpret_cast<const __m128i *>(from))));
#elif defined(__x86_64__)
  return IntVector(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(from))));
#else
  return IntVector(vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(from)))));
#endif
}

// Reduces all lanes to one number with `combine`, such as a sum or a maximum of two vectors. Each round combines the
// vector with a copy whose halves, then quarters and so on, are swapped.
template <class Combine>
BRIDGE_INLINE float ReduceLanes(Vector x, Combine combine) {
#if defined(__AVX512F__)
  x = combine(x, _mm512_maskz_shuffle_f32x4(-1, x, x, 0x4e));
  x = combine(x, _mm512_maskz_shuffle_f32x4(-1, x, x, 0xb1));
  x = combine(x, _mm512_maskz_permute_ps(-1, x, 0x4e));
  return combine(x, _mm512_maskz_permute_ps(-1, x, 0xb1))[0];
#elif defined(__x86_64__)
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1))[0];
#else
  x = combine(x, vextq_f32(x, x, 2));
  return combine(x, vextq_f32(x, x, 1))[0];
#endif
}

#endif  // BRIDGE_WIDE

}  // namespace
}  // namespace bridge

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
// A loop of a constant length that must be unrolled, so that the arrays that it indexes can live in registers.
#define UNROLLED_FOR(index, count) _Pragma("GCC unroll 64") for (size_t index = 0; index < (count); ++index)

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

// std::min could be emitted as a function that both builds of kernels/wide/ share.
constexpr size_t Min(size_t a, size_t b) { return a < b ? a : b; }

BRIDGE_INLINE Vector Splat(float number) { return number - Vector{}; }

// A load may read past the end of a tensor, into the slack that every Buffer has.
BRIDGE_INLINE Vector Load(const float *from) { return *reinterpret_cast<const UnalignedVector *>(from); }
BRIDGE_INLINE void Store(float *to, Vector x) { *reinterpret_cast<UnalignedVector *>(to) = x; }

// Returns `pointer + step`, hidden from the compiler. It then walks with the pointer, and on NEON pairs its loads,
// where it would have kept each offset in a register of its own.
template <class T>
BRIDGE_INLINE T *Advanced(T *pointer, size_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
  return pointer;
}

// Returns a mask that is true in the first `count` lanes.
BRIDGE_INLINE IntVector FirstLanes(size_t count) {
  IntVector lanes;
  for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int>(count);
}

// Stores the first `count` lanes, or all if there are fewer. AVX2's masked store is too slow on AMD's cores.
BRIDGE_INLINE void StoreFirst(float *to, Vector x, size_t count) {
  if (count >= kLanes) return Store(to, x);
#if defined(__aarch64__)
  if (count & 2) vst1_f32(to, vget_low_f32(x));
  if (count & 1) to[count - 1] = count == 1 ? x[0] : x[2];
#elif defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
  const float *from = reinterpret_cast<const float *>(&x);
  if (count & 4) memcpy(to, from, 4 * sizeof(float));
  if (count & 2) memcpy(to + (count & 4), from + (count & 4), 2 * sizeof(float));
  if (count & 1) memcpy(to + (count & 6), from + (count & 6), sizeof(float));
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

// Interleaves the lanes of the first halves, or of the second halves, of two vectors.
BRIDGE_INLINE IntVector Zip(IntVector a, IntVector b, bool second) {
#if defined(__AVX512F__)
  const IntVector indices = IntVector{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * second;
  return IntVector(_mm512_permutex2var_epi32(__m512i(a), __m512i(indices), __m512i(b)));
#elif defined(__x86_64__)
  const __m256 low = _mm256_unpacklo_ps(Vector(a), Vector(b)), high = _mm256_unpackhi_ps(Vector(a), Vector(b));
  return IntVector(second ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20));
#else
  return second ? vzip2q_s32(a, b) : vzip1q_s32(a, b);
#endif
}

BRIDGE_INLINE void Transpose(IntVector (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (size_t round = 1; round < kLanes; round *= 2) {
    IntVector next[kLanes];
    UNROLLED_FOR (row, kLanes) next[row] = Zip(rows[row / 2], rows[(row + kLanes) / 2], row % 2);
    UNROLLED_FOR (row, kLanes) rows[row] = next[row];
  }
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

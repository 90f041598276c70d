// The vector layer of all kernels: a `Vector` of `kLanes` floats, with loads, stores and operations across lanes. It is
// the compiler's vector type, so arithmetic, comparisons and `?:` work lane by lane.
//
// A Vector is one register: 8 floats with AVX2 and 4 with NEON. The files in kernels/wide/ are compiled with
// BRIDGE_WIDE, and on x86-64 once more for AVX-512, with 16 floats. So all that is defined here has internal linkage.
#pragma once

#include <cstring>

#include "tuned/kernels/output.h"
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

// Returns 0, 1, 2 and so on. The compiler folds it, and so a shuffle by it becomes the CPU's own instruction.
BRIDGE_INLINE IntVector LaneNumbers() {
  IntVector lanes = {};
  UNROLLED_FOR (lane, kLanes) lanes[lane] = lane;
  return lanes;
}

// Returns a mask that is true in the first `count` lanes.
BRIDGE_INLINE IntVector FirstLanes(size_t count) { return LaneNumbers() < static_cast<int>(count); }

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
BRIDGE_INLINE Vector Clip(Vector x, Clamp bounds) { return AtMost(AtLeast(x, Splat(bounds.low)), Splat(bounds.high)); }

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

// Each round interleaves the first halves of two rows, and their second halves.
BRIDGE_INLINE void Transpose(IntVector (&rows)[kLanes]) {
  const IntVector first_halves = LaneNumbers() / 2 + LaneNumbers() % 2 * int{kLanes};
  const IntVector halves[] = {first_halves, first_halves + int{kLanes / 2}};
#pragma GCC unroll 4
  for (size_t round = 1; round < kLanes; round *= 2) {
    IntVector next[kLanes];
    UNROLLED_FOR (row, kLanes) next[row] = __builtin_shuffle(rows[row / 2], rows[(row + kLanes) / 2], halves[row % 2]);
    UNROLLED_FOR (row, kLanes) rows[row] = next[row];
  }
}

// Reduces all lanes to one number with `combine`, such as a sum or a maximum of two vectors. Each round combines the
// vector with a copy whose halves, then quarters and so on, are swapped.
template <class AnyVector, class Combine>
BRIDGE_INLINE auto ReduceLanes(AnyVector x, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    x = combine(x, __builtin_shuffle(x, LaneNumbers() ^ distance));
  return x[0];
}

#endif  // BRIDGE_WIDE

}  // namespace
}  // namespace bridge

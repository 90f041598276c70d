// Eight floats at a time, in the compiler's portable vector type: AVX2 on x86-64, NEON on aarch64.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

namespace bridge {

constexpr int kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

// For whole-register moves. GCC cuts a memcpy into halves, which a later load cannot be forwarded from.
typedef Lanes UnalignedLanes __attribute__((aligned(alignof(float)), may_alias));

// It may read past the end of a tensor, into the slack that every Buffer has.
inline Lanes Load(const float *from) { return *reinterpret_cast<const UnalignedLanes *>(from); }

inline void Store(float *to, Lanes lanes, int count = kLanes) {
  if (count == kLanes) {
    *reinterpret_cast<UnalignedLanes *>(to) = lanes;
    return;
  }
  const float *from = reinterpret_cast<const float *>(&lanes);
  if (count & 4) memcpy(to, from, 16);
  if (count & 2) memcpy(to + (count & 4), from + (count & 4), 8);
  if (count & 1) memcpy(to + (count & 6), from + (count & 6), 4);
}

// Calls body(vectors, first, count) over `channels`. `vectors` is a compile-time 4, 2 or 1, so that the body can keep
// that many sums in registers. `count` is the number of lanes in use, which is 8 but for the last call.
template <class Body>
inline __attribute__((always_inline)) void ForChannels(int channels, Body body) {
  int first = 0;
  for (; first + 4 * kLanes <= channels; first += 4 * kLanes) body(std::integral_constant<int, 4>(), first, kLanes);
  if (first + 2 * kLanes <= channels) {
    body(std::integral_constant<int, 2>(), first, kLanes);
    first += 2 * kLanes;
  }
  for (; first < channels; first += kLanes)
    body(std::integral_constant<int, 1>(), first, channels - first < kLanes ? channels - first : kLanes);
}

// The values are those of the file's activation types.
enum class Clamp { kNone = 0, kRelu = 1, kRelu6 = 3 };

struct Bounds {
  explicit Bounds(Clamp clamp)
      : low(clamp == Clamp::kNone ? -kInfinity : 0), high(clamp == Clamp::kRelu6 ? 6 : kInfinity) {}

  // A NaN stays one.
  template <class T>
  T Apply(T value) const {
    value = value < low ? T{} + low : value;
    return value > high ? T{} + high : value;
  }

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  float low, high;
};

}  // namespace bridge

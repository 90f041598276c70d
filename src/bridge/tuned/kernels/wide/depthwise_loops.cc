// The inner loops of depthwise convolution.
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_LANES {
namespace {

// Several pixels at once, so that each filter value is loaded once for all of them.
template <size_t kPixels, size_t kVectors>
BRIDGE_INLINE void ConvolveBlock(const Pixels &with, size_t first, size_t channel) {
  Vector sums[kPixels][kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    for (size_t p = 0; p < kPixels; ++p) sums[p][v] = with.bias ? Get(with.bias + channel + v * kWidth) : Vector{};
  }
  for (const Pair *pair = with.begin; pair != with.end; ++pair) {
    const float *image = pair->image + first * with.source_step + channel;
    for (size_t v = 0; v < kVectors; ++v) {
      const Vector weight = Get(pair->filter + channel + v * kWidth);
      for (size_t p = 0; p < kPixels; ++p) sums[p][v] += Get(image + p * with.source_step + v * kWidth) * weight;
    }
  }
  const size_t rest = with.channels - channel - (kVectors - 1) * kWidth;
#pragma GCC unroll 8
  for (size_t p = 0; p < kPixels; ++p) {
    float *target = with.target + (first + p) * with.target_step + channel;
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      const Vector y = Between(sums[p][v], with.low, with.high);
      v + 1 < kVectors || rest >= kWidth ? Put(target + v * kWidth, y) : Put(target + v * kWidth, y, rest);
    }
  }
}

// Calls body(vectors, channel) over the channels, with a number of vectors that is known to the compiler.
template <size_t kCount>
struct Count {
  static constexpr size_t kValue = kCount;
};

template <class Body>
BRIDGE_INLINE void ForVectors(size_t channels, Body body) {
  size_t channel = 0;
  for (; channel + 3 * kWidth < channels; channel += 4 * kWidth) body(Count<4>(), channel);
  if (channel + 2 * kWidth < channels) return body(Count<3>(), channel);
  if (channel + kWidth < channels) return body(Count<2>(), channel);
  if (channel < channels) body(Count<1>(), channel);
}

template <size_t kPixels>
void ConvolvePixels(const Pixels with, size_t first, size_t end) {
  ForVectors(with.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    for (size_t pixel = first; pixel < end; pixel += kPixels)
      ConvolveBlock<kPixels, vectors.kValue>(with, pixel, channel);
  });
}

}  // namespace

void Convolve(const Pixels &pixels) {
  constexpr size_t kMost = kWidth == 8 ? 3 : 4;
  const size_t whole = pixels.count / kMost * kMost, pairs = whole + (pixels.count - whole) / 2 * 2;
  if (whole) ConvolvePixels<kMost>(pixels, 0, whole);
  if (whole < pairs) ConvolvePixels<2>(pixels, whole, pairs);
  if (pairs < pixels.count) ConvolvePixels<1>(pixels, pairs, pixels.count);
}

void Correlate(const Pairing &given) {
  const Pairing with = given;
  ForVectors(with.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    Vector sums[vectors.kValue] = {};
    for (size_t row = 0; row < with.rows; ++row) {
      const float *dy = with.dy + row * with.dy_row + channel, *x = with.x + row * with.x_row + channel;
      for (size_t column = 0; column < with.columns; ++column, dy += with.channels, x += with.x_step) {
        for (size_t v = 0; v < vectors.kValue; ++v) sums[v] += Get(dy + v * kWidth) * Get(x + v * kWidth);
      }
    }
    float *total = with.total + channel;
    for (size_t v = 0; v < vectors.kValue; ++v) Put(total + v * kWidth, Get(total + v * kWidth) + sums[v]);
  });
}

}  // namespace bridge::BRIDGE_LANES

// The inner loops of depthwise convolution and its gradients. Channels lie along the lanes of a vector.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_ISA {
namespace {

// Computes kVectors vectors of channels for kPixels pixels at once, so that each weight is loaded once for all pixels.
template <size_t kPixels, size_t kVectors>
BRIDGE_INLINE void ConvolveBlock(const DepthwisePixels &args, size_t first, size_t channel) {
  Vector sums[kPixels][kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    for (size_t p = 0; p < kPixels; ++p) sums[p][v] = args.bias ? Load(args.bias + channel + v * kLanes) : Vector{};
  }
  for (const TapPointers *tap = args.taps; tap != args.taps_end; ++tap) {
    const float *image = tap->image + first * args.source_stride + channel;
    for (size_t v = 0; v < kVectors; ++v) {
      const Vector weight = Load(tap->filter + channel + v * kLanes);
      for (size_t p = 0; p < kPixels; ++p) sums[p][v] += Load(image + p * args.source_stride + v * kLanes) * weight;
    }
  }
  const size_t last_lanes = args.channels - channel - (kVectors - 1) * kLanes;
#pragma GCC unroll 8
  for (size_t p = 0; p < kPixels; ++p) {
    float *target = args.target + (first + p) * args.target_stride + channel;
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      const Vector y = Clip(sums[p][v], args.low, args.high);
      if (v + 1 < kVectors || last_lanes >= kLanes) {
        Store(target + v * kLanes, y);
      } else {
        StoreFirst(target + v * kLanes, y, last_lanes);
      }
    }
  }
}

template <size_t kCount>
struct Count {
  static constexpr size_t kValue = kCount;
};

// Calls body(vectors, first channel) for blocks of up to four vectors of channels. `vectors.kValue` is a compile-time
// constant, so the body can keep that many sums in registers.
template <class Body>
BRIDGE_INLINE void ForVectors(size_t channels, Body body) {
  size_t channel = 0;
  for (; channel + 3 * kLanes < channels; channel += 4 * kLanes) body(Count<4>(), channel);
  if (channel + 2 * kLanes < channels) return body(Count<3>(), channel);
  if (channel + kLanes < channels) return body(Count<2>(), channel);
  if (channel < channels) body(Count<1>(), channel);
}

template <size_t kPixels>
void ConvolvePixels(const DepthwisePixels args, size_t first, size_t end) {
  ForVectors(args.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    for (size_t pixel = first; pixel < end; pixel += kPixels)
      ConvolveBlock<kPixels, vectors.kValue>(args, pixel, channel);
  });
}

}  // namespace

void ConvolveDepthwise(const DepthwisePixels &pixels) {
  constexpr size_t kBlock = kLanes == 8 ? 3 : 4;  // AVX2 has only 16 registers.
  const size_t blocks_end = pixels.count / kBlock * kBlock;
  const size_t pairs_end = blocks_end + (pixels.count - blocks_end) / 2 * 2;
  if (blocks_end) ConvolvePixels<kBlock>(pixels, 0, blocks_end);
  if (blocks_end < pairs_end) ConvolvePixels<2>(pixels, blocks_end, pairs_end);
  if (pairs_end < pixels.count) ConvolvePixels<1>(pixels, pairs_end, pixels.count);
}

void AddTapGradient(const TapGradientArgs &arguments) {
  const TapGradientArgs args = arguments;
  ForVectors(args.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    Vector sums[vectors.kValue] = {};
    for (size_t row = 0; row < args.rows; ++row) {
      const float *dy = args.dy + row * args.dy_row_stride + channel;
      const float *x = args.x + row * args.x_row_stride + channel;
      for (size_t column = 0; column < args.columns; ++column, dy += args.channels, x += args.x_column_stride) {
        for (size_t v = 0; v < vectors.kValue; ++v) sums[v] += Load(dy + v * kLanes) * Load(x + v * kLanes);
      }
    }
    float *total = args.total + channel;
    for (size_t v = 0; v < vectors.kValue; ++v) Store(total + v * kLanes, Load(total + v * kLanes) + sums[v]);
  });
}

}  // namespace bridge::BRIDGE_ISA

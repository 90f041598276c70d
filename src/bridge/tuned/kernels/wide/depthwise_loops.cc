// The inner loops of depthwise convolution and its gradients. Channels lie along the lanes of a vector.
#include <type_traits>

#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_ISA {
namespace {

// Computes kVectors vectors of channels for kPixels pixels at once, so that each weight is loaded once for all pixels.
template <size_t kPixels, size_t kVectors>
BRIDGE_INLINE void ConvolveBlock(const DepthwisePixels &args, size_t first, size_t channel) {
  Vector sums[kPixels][kVectors];
  const float *bias = args.result.bias;
  for (size_t v = 0; v < kVectors; ++v) {
    for (size_t p = 0; p < kPixels; ++p) sums[p][v] = bias ? Load(bias + channel + v * kLanes) : Vector{};
  }
  for (const TapPointers *tap = args.taps; tap != args.taps_end; ++tap) {
    const float *filter = Advanced(tap->filter, channel), *pixel = tap->image + first * args.source_stride + channel;
    UNROLLED_FOR (p, kPixels) {
      pixel = Advanced(pixel, p ? args.source_stride : 0);
      UNROLLED_FOR (v, kVectors) sums[p][v] += Load(pixel + v * kLanes) * Load(filter + v * kLanes);
    }
  }
  const auto for_results = [&](auto store) __attribute__((always_inline)) {
    UNROLLED_FOR (p, kPixels) {
      float *target = Advanced(args.result.data, (first + p) * args.result.stride + channel);
      UNROLLED_FOR (v, kVectors) store(target + v * kLanes, Clip(sums[p][v], args.result.clamp), v);
    }
  };
  const size_t lanes = args.channels - channel;
  if (lanes >= kVectors * kLanes) return for_results([](float *to, Vector y, size_t) { Store(to, y); });
  for_results(
      [&](float *to, Vector y, size_t v) { StoreFirst(to, y, v + 1 < kVectors ? kLanes : lanes - v * kLanes); });
}

template <size_t kCount>
using Count = std::integral_constant<size_t, kCount>;

// Calls body(vectors, first channel) for blocks of up to four vectors of channels. `vectors.value` is a compile-time
// constant, so the body can keep that many sums in registers.
template <class Body>
BRIDGE_INLINE void ForVectors(size_t channels, Body body) {
  size_t channel = 0;
  for (; channel + 3 * kLanes < channels; channel += 4 * kLanes) body(Count<4>(), channel);
  if (channel + 2 * kLanes < channels) return body(Count<3>(), channel);
  if (channel + kLanes < channels) return body(Count<2>(), channel);
  if (channel < channels) body(Count<1>(), channel);
}

// Computes the pixels from `first` on in blocks of kPixels, and the rest in smaller ones.
template <size_t kPixels, size_t kVectors>
BRIDGE_INLINE void ConvolvePixels(const DepthwisePixels &args, size_t first, size_t channel) {
  for (; first + kPixels <= args.count; first += kPixels) ConvolveBlock<kPixels, kVectors>(args, first, channel);
  if constexpr (kPixels > 1) ConvolvePixels<(kPixels + 1) / 2, kVectors>(args, first, channel);
}

}  // namespace

void ConvolveDepthwise(const DepthwisePixels &arguments) {
  const DepthwisePixels args = arguments;
  ForVectors(args.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    // Eight sums hide the latency of a multiply-add, and AVX2 has only 16 registers.
    constexpr size_t kPixels = vectors.value == 1 ? 8 : (kLanes == 8 && vectors.value > 2 ? 3 : 4);
    ConvolvePixels<kPixels, vectors.value>(args, 0, channel);
  });
}

void AddTapGradient(const TapGradientArgs &arguments) {
  const TapGradientArgs args = arguments;
  ForVectors(args.channels, [&](auto vectors, size_t channel) __attribute__((always_inline)) {
    Vector sums[vectors.value] = {};
    for (size_t row = 0; row < args.rows; ++row) {
      const float *dy = args.dy + row * args.dy_row_stride + channel;
      const float *x = args.x + row * args.x_row_stride + channel;
      for (size_t column = 0; column < args.columns; ++column, dy += args.channels, x += args.x_column_stride) {
        for (size_t v = 0; v < vectors.value; ++v) sums[v] += Load(dy + v * kLanes) * Load(x + v * kLanes);
      }
    }
    float *total = args.total + channel;
    for (size_t v = 0; v < vectors.value; ++v) Store(total + v * kLanes, Load(total + v * kLanes) + sums[v]);
  });
}

}  // namespace bridge::BRIDGE_ISA

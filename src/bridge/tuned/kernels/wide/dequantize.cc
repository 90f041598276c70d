// The loops that turn int8 weights into floats. They write straight into the layout of a matmul's panels.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_ISA {
namespace {

constexpr size_t kWordBytes = 4;

// The compiler vectorises this. It widens all the bytes of a line together.
template <bool kPerRow>
BRIDGE_INLINE void ScaleLine(const int8_t *__restrict source, const float *__restrict scales, size_t count,
                             float *__restrict target) {
#pragma GCC unroll 1
  for (size_t i = 0; i < count; ++i) target[i] = source[i] * scales[kPerRow ? 0 : i];
}

template <bool kPerRow>
void DequantizeInOrder(const DequantizeArgs args) {
  constexpr size_t kPrefetchRows = 4;
  for (size_t row = 0; row < args.rows; ++row) {
    const int8_t *source = args.source + row * args.source_stride;
    float *target = args.target + row * args.target_stride;
    __builtin_prefetch(source + kPrefetchRows * args.source_stride);
    size_t column = 0;
    for (; column + kLineFloats <= args.columns; column += kLineFloats, target += args.line_stride)
      ScaleLine<kPerRow>(source + column, args.scales + (kPerRow ? row : column), kLineFloats, target);
    ScaleLine<kPerRow>(source + column, args.scales + (kPerRow ? row : column), args.columns - column, target);
  }
}

// It transposes words of four weights, which is a quarter of the work of transposing their floats.
template <bool kPerRow>
void DequantizeTransposed(const DequantizeArgs args) {
  for (size_t top = 0; top < args.rows; top += kLanes) {
    const int8_t *sources[kLanes];  // Past the last row, the first one stands in.
    for (size_t lane = 0; lane < kLanes; ++lane)
      sources[lane] = args.source + (top + lane < args.rows ? top + lane : 0) * args.source_stride;
    const Vector row_scales = kPerRow ? Load(args.scales + top) : Vector{};
    float *target = args.target + top / kLineFloats * args.line_stride + top % kLineFloats;
    for (size_t left = 0; left < args.columns; left += sizeof(Vector)) {
      IntVector words[kLanes];
      UNROLLED_FOR (lane, kLanes) memcpy(&words[lane], sources[lane] + left, sizeof(Vector));
      Transpose(words);
      const auto write = [&](size_t byte) {
        const IntVector weights = words[byte / kWordBytes] << (24 - 8 * (byte % kWordBytes)) >> 24;
        const Vector scales = kPerRow ? row_scales : Splat(args.scales[left + byte]);
        Store(target, __builtin_convertvector(weights, Vector) * scales);
        target = Advanced(target, args.target_stride);
      };
      if (left + sizeof(Vector) <= args.columns) {
        UNROLLED_FOR (byte, sizeof(Vector)) write(byte);
      } else {
        for (size_t byte = 0; left + byte < args.columns; ++byte) write(byte);
      }
    }
  }
}

}  // namespace

void Dequantize(const DequantizeArgs &args) {
  if (args.transposes) return args.per_row ? DequantizeTransposed<true>(args) : DequantizeTransposed<false>(args);
  args.per_row ? DequantizeInOrder<true>(args) : DequantizeInOrder<false>(args);
}

}  // namespace bridge::BRIDGE_ISA

// The loop that turns int8 weights into floats.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_ISA {

void Dequantize(const DequantizeArgs &arguments) {
  constexpr size_t kLineBytes = 64, kPrefetchRows = 4;
  const DequantizeArgs args = arguments;
  for (size_t row = 0; row < args.rows; ++row) {
    const int8_t *source = args.source + row * args.source_stride;
    float *target = args.target + row * args.target_stride;
    const Vector row_scale = Splat(args.per_row ? args.scales[row] : 0);
    for (size_t column = 0; column < args.columns; column += kLanes) {
      if (column % kLineBytes == 0) __builtin_prefetch(source + kPrefetchRows * args.source_stride + column);
      const Vector unscaled = __builtin_convertvector(LoadInt8(source + column), Vector);
      const Vector weights = unscaled * (args.per_row ? row_scale : Load(args.scales + column));
      if (column + kLanes <= args.columns) {
        Store(target + column, weights);
      } else {
        StoreFirst(target + column, weights, args.columns - column);
      }
    }
  }
}

}  // namespace bridge::BRIDGE_ISA

// The loop of seeded dropout. Each element's random number depends only on its index, so the compiler can vectorise it.
#include "tuned/kernels/wide/loops.h"

namespace bridge::BRIDGE_ISA {

void ApplyDropout(const DropoutArgs &arguments) {
  const DropoutArgs args = arguments;
  const float *__restrict x = args.x;
  float *__restrict y = args.y, *__restrict mask = args.mask;
  for (size_t i = 0; i < args.count; ++i) {
    mask[i] = static_cast<uint32_t>(SplitMix64(args.stream, i) >> 32) <= args.largest_kept ? 1.f : 0.f;
    y[i] = x[i] * mask[i] * args.scale;
  }
}

}  // namespace bridge::BRIDGE_ISA

// The loop of seeded dropout. Each element's random number depends only on its index, so the compiler can vectorise it.
#include "tuned/kernels/wide/loops.h"

namespace bridge::BRIDGE_ISA {

void ApplyDropout(const DropoutArgs &arguments) {
  const DropoutArgs args = arguments;
  // NEON has no 64-bit multiply. With the draws in a loop of their own it can vectorise the rest, and needs no branch.
  constexpr size_t kBlock = 256;
  for (size_t first = 0; first < args.count; first += kBlock) {
    const size_t count = args.count - first < kBlock ? args.count - first : kBlock;
    const float *__restrict x = args.x + first;
    float *__restrict y = args.y + first, *__restrict mask = args.mask + first;
    uint32_t draws[kBlock];
    for (size_t i = 0; i < count; ++i) draws[i] = SplitMix64(args.stream, first + i) >> 32;
    for (size_t i = 0; i < count; ++i) {
      const float kept = draws[i] <= args.largest_kept;
      mask[i] = kept;
      y[i] = x[i] * kept * args.scale;
    }
  }
}

}  // namespace bridge::BRIDGE_ISA

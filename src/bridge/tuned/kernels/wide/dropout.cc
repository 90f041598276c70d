// The loop of seeded dropout. Each element's random number depends only on its index, so the compiler can vectorise it.
#include "tuned/kernels/wide/loops.h"

namespace bridge::BRIDGE_ISA {

void ApplyDropout(uint64_t stream, uint32_t largest_kept, float scale, const float *__restrict x, float *__restrict y,
                  float *__restrict mask, size_t size) {
  // NEON has no 64-bit multiply. With the draws in a loop of their own it can vectorise the rest, and needs no branch.
  constexpr size_t kBlock = 256;
  for (size_t first = 0; first < size; first += kBlock) {
    const size_t count = size - first < kBlock ? size - first : kBlock;
    uint32_t draws[kBlock];
    for (size_t i = 0; i < count; ++i) draws[i] = SplitMix64(stream, first + i) >> 32;
    for (size_t i = 0; i < count; ++i) {
      const float kept = draws[i] <= largest_kept;
      mask[first + i] = kept;
      y[first + i] = x[first + i] * kept * scale;
    }
  }
}

}  // namespace bridge::BRIDGE_ISA

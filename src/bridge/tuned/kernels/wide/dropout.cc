// The loop of seeded dropout, written for the vectoriser.
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_LANES {

void ApplyDropout(const Dropping &given) {
  const Dropping with = given;
  const float *__restrict x = with.x;
  float *__restrict y = with.y, *__restrict mask = with.mask;
  for (size_t i = 0; i < with.count; ++i) {
    mask[i] = static_cast<uint32_t>(SplitMix64(with.stream, i) >> 32) <= with.largest_kept ? 1.f : 0.f;
    y[i] = x[i] * mask[i] * with.scale;
  }
}

}  // namespace bridge::BRIDGE_LANES

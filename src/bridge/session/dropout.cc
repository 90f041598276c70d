// Derives a dropout layer's random stream and threshold, and hands the loop over the elements to a vectorized kernel.
#include "session/dropout.h"

#include "tuned/kernels/wide/loops.h"

namespace bridge {

void SeededDropout(MaskKey key, float keep_probability, const lite::Tensor &input, const Tensors &outputs) {
  // Hash the three parts of the key, one after another, into the seed of this mask's stream.
  const uint64_t stream = SplitMix64(SplitMix64(SplitMix64(key.seed, 0), key.step), key.layer);
  // Each element draws a 32-bit number, and is kept if that is at most `largest_kept`.
  constexpr uint64_t kPossibleDraws = 1ULL << 32;
  const uint64_t kept_draws = static_cast<double>(keep_probability) * kPossibleDraws;
  const uint32_t largest_kept = std::clamp<uint64_t>(kept_draws, 1, kPossibleDraws) - 1;
  const float scale = keep_probability > 0 ? 1 / keep_probability : 0;
  const float *x = Floats(input);
  float *y = static_cast<float *>(outputs[0]->MutableData());
  float *mask = static_cast<float *>(outputs[1]->MutableData());
  if (!y || !mask) throw std::bad_alloc();
  BRIDGE_WIDEST(ApplyDropout)({stream, largest_kept, scale, x, y, mask, static_cast<size_t>(input.ElementsNum())});
}

}  // namespace bridge

#include "session/dropout.h"

#include "tuned/kernels/wide/loops.h"

namespace bridge {

void SeededDropout(MaskKey key, float keep, const lite::Tensor &input, const Tensors &outputs) {
  const uint64_t stream = SplitMix64(SplitMix64(SplitMix64(key.seed, 0), key.step), key.layer);
  const uint64_t threshold = keep * 0x1p32;
  const float scale = keep > 0 ? 1 / keep : 0, *x = Floats(input);
  float *y = static_cast<float *>(outputs[0]->MutableData()), *mask = static_cast<float *>(outputs[1]->MutableData());
  if (!y || !mask) throw std::bad_alloc();
  const uint32_t largest_kept = std::clamp<uint64_t>(threshold, 1, 1ULL << 32) - 1;
  BRIDGE_WIDEST(ApplyDropout)({stream, largest_kept, scale, x, y, mask, static_cast<size_t>(input.ElementsNum())});
}

}  // namespace bridge

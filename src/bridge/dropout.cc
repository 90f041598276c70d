#include "dropout.h"

namespace bridge {
namespace {

// SplitMix64. Its n-th number needs no earlier one.
uint64_t Draw(uint64_t stream, uint64_t n) {
  uint64_t bits = stream + (n + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace

void SeededDropout(MaskKey key, float keep, const lite::Tensor &input, const Tensors &outputs) {
  const uint64_t stream = Draw(Draw(Draw(key.seed, 0), key.step), key.layer);
  const uint64_t threshold = keep * 0x1p32;
  const float scale = keep > 0 ? 1 / keep : 0, *x = Floats(input);
  float *y = static_cast<float *>(outputs[0]->MutableData()), *mask = static_cast<float *>(outputs[1]->MutableData());
  if (!y || !mask) throw std::bad_alloc();
  for (int64_t i = 0, size = input.ElementsNum(); i < size; ++i) {
    mask[i] = Draw(stream, i) >> 32 < threshold;
    y[i] = x[i] * mask[i] * scale;
  }
}

}  // namespace bridge

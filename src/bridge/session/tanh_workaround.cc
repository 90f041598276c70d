// Works around the inaccurate tanh inside the wheel's LSTM and GRU kernels, which no change to a model file can avoid.
//
// The wheel's routine is off by 1e-4 near 5, and overflows. Its kernels call it through the dynamic linker, which finds
// this definition first. It has the wheel compute t = tanh(x / 2), where the routine is accurate, and then applies the
// identity tanh(x) = 2 t / (1 + t^2).
#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "wheel_abi.h"

int Tanh(const float *x, int count, float *y) {
  constexpr int kChunk = 256;
  constexpr float kSaturation = 10;  // Beyond this, tanh is 1 in float32.
  static const auto wheel_tanh = reinterpret_cast<decltype(&Tanh)>(dlsym(RTLD_NEXT, __func__));
  for (int first = 0; first < count; first += kChunk) {
    const int size = std::min(kChunk, count - first);
    float half_x[kChunk], t[kChunk];
    for (int i = 0; i < size; ++i) half_x[i] = std::clamp(x[first + i], -kSaturation, kSaturation) / 2;
    wheel_tanh(half_x, size, t);
    for (int i = 0; i < size; ++i) y[first + i] = std::isnan(half_x[i]) ? half_x[i] : 2 * t[i] / (1 + t[i] * t[i]);
  }
  return 0;
}

// Replaces two faulty routines of the wheel. Its kernels call them through the dynamic linker, which finds these
// definitions first. Each calls the wheel's own routine, on arguments for which that is right.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "wheel_abi.h"

// From a depth (the inner dimension) of 1500 on, the wheel's routine sums the wrong terms and reads past its operands.
// So the depth is split into shorter chunks.
void MatVecMulNoPackFp32(const float *a, const float *b, float *c, const float *bias, int activation, int64_t depth,
                         int64_t columns, int64_t b_stride) {
  constexpr int64_t kChunk = 1024;
  constexpr int kNoActivation = 0;
  static const auto wheel_matvec = reinterpret_cast<decltype(&MatVecMulNoPackFp32)>(dlsym(RTLD_NEXT, __func__));
  while (depth > kChunk) {
    wheel_matvec(a, b, c, bias, kNoActivation, kChunk, columns, b_stride);
    bias = c;  // The next chunk adds to the sums so far.
    a += kChunk;
    b += kChunk * b_stride;
    depth -= kChunk;
  }
  wheel_matvec(a, b, c, bias, activation, depth, columns, b_stride);
}

// The wheel's routine is off by 1e-4 near 5, and overflows. No change to a file can avoid that inside the LSTM and GRU
// kernels. So it computes t = tanh(x / 2), where it is accurate, and then tanh(x) = 2 t / (1 + t^2).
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

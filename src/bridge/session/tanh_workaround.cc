// Corrects the tanh inside the wheel's LSTM and GRU kernels, which no node of a file can reach.
//
// The wheel's routine is off by 1e-4 near 5, and overflows. Its kernels call it through the dynamic linker, which finds
// the bridge's definition first. This one has it compute the tanh of half the value, where it is accurate.
#include <dlfcn.h>

#include <algorithm>

#include "wheel_abi.h"

int Tanh(const float *x, int count, float *y) {
  constexpr int kPiece = 256;
  static const auto approximate = reinterpret_cast<decltype(&Tanh)>(dlsym(RTLD_NEXT, __func__));
  for (int first = 0; first < count; first += kPiece) {
    const int size = std::min(kPiece, count - first);
    float half[kPiece], t[kPiece];
    for (int i = 0; i < size; ++i) half[i] = std::clamp(x[first + i], -10.f, 10.f) / 2;
    approximate(half, size, t);
    for (int i = 0; i < size; ++i) y[first + i] = half[i] == half[i] ? 2 * t[i] / (1 + t[i] * t[i]) : half[i];
  }
  return 0;
}

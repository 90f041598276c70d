// Corrects the wheel's product of one row with a matrix that is not constant.
//
// From a depth of 1500 on, that routine sums the wrong terms and reads past its operands. The wheel's kernels call it
// through the dynamic linker, which finds the bridge's definition first. This one hands it shorter pieces.
#include <dlfcn.h>

#include "wheel_abi.h"

void MatVecMulNoPackFp32(const float *a, const float *b, float *c, const float *bias, int activation, int64_t depth,
                         int64_t columns, int64_t b_stride) {
  constexpr int64_t kPiece = 1024;
  static const auto multiply = reinterpret_cast<decltype(&MatVecMulNoPackFp32)>(dlsym(RTLD_NEXT, __func__));
  for (; depth > kPiece; depth -= kPiece, a += kPiece, b += kPiece * b_stride) {
    multiply(a, b, c, bias, 0, kPiece, columns, b_stride);
    bias = c;  // The next piece adds to the sums so far.
  }
  multiply(a, b, c, bias, activation, depth, columns, b_stride);
}

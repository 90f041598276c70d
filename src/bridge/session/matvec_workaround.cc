// Works around a bug in the wheel's routine that multiplies one row by a matrix that is not constant.
//
// From a depth (the inner dimension) of 1500 on, that routine sums the wrong terms and reads past its operands. The
// wheel's kernels call it through the dynamic linker, which finds this definition first. It splits the depth into
// shorter chunks, and calls the wheel's routine for each.
#include <dlfcn.h>

#include "wheel_abi.h"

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

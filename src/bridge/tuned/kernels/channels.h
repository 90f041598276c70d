// Loops over a matrix with one value for each column: batch norm, biases and their gradients. The library's make
// several scalar passes each.
#pragma once

#include "tuned/simd/lanes.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

struct Columns {
  size_t rows, channels;
};

// y = clamp(x * scale + shift). A null scale stands for ones.
void ScaleAndShift(ThreadPool &pool, Columns shape, const float *x, const float *scale, const float *shift, Clamp clamp,
                   float *y);

void ColumnSums(ThreadPool &pool, Columns shape, const float *x, float *sums);

// The variance is the biased one.
void ColumnMoments(ThreadPool &pool, Columns shape, const float *x, float *mean, float *variance);

struct NormGradient {
  const float *dy, *x, *gamma, *mean, *variance;
  float epsilon;
  // With a clamp, dy is the gradient of clamp(x * scale + shift).
  Clamp clamp;
  const float *scale, *shift;
  float *dx, *dgamma, *dbeta;

  void Compute(ThreadPool &pool, Columns shape) const;
};

}  // namespace bridge

// Loops over a matrix with one value for each column: batch norm, biases and their gradients. The library's make
// several scalar passes each.
#pragma once

#include "tuned/lanes.h"
#include "tuned/pool.h"

namespace bridge {

struct Columns {
  size_t rows, channels;
};

// y = clamp(x * scale + shift). A null scale stands for ones.
void ScaleAndShift(Pool &pool, Columns shape, const float *x, const float *scale, const float *shift, Clamp clamp,
                   float *y);

void ColumnSums(Pool &pool, Columns shape, const float *x, float *sums);

// The variance is the biased one.
void ColumnMoments(Pool &pool, Columns shape, const float *x, float *mean, float *variance);

struct NormGradient {
  const float *dy, *x, *gamma, *mean, *variance;
  float epsilon;
  // With a clamp, dy is the gradient of clamp(x * scale + shift).
  Clamp clamp;
  const float *scale, *shift;
  float *dx, *dgamma, *dbeta;

  void Compute(Pool &pool, Columns shape) const;
};

}  // namespace bridge

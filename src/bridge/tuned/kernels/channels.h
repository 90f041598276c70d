// Kernels that treat each channel alone: batch norm, biases and their gradients. The library's kernels make several
// scalar passes for each.
#pragma once

#include "tuned/kernels/clamp.h"
#include "tuned/kernels/feed.h"

namespace bridge {

// A tensor seen as a matrix, with its last axis as the columns.
struct ChannelShape {
  size_t rows, channels;
};

// Computes y = clamp(x * scale + shift). A null scale stands for ones.
void ScaleAndShift(ThreadPool &pool, ChannelShape shape, const float *x, const float *scale, const float *shift,
                   Clamp clamp, float *y);

void ColumnSums(ThreadPool &pool, ChannelShape shape, const float *x, float *sums);

// Computes each channel's mean and biased variance.
void ColumnMoments(ThreadPool &pool, ChannelShape shape, const float *x, float *mean, float *variance);

// The gradients of a batch norm in training mode. `mean` and `variance` are those of the batch.
struct NormGradient {
  const float *dy, *x, *gamma, *mean, *variance;
  float epsilon;
  // With a clamp, dy is the gradient after clamp(x * scale + shift). Without one, these two are null.
  Clamp clamp;
  const float *scale, *shift;
  float *dx, *dgamma, *dbeta;  // dx may be dy.

  // A feed is for x, and has to move that pointer.
  void Compute(ThreadPool &pool, ChannelShape shape, const Feed &feed = {}) const;
};

}  // namespace bridge

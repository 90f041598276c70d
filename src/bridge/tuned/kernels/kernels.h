// The kernels that need no plan of their own, and so are plain functions. They stand in groups, each under the name of
// its file. Convolutions, matmuls, chains and recurrent layers have headers of their own, as does copying.
#pragma once

#include "session/tensors.h"
#include "tuned/kernels/feed.h"
#include "tuned/kernels/matmul.h"
#include "tuned/kernels/window.h"

namespace bridge {

// channels.cc: A tensor seen as a matrix, with its last axis as the columns.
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

// pooling.cc: Max pooling. Among equal maxima the first gets the gradient, as in the library and in PyTorch.
void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y);
void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx);

// cross_entropy.cc: Computes each sample's loss, from `logits` of samples by classes. Unless `gradients` is null, it
// gets the gradient of that loss with respect to the sample's logits. It may be the memory of the logits.
void SampleLosses(ThreadPool &pool, const lite::Tensor &logits, const int *labels, float *losses, float *gradients);

// Multiplies each sample's part of `gradients` by its factor.
void ScaleSamples(ThreadPool &pool, const lite::Tensor &gradients, const lite::Tensor &factors);

// Computes the mean loss or its gradient, whichever MindSpore's node asks for. Returns false for a case that it leaves
// to the library's scalar kernel, such as a label out of range.
bool TryCrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &logits, const lite::Tensor &targets,
                     const lite::Tensor &output);

// int8_matmul.cc: A matrix of int8 values, with a scale for each row or for each column.
struct Int8Matrix {
  const int8_t *data;
  size_t rows, columns;
  const float *scales;
  bool per_row;
  // The weights' own rounding error hides that of rounding the other operand to 16 bits, so an integer matmul is safe.
  bool dense;
};

// Computes the matmul with `b` in place of its own b. If `transposed`, `b` is stored as columns by depth.
void MultiplyInt8(ThreadPool &pool, const Matmul &matmul, const Int8Matrix &b, bool transposed);

// Writes the rows that `indices` lists as floats, or all rows if it is null.
void DequantizeRows(ThreadPool &pool, const Int8Matrix &matrix, const lite::Tensor *indices, float *result);

// updates.cc: Updates a weight as the optimizer node's kernel would, or returns false to leave it to that kernel.
bool TryUpdate(ThreadPool &pool, const Node &node, const Tensors &inputs, float learning_rate);

}  // namespace bridge

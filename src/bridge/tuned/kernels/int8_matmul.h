// Kernels that read a weight matrix stored as int8: matmuls and row look-ups.
#pragma once

#include "session/tensors.h"
#include "tuned/kernels/matmul.h"

namespace bridge {

// A matrix of int8 values, with a scale for each row or for each column.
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

}  // namespace bridge

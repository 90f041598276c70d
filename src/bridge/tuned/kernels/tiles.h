// The lowest level of all float matmuls: it packs the right operand, and calls the register-tile kernels for this CPU
// (AVX-512, AVX2 or NEON). In C = A B, `depth` is the length of A's rows and of B's columns.
#pragma once

#include "tuned/kernels/output.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// A matrix in memory. One of its strides is 1.
struct Matrix {
  const float *data;
  size_t row_stride, column_stride;

  Matrix At(size_t row, size_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix Transposed() const { return {data, column_stride, row_stride}; }
};

// The right operand in the kernels' layout: cut into panels of a few columns, each of which is stored row by row.
struct Panels {
  // This is a multiple of the panel's width on every CPU.
  static constexpr size_t kBlock = 64;
  static size_t Floats(size_t depth, size_t columns);

  // Whether a row-major matrix with that row stride has this layout already.
  static bool IsOnePanel(size_t columns, size_t stride);

  // Copies the first `rows` rows of `from` into the panels, from their row `first_row` on.
  void Pack(Matrix from, size_t first_row, size_t rows) const;
  // Returns up to `count` columns from `first` on, which must be a multiple of kBlock.
  Panels ColumnBlock(size_t first, size_t count) const {
    return {data + first * depth, depth, std::min(count, columns - first)};
  }

  float *data;
  size_t depth, columns;
};

// So many rows of a panel stay in the L1 cache while the rows of A go by.
constexpr size_t kDepthBlock = 256;

// Returns how much of the remaining depth to take next. A short remainder joins the block before it.
constexpr size_t NextDepthBlock(size_t remaining) { return remaining < 3 * kDepthBlock / 2 ? remaining : kDepthBlock; }

// Multiplies `rows` rows of `a`, each `depth` long, with the rows of `b` from `first_row` on.
void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const MatmulOutput &result);

// Writes the result of a matmul of depth 0: the clamped bias, or zeros.
void FillWithBias(size_t rows, size_t columns, const MatmulOutput &result);

}  // namespace bridge

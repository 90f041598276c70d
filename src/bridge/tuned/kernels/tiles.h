// Matrix products by the library's register-tile kernels: the best of them that this CPU can run.
#pragma once

#include "tuned/simd/lanes.h"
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

// A matrix of int8, with a scale for each row or for each column.
struct Codes {
  const int8_t *data;
  size_t rows, columns;
  const float *scales;
  bool by_row, dense;

  // The numbers of a block, with rows that are `stride` apart.
  void Decode(size_t top, size_t left, size_t height, size_t width, float *to, size_t stride) const;
};

// The right-hand matrix of a product as the kernels read it: in panels of a few columns, each stored row by row.
struct Panels {
  // Every kind of panel divides this many columns.
  static constexpr size_t kBlock = 64;
  static size_t Floats(size_t depth, size_t columns);

  // Whether plain rows, that far apart, have this form already.
  static bool IsOnePanel(size_t columns, size_t stride);

  // Fills `rows` rows from `first_row` on.
  void Pack(Matrix from, size_t first_row, size_t rows) const;
  // `first` is a multiple of kBlock.
  Panels Columns(size_t first, size_t most) const {
    return {data + first * depth, depth, std::min(most, columns - first)};
  }

  float *data;
  size_t depth, columns;
};

// Where a product goes, and what happens to it on the way.
struct Result {
  float *data;
  size_t stride;
  const float *bias = nullptr;  // Readable to the next multiple of 16.
  Clamp clamp = Clamp::kNone;
  bool add = false;  // To what is there, in place of the bias.

  Result At(size_t row, size_t column) const {
    return {data + row * stride + column, stride, bias ? bias + column : nullptr, clamp, add};
  }
  // For one of several products whose sum is the result.
  Result Term(bool first, bool last) const { return {data, stride, bias, last ? clamp : Clamp::kNone, add || !first}; }
};

// The product of `rows` rows of `a`, each `depth` long, with the rows of `b` from `first_row` on.
void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const Result &result, Scratch &scratch);

// The product with nothing: the bias, or zeros.
void MultiplyNothing(size_t rows, size_t columns, const Result &result);

}  // namespace bridge

// The geometry of a matrix product.
#pragma once

#include "tuned/kernels/strided.h"
#include "tuned/kernels/tiles.h"

namespace bridge {

// `count` matrices in a tensor. A turned one is stored transposed.
struct Factor {
  Factor() = default;
  Factor(int count, int rows, int columns, bool turned);

  // Where they lie if the tensor is that view. Nothing if the kernels could not read them there.
  std::optional<Factor> Through(const Strided &view) const;

  Matrix At(const float *data, size_t index) const {
    return {data + offset + matrices.OffsetOf(index), row_step, column_step};
  }

  int count = 0, rows = 0, columns = 0;
  bool turned = false;
  size_t offset = 0, row_step = 0, column_step = 0;
  Strides matrices;  // Empty if one matrix serves all products.
};

struct Factors {
  size_t count, rows, depth, columns;
  Factor a, b;
};

}  // namespace bridge

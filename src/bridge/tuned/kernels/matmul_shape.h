// The sizes of a batch of matmuls, and where their operands lie in their tensors.
#pragma once

#include "tuned/kernels/strided.h"
#include "tuned/kernels/tiles.h"

namespace bridge {

// `count` matrices of `rows` by `columns` in one tensor. If `transposed`, each is stored column by column.
struct MatmulOperand {
  MatmulOperand() = default;
  MatmulOperand(int count, int rows, int columns, bool transposed);

  // Returns the same matrices inside the view's source, or nothing if the kernels could not follow those strides.
  std::optional<MatmulOperand> Through(const StridedView &view) const;

  Matrix At(const float *data, size_t index) const {
    return {data + offset + matrices.OffsetOf(index), row_step, column_step};
  }

  int count = 0, rows = 0, columns = 0;
  bool transposed = false;
  size_t offset = 0, row_step = 0, column_step = 0;
  Strides matrices;  // They lead from one matrix to the next, and are empty if one matrix serves the whole batch.
};

struct MatmulShape {
  size_t count, rows, depth, columns;  // The count is 0 in a step that is no matmul.
  MatmulOperand a, b;
};

}  // namespace bridge

// Computes the strides of a matmul's operand, in its own tensor or in the source of a view.
#include "tuned/kernels/matmul_shape.h"

namespace bridge {

MatmulOperand::MatmulOperand(int count, int rows, int columns, bool transposed)
    : count(count),
      rows(rows),
      columns(columns),
      transposed(transposed),
      row_step(transposed ? 1 : columns),
      column_step(transposed ? rows : 1) {
  matrices.Append({static_cast<size_t>(count), static_cast<size_t>(rows) * columns});
}

std::optional<MatmulOperand> MatmulOperand::Through(const StridedView &view) const {
  const auto parts = view.axes.Split(transposed ? Shape{count, columns, rows} : Shape{count, rows, columns});
  if (!parts) return std::nullopt;
  const Strides &down = (*parts)[transposed ? 2 : 1], &across = (*parts)[transposed ? 1 : 2];
  // The kernels need evenly spaced rows and columns, and one of the two contiguous.
  if (down.size() > 1 || across.size() > 1) return std::nullopt;
  MatmulOperand operand = *this;
  operand.offset = view.offset;
  operand.matrices = (*parts)[0];
  if (!down.empty()) operand.row_step = down[0].step;
  if (!across.empty()) operand.column_step = across[0].step;
  const bool readable = std::min(operand.row_step, operand.column_step) == 1;
  return readable ? std::optional(operand) : std::nullopt;
}

}  // namespace bridge

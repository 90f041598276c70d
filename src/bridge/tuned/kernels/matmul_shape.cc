#include "tuned/kernels/matmul_shape.h"

namespace bridge {

Factor::Factor(int count, int rows, int columns, bool turned)
    : count(count),
      rows(rows),
      columns(columns),
      turned(turned),
      row_step(turned ? 1 : columns),
      column_step(turned ? rows : 1) {
  matrices.Append({static_cast<size_t>(count), static_cast<size_t>(rows) * columns});
}

std::optional<Factor> Factor::Through(const Strided &view) const {
  const auto parts = view.axes.Split(turned ? Shape{count, columns, rows} : Shape{count, rows, columns});
  if (!parts) return std::nullopt;
  const Strides &down = (*parts)[1 + turned], &across = (*parts)[2 - turned];
  if (down.size() > 1 || across.size() > 1) return std::nullopt;
  Factor found = *this;
  found.offset = view.offset;
  found.matrices = (*parts)[0];
  if (!down.empty()) found.row_step = down[0].step;
  if (!across.empty()) found.column_step = across[0].step;
  const bool readable = std::min(found.row_step, found.column_step) == 1;
  return readable ? std::optional(found) : std::nullopt;
}

}  // namespace bridge

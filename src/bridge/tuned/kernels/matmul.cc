#include "tuned/kernels/matmul.h"

#include "tuned/kernels/copying.h"

namespace bridge {
namespace {

constexpr size_t kDepthBlock = 256, kColumnBlock = 8 * Panels::kBlock, kRowBlock = 48;

// Roughly what it costs to bring the operands into the kernels' form and to feed the kernels, in floats moved.
double Overhead(const Product &product) {
  const double a = 1.0 * product.rows * product.depth, b = 1.0 * product.depth * product.columns;
  const double tiles = a * std::max<size_t>(RoundUp(product.columns, 16), 24) / 16;
  return tiles + (product.a.column_stride == 1 ? 0 : 2 * a) + (product.b.column_stride == 1 ? b / 2 : 2 * b);
}

void ComputeBlocks(const Product &product, Scratch &scratch) {
  const auto &[a, b, rows, depth, columns, result, whole] = product;
  for (size_t left = 0; left < columns; left += kColumnBlock) {
    for (size_t done = 0; done < depth;) {
      const size_t piece = depth - done < 3 * kDepthBlock / 2 ? depth - done : kDepthBlock,
                   width = std::min(kColumnBlock, columns - left);
      const bool is_panel = b.column_stride == 1 && Panels::IsOnePanel(columns, b.row_stride);
      float *packed = whole      ? whole + left * depth
                      : is_panel ? const_cast<float *>(b.At(done, 0).data)
                                 : scratch.Floats(Scratch::kRight, Panels::Floats(piece, width));
      const Panels panels{packed, whole ? depth : piece, width};
      if (!whole && !is_panel) panels.Pack(b.At(done, left), 0, piece);
      for (size_t top = 0; top < rows; top += kRowBlock) {
        const size_t height = std::min(kRowBlock, rows - top);
        Matrix block = a.At(top, done);
        if (block.column_stride != 1) {
          // Turning a few rows too many is faster than turning single numbers.
          float *turned = scratch.Floats(Scratch::kLeft, kRowBlock * (piece + 16));
          Transpose(block.data, block.column_stride, piece, std::max<size_t>(height, kLanes), turned, piece + 16);
          block = {turned, piece + 16, 1};
        }
        Multiply(block.data, block.row_stride, height, panels, whole ? done : 0, piece,
                 result.At(top, left).Term(done == 0, done + piece == depth), scratch);
      }
      done += piece;
    }
  }
}

}  // namespace

void Product::Compute(Scratch &scratch) const {
  // (A B)' = B' A' may spare the larger operand a transposition, for that of a small result.
  Product turned{b.Transposed(), a.Transposed(), columns, depth, rows, {nullptr, rows}};
  if (packed || result.add || rows * columns > 1 << 18 || Overhead(turned) + 4.0 * rows * columns >= Overhead(*this))
    return ComputeBlocks(*this, scratch);
  turned.result.data = scratch.Floats(Scratch::kImage, rows * columns);
  ComputeBlocks(turned, scratch);
  Transpose(turned.result.data, rows, columns, rows, result.data, result.stride);
  if (!result.bias && result.clamp == Clamp::kNone) return;
  const Bounds bounds(result.clamp);
  for (size_t row = 0; row < rows; ++row) {
    float *values = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      values[column] = bounds.Apply(values[column] + (result.bias ? result.bias[column] : 0));
  }
}

// The cut depends on the shapes alone: it decides in which order numbers are added.
void Product::Compute(ThreadPool &pool) const {
  // Cutting costs nothing once b is packed.
  const size_t parts = std::clamp<size_t>(cost() / 50e3, packed && cost() > kSmallJob ? 2 : 1, 8);
  if (parts < 2) return pool.Run(1, 0, [&](size_t, Scratch &scratch) { Compute(scratch); });
  const bool plain = !packed && !result.bias && result.clamp == Clamp::kNone && result.stride == columns;
  if (plain && depth >= 2 * std::max(rows, columns) && rows * columns <= 1 << 18) {
    const size_t step = RoundUp(CeilDiv(depth, std::clamp<size_t>(depth / kDepthBlock, 2, parts)), 16);
    return SumOfParts(
        pool, CeilDiv(depth, step), rows * columns, cost(), result.data,
        [&](size_t part, float *sum, Scratch &scratch) {
          const size_t first = part * step;
          Product{a.At(0, first), b.At(first, 0), rows, std::min(step, depth - first), columns, {sum, columns}}.Compute(
              scratch);
        });
  }
  // Each part prepares the whole of the operand that is not cut.
  const bool by_rows = rows >= columns || (packed && rows >= 24 && depth * columns <= 1 << 16);
  const size_t length = by_rows ? rows : columns, grain = !by_rows ? Panels::kBlock : packed ? 6 : kRowBlock;
  const size_t step = RoundUp(CeilDiv(length, std::clamp<size_t>(length / 256, 2, parts)), grain);
  pool.Run(CeilDiv(length, step), cost(), [&](size_t part, Scratch &scratch) {
    const size_t first = part * step, count = std::min(step, length - first);
    if (by_rows) {
      Product{a.At(first, 0), b, count, depth, columns, result.At(first, 0), packed}.Compute(scratch);
    } else {
      Product{a, b.At(0, first), rows, depth, count, result.At(0, first), packed ? packed + first * depth : nullptr}
          .Compute(scratch);
    }
  });
}

}  // namespace bridge

// Cuts a matmul into tasks for the threads, and each task into blocks for the caches.
#include "tuned/kernels/matmul.h"

#include "tuned/kernels/copying.h"

namespace bridge {
namespace {

constexpr size_t kColumnBlock = 8 * Panels::kBlock, kRowBlock = 48;
// Only a result up to this size is computed into extra memory, to be transposed or summed afterwards.
constexpr size_t kMaxSpareResult = 1 << 18;

// Estimates, in floats moved, what it costs to bring the operands into the kernels' layout and to feed the kernels.
double Overhead(const Matmul &matmul) {
  const double a_size = 1.0 * matmul.rows * matmul.depth, b_size = 1.0 * matmul.depth * matmul.columns;
  const double feeding = a_size * std::max<size_t>(RoundUp(matmul.columns, 16), 24) / 16;
  const double transposing_a = matmul.a.column_stride == 1 ? 0 : 2 * a_size;
  const double packing_b = matmul.b.column_stride == 1 ? b_size / 2 : 2 * b_size;
  return feeding + transposing_a + packing_b;
}

// Returns that block of b as panels. It is packed into scratch memory unless it has their layout already.
Panels PackBlock(const Matmul &matmul, size_t top, size_t left, size_t depth, size_t width, Scratch &scratch) {
  const Matrix &b = matmul.b;
  if (b.column_stride == 1 && Panels::IsOnePanel(matmul.columns, b.row_stride))
    return {const_cast<float *>(b.At(top, 0).data), depth, width};
  const Panels panels{scratch.Floats(Scratch::kRight, Panels::Floats(depth, width)), depth, width};
  panels.Pack(b.At(top, left), 0, depth);
  return panels;
}

// Returns a block of a with contiguous rows, which the kernels need.
Matrix RowMajor(Matrix block, size_t height, size_t depth, Scratch &scratch) {
  if (block.column_stride == 1) return block;
  constexpr size_t kMinRows = 8;  // Transposing a few rows too many is faster than moving single numbers.
  const size_t stride = depth + kLineFloats;
  float *rows = scratch.Floats(Scratch::kLeft, kRowBlock * stride);
  Transpose(block.data, block.column_stride, depth, std::max(height, kMinRows), rows, stride);
  return {rows, stride, 1};
}

void ComputeBlocks(const Matmul &matmul, Scratch &scratch) {
  for (size_t left = 0; left < matmul.columns; left += kColumnBlock) {
    const size_t width = std::min(kColumnBlock, matmul.columns - left);
    for (size_t done = 0; done < matmul.depth;) {
      const size_t depth = NextDepthBlock(matmul.depth - done);
      const Panels panels = matmul.packed ? Panels{matmul.packed + left * matmul.depth, matmul.depth, width}
                                          : PackBlock(matmul, done, left, depth, width, scratch);
      const size_t first_row = matmul.packed ? done : 0;
      for (size_t top = 0; top < matmul.rows; top += kRowBlock) {
        const size_t height = std::min(kRowBlock, matmul.rows - top);
        const Matrix a = RowMajor(matmul.a.At(top, done), height, depth, scratch);
        const MatmulOutput result = matmul.result.At(top, left).Term(done == 0, done + depth == matmul.depth);
        Multiply(a.data, a.row_stride, height, panels, first_row, depth, result);
      }
      done += depth;
    }
  }
}

// Each task multiplies a range of the depth, and their results are summed.
void SplitDepth(ThreadPool &pool, const Matmul &matmul, size_t max_tasks) {
  const size_t tasks = std::clamp<size_t>(matmul.depth / kDepthBlock, 2, max_tasks);
  const size_t step = RoundUp(CeilDiv(matmul.depth, tasks), kMaxLanes);
  const auto compute_part = [&](size_t task, float *sum, Scratch &scratch) {
    const size_t first = task * step, depth = std::min(step, matmul.depth - first);
    const MatmulOutput result{sum, matmul.columns};
    Matmul{matmul.a.At(0, first), matmul.b.At(first, 0), matmul.rows, depth, matmul.columns, result}.Compute(scratch);
  };
  SumOfParts(pool, CeilDiv(matmul.depth, step), matmul.rows * matmul.columns, matmul.cost(), matmul.result.data,
             compute_part);
}

// Each task computes some rows or some columns. It has to prepare the whole of the operand that is not cut.
void SplitResult(ThreadPool &pool, const Matmul &matmul, size_t max_tasks) {
  constexpr size_t kTaskLength = 256, kTileRows = 6, kEnoughRows = 24, kSmallMatrix = 1 << 16;
  const bool b_is_cheap = matmul.packed && matmul.depth * matmul.columns <= kSmallMatrix;
  const bool by_rows = matmul.rows >= matmul.columns || (b_is_cheap && matmul.rows >= kEnoughRows);
  const size_t length = by_rows ? matmul.rows : matmul.columns;
  const size_t row_grain = matmul.packed ? kTileRows : kRowBlock;
  const size_t tasks = std::clamp<size_t>(length / kTaskLength, 2, max_tasks);
  const size_t step = RoundUp(CeilDiv(length, tasks), by_rows ? row_grain : Panels::kBlock);
  pool.ForEach(CeilDiv(length, step), matmul.cost(), [&](size_t task, Scratch &scratch) {
    const size_t first = task * step, count = std::min(step, length - first);
    Matmul part = matmul;
    if (by_rows) {
      part.rows = count;
      part.a = matmul.a.At(first, 0);
      part.result = matmul.result.At(first, 0);
    } else {
      part.columns = count;
      part.b = matmul.b.At(0, first);
      part.result = matmul.result.At(0, first);
      if (part.packed) part.packed += first * matmul.depth;
    }
    part.Compute(scratch);
  });
}

}  // namespace

void Matmul::Compute(Scratch &scratch) const {
  // Computing (a b)ᵀ = bᵀ aᵀ may spare a large operand its transposition, at the price of transposing a small result.
  Matmul swapped{b.Transposed(), a.Transposed(), columns, depth, rows, {nullptr, rows}};
  // Without a swap, each sum starts from its bias. A swap can do the same only with a kernel that accumulates.
  const bool starts_from_bias = batch_invariant && result.bias;
  const bool keeps_order = !starts_from_bias || NextDepthBlock(depth) % kMaxLanes == 0;
  const bool can_swap = !packed && !result.accumulate && rows * columns <= kMaxSpareResult && keeps_order;
  if (!can_swap || Overhead(swapped) + 4.0 * rows * columns >= Overhead(*this)) return ComputeBlocks(*this, scratch);
  swapped.result.data = scratch.Floats(Scratch::kImage, rows * columns);
  swapped.result.accumulate = starts_from_bias;
  for (size_t column = 0; starts_from_bias && column < columns; ++column)
    std::fill_n(swapped.result.data + column * rows, rows, result.bias[column]);
  ComputeBlocks(swapped, scratch);
  Transpose(swapped.result.data, rows, columns, rows, result.data, result.stride);
  const float *bias = starts_from_bias ? nullptr : result.bias;
  if (!bias && result.clamp == Clamp::kNone) return;
  const ClampBounds bounds(result.clamp);
  for (size_t row = 0; row < rows; ++row) {
    float *values = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      values[column] = bounds.Apply(values[column] + (bias ? bias[column] : 0));
  }
}

// The cut into tasks must not depend on the threads, because it decides in which order numbers are added.
void Matmul::Compute(ThreadPool &pool) const {
  constexpr double kTaskCost = 50e3;
  constexpr size_t kMaxTasks = 8;
  const size_t min_tasks = packed && cost() > kSmallJobCost ? 2 : 1;  // Cutting costs nothing once b is packed.
  const size_t max_tasks = std::clamp<size_t>(cost() / kTaskCost, min_tasks, kMaxTasks);
  if (max_tasks < 2) return pool.ForEach(1, 0, [&](size_t, Scratch &scratch) { Compute(scratch); });
  const bool can_sum =
      !packed && !result.bias && !result.accumulate && result.clamp == Clamp::kNone && result.stride == columns;
  const bool is_deep = depth >= 2 * std::max(rows, columns) && rows * columns <= kMaxSpareResult;
  if (can_sum && is_deep && !batch_invariant) return SplitDepth(pool, *this, max_tasks);
  SplitResult(pool, *this, max_tasks);
}

}  // namespace bridge

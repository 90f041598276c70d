// Two ways to multiply by int8 weights: in integers, after rounding the other operand to 16 bits, or in floats, after
// dequantizing a block of the weights. The first is faster, and the second works for every CPU, weight and input.
#include "tuned/kernels/kernels.h"
#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

// Both ways take so many columns of the weights at a time.
constexpr size_t kBlockColumns = Panels::kBlock;

// Returns the arguments that write a block of the matrix row by row. The caller sets the target.
DequantizeArgs BlockOf(const Int8Matrix &b, size_t top, size_t left, size_t height, size_t width) {
  const float *scales = b.scales + (b.per_row ? top : left);
  return {b.data + top * b.columns + left, scales, b.per_row, false, height, width, b.columns, width, kLineFloats, {}};
}

void MultiplyAsFloats(ThreadPool &pool, const Matmul &matmul, const Int8Matrix &b, bool transposed) {
  pool.ForRanges(matmul.columns, kBlockColumns, matmul.cost(), [&](size_t first, size_t end, Scratch &scratch) {
    for (size_t done = 0; done < matmul.depth;) {
      const size_t depth = NextDepthBlock(matmul.depth - done);
      float *packed = scratch.Floats(Scratch::kRight, Panels::Floats(depth, kBlockColumns));
      for (size_t left = first; left < end; left += kBlockColumns) {
        const size_t width = std::min(kBlockColumns, end - left);
        DequantizeArgs block = transposed ? BlockOf(b, left, done, width, depth) : BlockOf(b, done, left, depth, width);
        block.transposes = transposed;
        block.target = packed;
        // The block is one panel, or else each panel is one line wide.
        const size_t padded_width = Panels::Floats(1, width);
        const bool is_one_panel = Panels::IsOnePanel(width, padded_width);
        block.target_stride = is_one_panel ? padded_width : kLineFloats;
        block.line_stride = is_one_panel ? kLineFloats : kLineFloats * depth;
        BRIDGE_WIDEST(Dequantize)(block);
        const MatmulOutput result = matmul.result.At(0, left).Term(done == 0, done + depth == matmul.depth);
        Matmul{matmul.a.At(0, done), {}, matmul.rows, depth, width, result, packed}.Compute(scratch);
      }
      done += depth;
    }
  });
}

struct Range {
  size_t first, end;
  size_t size() const { return end - first; }
  // Returns up to `length` indices of this range, from `start` on.
  Range Part(size_t start, size_t length) const { return {start, std::min(end, start + length)}; }
};

WeightBlock WeightsAt(const Int8Matrix &b, bool transposed, Range depth, Range columns) {
  const Range down = transposed ? columns : depth, across = transposed ? depth : columns;
  return {b.data + down.first * b.columns + across.first, down.size(), across.size()};
}

// Computes those rows and columns of the result in integers. Each piece of a row of `a` is rounded to 16 bits, which is
// far finer than the weights. Returns false, with the result unfinished, if `a` holds NaN or a huge number.
bool TryMultiplyAsIntegers(const Matmul &matmul, const Int8Matrix &b, bool transposed, Range rows, Range columns,
                           Scratch &scratch) {
  constexpr size_t kSparePanelRows = 32, kPrefetchRows = 3;
  const auto quantize_row = BRIDGE_WIDEST(QuantizeRow);
  const auto multiply = BRIDGE_WIDEST(MultiplyIntegers);
  const Range depth{0, matmul.depth};
  const size_t piece_length = RoundUp(CeilDiv(depth.end, CeilDiv(depth.end, kMaxIntegerDepth)), kMaxLanes);
  // Scratch counts floats, each of which has room for two 16-bit numbers.
  auto *words = reinterpret_cast<int32_t *>(scratch.Floats(Scratch::kLeft, rows.size() * piece_length / 2));
  auto *panel = reinterpret_cast<int32_t *>(
      scratch.Floats(Scratch::kRight, (piece_length + kSparePanelRows) * kBlockColumns / 2));
  auto *row_info = reinterpret_cast<QuantizedRow *>(
      scratch.Floats(Scratch::kTile, rows.size() * sizeof(QuantizedRow) / sizeof(float)));
  // Scales that vary along the depth cannot be applied after the sum, so they are applied to `a` before it is rounded.
  const bool scales_along_depth = b.per_row != transposed;

  for (Range piece = depth.Part(0, piece_length); piece.size(); piece = depth.Part(piece.end, piece_length)) {
    const float *depth_scales = scales_along_depth ? b.scales + piece.first : nullptr;
    const size_t row_words = RoundUp(piece.size(), kMaxLanes) / 2;
    for (size_t row = 0; row < rows.size(); ++row) {
      const float *x = matmul.a.At(rows.first + row, piece.first).data;
      const float *later_row = x + kPrefetchRows * matmul.a.row_stride;
      row_info[row] = quantize_row({x, depth_scales, piece.size(), later_row, words + row * row_words});
      if (row_info[row].scale == 0) return false;
    }
    const Range first_block = columns.Part(columns.first, kBlockColumns);
    for (Range block = first_block; block.size(); block = columns.Part(block.end, kBlockColumns)) {
      const WeightBlock next = block.end < columns.end
                                   ? WeightsAt(b, transposed, piece, columns.Part(block.end, kBlockColumns))
                                   : WeightsAt(b, transposed, depth.Part(piece.end, piece_length), first_block);
      const int8_t *weights = WeightsAt(b, transposed, piece, block).data;
      const float *column_scales = scales_along_depth ? nullptr : b.scales + block.first;
      const MatmulOutput y = matmul.result.At(rows.first, block.first).Term(piece.first == 0, piece.end == depth.end);
      multiply({words, row_info, weights, next, column_scales, transposed, rows.size(), piece.size(), block.size(),
                b.columns, panel, y});
    }
  }
  return true;
}

}  // namespace

void MultiplyInt8(ThreadPool &pool, const Matmul &matmul, const Int8Matrix &b, bool transposed) {
  constexpr size_t kMinSide = 32, kMinTaskRows = 48, kMaxTaskRows = 384;
  const bool integers_pay =
      kCpu.fast_integer_matmul && matmul.a.column_stride == 1 && std::min(matmul.depth, matmul.columns) >= kMinSide;
  if (!integers_pay || !b.dense) return MultiplyAsFloats(pool, matmul, b, transposed);

  // Each task rounds its own rows and packs its own columns. The sums are exact, so the cut may depend on the threads.
  const Range rows{0, matmul.rows}, columns{0, matmul.columns};
  const double cost = matmul.cost() / 2;
  const size_t threads = pool.ThreadsFor(cost);
  const size_t tasks_down =
      rows.size() < threads * kMinTaskRows ? 1 : RoundUp(CeilDiv(rows.size(), kMaxTaskRows), threads);
  const size_t height = RoundUp(CeilDiv(rows.size(), tasks_down), 2);
  const size_t width = RoundUp(CeilDiv(columns.size(), CeilDiv(threads, tasks_down)), kBlockColumns);
  const size_t tasks_across = CeilDiv(columns.size(), width);
  std::atomic<bool> failed = false;
  pool.ForEach(CeilDiv(rows.size(), height) * tasks_across, cost, [&](size_t task, Scratch &scratch) {
    const Range task_rows = rows.Part(task / tasks_across * height, height);
    const Range task_columns = columns.Part(task % tasks_across * width, width);
    if (!TryMultiplyAsIntegers(matmul, b, transposed, task_rows, task_columns, scratch)) failed = true;
  });
  if (failed) MultiplyAsFloats(pool, matmul, b, transposed);
}

void DequantizeRows(ThreadPool &pool, const Int8Matrix &matrix, const lite::Tensor *indices, float *result) {
  const size_t count = indices ? indices->ElementsNum() : matrix.rows;
  const int *rows = indices ? static_cast<const int *>(indices->data) : nullptr;
  const auto is_out_of_range = [&](int row) { return static_cast<size_t>(row) >= matrix.rows; };
  Require(!rows || std::none_of(rows, rows + count, is_out_of_range), kMSStatusLiteInputParamInvalid,
          "an index is none of the table's rows");
  pool.ForRanges(count, 1, MemoryCost(count * matrix.columns), [&](size_t first, size_t end, Scratch &) {
    for (size_t i = first; i < end; ++i) {
      DequantizeArgs row = BlockOf(matrix, rows ? rows[i] : i, 0, 1, matrix.columns);
      row.target = result + i * matrix.columns;
      BRIDGE_WIDEST(Dequantize)(row);
    }
  });
}

}  // namespace bridge

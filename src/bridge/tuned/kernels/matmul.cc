// Cuts a matmul into tasks for the threads, and each task into blocks for the caches.
#include "tuned/kernels/matmul.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

constexpr size_t kColumnBlock = 8 * Panels::kBlock, kRowBlock = 48;

// Estimates, in floats moved, what it costs to bring the operands into the kernels' layout and to feed the kernels.
double Overhead(const Matmul &matmul) {
  const double a_size = 1.0 * matmul.rows * matmul.depth, b_size = 1.0 * matmul.depth * matmul.columns;
  const double feeding = a_size * std::max<size_t>(RoundUp(matmul.columns, 16), 24) / 16;
  const double transposing_a = matmul.a.column_stride == 1 ? 0 : 2 * a_size;
  const double packing_b = matmul.b.column_stride == 1 ? b_size / 2 : 2 * b_size;
  return feeding + transposing_a + packing_b;
}

// Whether skipping the zeros of a would pay, as it does after a ReLU. A sample of its numbers tells.
bool IsSparse(const Matmul &matmul) {
  constexpr size_t kMinRows = 32, kMinProducts = 1 << 20, kProbes = 128, kFirstProbes = 12;
  constexpr size_t kMaxNonzeros = kLanes == 4 ? 52 : 76;  // NEON's sparse loop needs more instructions for addresses.
  if (kCpu.avx512 || matmul.rows < kMinRows || std::min(matmul.depth, matmul.columns) < kSparseSide) return false;
  if (matmul.rows * matmul.depth * matmul.columns < kMinProducts) return false;
  size_t nonzeros = 0;
  for (size_t probe = 0; probe < kProbes; ++probe) {
    if (probe == kFirstProbes && nonzeros == probe) return false;
    const uint64_t random = SplitMix64(0, probe);
    nonzeros += *matmul.a.At((random >> 32) * matmul.rows >> 32, uint32_t(random) * matmul.depth >> 32).data != 0;
  }
  return nonzeros <= kMaxNonzeros;
}

// It compares magnitudes by their bits, which the compiler can vectorise.
bool AreFinite(const float *numbers, size_t count) {
  constexpr uint32_t kInfinityBits = 0x7f800000;
  uint32_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits;
    memcpy(&bits, numbers + i, sizeof(bits));
    largest = std::max(largest, bits & kInfinityBits);
  }
  return largest < kInfinityBits;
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

// Skipping a zero of a changes no sum, unless it would have met an infinity or a NaN of b.
void ComputeBlocks(const Matmul &matmul, bool is_sparse, Scratch &scratch) {
  static_assert(kRowBlock <= kMaxSparseRows && kSparseSide % Panels::kBlock == 0);
  for (size_t left = 0; left < matmul.columns; left += kColumnBlock) {
    const size_t width = std::min(kColumnBlock, matmul.columns - left);
    size_t sparse_width = is_sparse ? width / kSparseSide * kSparseSide : 0;
    for (size_t done = 0; done < matmul.depth;) {
      const size_t depth = NextDepthBlock(matmul.depth - done);
      const Panels panels = matmul.packed ? Panels{matmul.packed + left * matmul.depth, matmul.depth, width}
                                          : PackBlock(matmul, done, left, depth, width, scratch);
      const size_t first_row = matmul.packed ? done : 0;
      if (first_row == 0 && !AreFinite(panels.data, panels.depth * sparse_width)) sparse_width = 0;
      for (size_t top = 0; top < matmul.rows; top += kRowBlock) {
        const size_t height = std::min(kRowBlock, matmul.rows - top);
        const Matrix a = RowMajor(matmul.a.At(top, done), height, depth, scratch);
        const MatmulOutput result = matmul.result.At(top, left).Term(done == 0, done + depth == matmul.depth);
        const float *b = panels.data + first_row * kPanelColumns;
        if (sparse_width)
          baseline::MultiplySparse({a.data, b, height, depth, sparse_width, a.row_stride, panels.depth, result});
        if (sparse_width == width) continue;
        Multiply(a.data, a.row_stride, height, panels.ColumnBlock(sparse_width, width), first_row, depth,
                 result.At(0, sparse_width));
      }
      done += depth;
    }
  }
}

Matmul RowsOf(Matmul matmul, size_t first, size_t count) {
  matmul.rows = count;
  matmul.a = matmul.a.At(first, 0);
  matmul.result = matmul.result.At(first, 0);
  return matmul;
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
    if (by_rows) return RowsOf(matmul, first, count).Compute(scratch);
    Matmul part = matmul;
    part.columns = count;
    part.b = matmul.b.At(0, first);
    part.result = matmul.result.At(0, first);
    if (part.packed) part.packed += first * matmul.depth;
    part.Compute(scratch);
  });
}

}  // namespace

void Matmul::Compute(Scratch &scratch, ThreadPool *pool) const {
  // A cut between rows changes no bit, so it may depend on the threads.
  const auto compute = [&](const Matmul &whole, bool is_sparse) {
    constexpr size_t kRowGrain = 8;
    if (!pool) return ComputeBlocks(whole, is_sparse, scratch);
    pool->ForRanges(whole.rows, kRowGrain, cost(), [&](size_t first, size_t end, Scratch &own_scratch) {
      ComputeBlocks(RowsOf(whole, first, end - first), is_sparse, own_scratch);
    });
  };
  // Computing (a b)ᵀ = bᵀ aᵀ may spare a large operand its transposition, at the price of transposing a small result.
  Matmul swapped{b.Transposed(), a.Transposed(), columns, depth, rows, {nullptr, rows}};
  // Without a swap, each sum starts from its bias. A swap can do the same only with a kernel that accumulates.
  const bool starts_from_bias = batch_invariant && result.bias;
  const bool keeps_order = !starts_from_bias || NextDepthBlock(depth) % kMaxLanes == 0;
  const bool can_swap = !packed && !result.accumulate && rows * columns <= kMaxSpareResult && keeps_order;
  const bool is_sparse = IsSparse(*this), swapped_is_sparse = can_swap && IsSparse(swapped);
  // The data may decide only without a bias, since both ways then give the same bits.
  const bool zeros_decide = is_sparse != swapped_is_sparse && !result.bias;
  const bool swap_pays = zeros_decide ? swapped_is_sparse : Overhead(swapped) + 4.0 * rows * columns < Overhead(*this);
  if (!can_swap || !swap_pays) return compute(*this, is_sparse);
  swapped.result.data = scratch.Floats(Scratch::kImage, rows * columns);
  swapped.result.accumulate = starts_from_bias;
  for (size_t column = 0; starts_from_bias && column < columns; ++column)
    std::fill_n(swapped.result.data + column * rows, rows, result.bias[column]);
  compute(swapped, swapped_is_sparse);
  Transpose(swapped.result.data, rows, columns, rows, result.data, result.stride);
  const float *bias = starts_from_bias ? nullptr : result.bias;
  if (!bias && result.clamp == kNoClamp) return;
  for (size_t row = 0; row < rows; ++row) {
    float *values = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      values[column] = result.clamp.Apply(values[column] + (bias ? bias[column] : 0));
  }
}

// The cut into tasks must not depend on the threads, because it decides in which order numbers are added.
void Matmul::Compute(ThreadPool &pool) const {
  constexpr double kTaskCost = 50e3;
  constexpr size_t kMaxTasks = 8;
  const size_t min_tasks = packed && cost() > kSmallJobCost ? 2 : 1;  // Cutting costs nothing once b is packed.
  const size_t max_tasks = std::clamp<size_t>(cost() / kTaskCost, min_tasks, kMaxTasks);
  if (max_tasks < 2) return pool.ForEach(1, 0, [&](size_t, Scratch &scratch) { Compute(scratch, &pool); });
  const bool can_sum =
      !packed && !result.bias && !result.accumulate && result.clamp == kNoClamp && result.stride == columns;
  const bool is_deep = depth >= 2 * std::max(rows, columns) && rows * columns <= kMaxSpareResult;
  if (can_sum && is_deep && !batch_invariant) return SplitDepth(pool, *this, max_tasks);
  SplitResult(pool, *this, max_tasks);
}

}  // namespace bridge

// Matmuls of whole matrices. They are cut into blocks that fit the caches, which tiles.h then multiplies.
#pragma once

#include "tuned/kernels/tiles.h"

namespace bridge {

// Only a result up to this size is computed into extra memory, to be transposed or summed afterwards.
constexpr size_t kMaxSpareResult = 1 << 18;

// result = a b, where a is `rows` by `depth` and b is `depth` by `columns`.
struct Matmul {
  Matrix a, b;
  size_t rows, depth, columns;
  MatmulOutput result;
  float *packed = nullptr;       // If set, it holds b as Panels, and `b` is not read.
  bool batch_invariant = false;  // Each sum is formed in one order, however many rows and columns there are.

  double cost() const {
    return MatmulCost(1.0 * rows * depth * columns) + MemoryCost(rows * depth + depth * columns + rows * columns) / 2;
  }

  // The first runs on the calling thread, and shares rows with a `pool` if it gets one. The second chooses the cut.
  void Compute(Scratch &scratch, ThreadPool *pool = nullptr) const;
  void Compute(ThreadPool &pool) const;
};

// Sets `result` to the sum of `parts` arrays of `size` floats, each of which fill(index, array, scratch) computes.
// Callers choose `parts` from shapes alone, so that the sum's rounding does not depend on the threads.
template <class Fill>
void SumOfParts(ThreadPool &pool, size_t parts, size_t size, double cost, float *result, Fill fill) {
  const size_t stride = RoundUp(size, kLineFloats);
  float *others = pool.Workspace((parts - 1) * stride);
  pool.ForEach(parts, cost, [&](size_t index, Scratch &scratch) {
    fill(index, index == 0 ? result : others + (index - 1) * stride, scratch);
  });
  for (size_t index = 1; index < parts; ++index) {
    const float *other = others + (index - 1) * stride;
    for (size_t i = 0; i < size; ++i) result[i] += other[i];
  }
}

}  // namespace bridge

// Products of plain matrices, in blocks that fit the caches.
#pragma once

#include "tuned/kernels/tiles.h"

namespace bridge {

struct Product {
  Matrix a, b;
  size_t rows, depth, columns;
  Result result;
  float *packed = nullptr;  // b as Panels, in place of `b`.

  double cost() const {
    return ProductCost(1.0 * rows * depth * columns) + MovingCost(rows * depth + depth * columns + rows * columns) / 2;
  }

  void Compute(Scratch &scratch) const;
  void Compute(ThreadPool &pool) const;
};

// `result` is the sum of `parts` arrays of `size` floats, each of which part(index, array, scratch) fills. Callers
// choose `parts` from shapes alone, so the sum does not depend on the threads.
template <class Part>
void SumOfParts(ThreadPool &pool, size_t parts, size_t size, double cost, float *result, Part part) {
  const size_t stride = RoundUp(size, 16);
  float *others = pool.Shared((parts - 1) * stride);
  pool.Run(parts, cost, [&](size_t index, Scratch &scratch) {
    part(index, index ? others + (index - 1) * stride : result, scratch);
  });
  for (size_t index = 1; index < parts; ++index) {
    const float *other = others + (index - 1) * stride;
    for (size_t i = 0; i < size; ++i) result[i] += other[i];
  }
}

}  // namespace bridge

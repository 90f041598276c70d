// Moving floats about.
#pragma once

#include "session/graph.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// to[column * to_stride + row] = from[row * from_stride + column]
void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride);

// The order of axes of a Transpose node, reduced to the fewest axes that move the same data.
struct Permutation {
  Permutation(const Shape &dims, const Shape &order);
  // That of a Tile node that repeats only axes of length 1.
  static Permutation Broadcast(const Shape &from, const Shape &to);
  bool moves_nothing() const { return sizes.size() <= 1; }

  std::vector<size_t> sizes, strides;  // For each axis of the result: its length, and its stride in the source.

 private:
  Permutation() = default;
  void Append(size_t size, size_t stride);
};

void Permute(ThreadPool &pool, const Permutation &permutation, const float *from, float *to);

// `widths` has the two of each axis.
void Pad(ThreadPool &pool, Shape dims, Shape widths, float fill, const float *from, float *to);

void Pick(ThreadPool &pool, const Shape &dims, size_t axis, const Shape &places, const float *from, float *to);

}  // namespace bridge

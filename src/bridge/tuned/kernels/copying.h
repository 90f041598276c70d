// Kernels that only move floats: transposes, broadcasts, padding and gathering.
#pragma once

#include "tuned/kernels/strided.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Sets to[column * to_stride + row] = from[row * from_stride + column].
void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride);

// A transpose or a broadcast, reduced to the fewest axes that move the same data.
struct Permutation {
  Permutation(const Shape &dims, const Shape &order);
  // `from` and `to` must have one rank, and may differ only where `from` has the length 1.
  static Permutation Broadcast(const Shape &from, const Shape &to);
  // Whether at most one axis is left. For a transpose that means that no element moves.
  bool is_identity() const { return axes.size() <= 1; }

  Strides axes;  // For each axis of the result, its length and its step in the source.

 private:
  Permutation() = default;
};

// The permutation must have at least two axes.
void Permute(ThreadPool &pool, const Permutation &permutation, const float *from, float *to);

// `widths` holds, for each axis, the padding before and the padding after.
void Pad(ThreadPool &pool, const Shape &dims, const Shape &widths, float fill, const float *from, float *to);

// The indices must be in range.
void Gather(ThreadPool &pool, const Shape &dims, size_t axis, const Shape &indices, const float *from, float *to);

}  // namespace bridge

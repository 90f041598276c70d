// Kernels that only move floats: transposes, broadcasts, padding and gathering.
#pragma once

#include "tuned/kernels/strided.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// Sets to[column * to_stride + row] = from[row * from_stride + column].
void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride);

// Copies a transposed or a broadcast view of `from`, which must have at least two axes.
void Permute(ThreadPool &pool, const Strides &axes, const float *from, float *to);

// `widths` holds, for each axis, the padding before and the padding after.
void Pad(ThreadPool &pool, const Shape &dims, const Shape &widths, float fill, const float *from, float *to);

// The indices must be in range.
void Gather(ThreadPool &pool, const Shape &dims, size_t axis, const Shape &indices, const float *from, float *to);

}  // namespace bridge

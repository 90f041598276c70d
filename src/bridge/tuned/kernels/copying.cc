// The loops that transpose, permute, pad and gather.
#include "tuned/kernels/copying.h"

#include "session/tensors.h"
#include "wheel_abi.h"

namespace bridge {
namespace {

int PaddedLength(const Shape &dims, const Shape &widths, size_t axis) {
  return dims[axis] + widths[2 * axis] + widths[2 * axis + 1];
}

bool IsUnpadded(const Shape &widths, size_t axis) { return widths[2 * axis] == 0 && widths[2 * axis + 1] == 0; }

// Pads one block of the axes from `axis` on. It advances `from`, and returns the end of what it wrote.
float *PadBlock(size_t axis, const Shape &dims, const Shape &widths, float fill, const float *&from, float *to) {
  size_t inner = 1;
  for (size_t later = axis + 1; later < dims.size(); ++later) inner *= PaddedLength(dims, widths, later);
  to = std::fill_n(to, widths[2 * axis] * inner, fill);
  if (axis + 1 == dims.size()) {
    to = std::copy_n(from, dims[axis], to);
    from += dims[axis];
  } else {
    for (int index = 0; index < dims[axis]; ++index) to = PadBlock(axis + 1, dims, widths, fill, from, to);
  }
  return std::fill_n(to, widths[2 * axis + 1] * inner, fill);
}

// Transposes a matrix with at least 4 rows and columns. The last block of each axis overlaps the one before.
void TransposeByFours(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
  typedef float Four __attribute__((vector_size(16), aligned(alignof(float)), may_alias));
  using Lanes = int __attribute__((vector_size(16)));
  constexpr Lanes kLow{0, 4, 1, 5}, kHigh{2, 6, 3, 7};
  for (size_t next_row = 0; next_row < rows; next_row += 4) {
    for (size_t next_column = 0; next_column < columns; next_column += 4) {
      const size_t row = std::min(next_row, rows - 4), column = std::min(next_column, columns - 4);
      const auto in = [&](size_t i) {
        return *reinterpret_cast<const Four *>(from + (row + i) * from_stride + column);
      };
      const auto out = [&](size_t i, Four x) { *reinterpret_cast<Four *>(to + (column + i) * to_stride + row) = x; };
      const Four a = __builtin_shuffle(in(0), in(2), kLow), b = __builtin_shuffle(in(1), in(3), kLow);
      const Four c = __builtin_shuffle(in(0), in(2), kHigh), d = __builtin_shuffle(in(1), in(3), kHigh);
      out(0, __builtin_shuffle(a, b, kLow));
      out(1, __builtin_shuffle(a, b, kHigh));
      out(2, __builtin_shuffle(c, d, kLow));
      out(3, __builtin_shuffle(c, d, kHigh));
    }
  }
}

}  // namespace

void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
  constexpr size_t kSide = 8, kShortRow = 64;
#if defined(__x86_64__)
  const auto transpose_block = Transpose8X8Fp32Avx;
#else
  const auto transpose_block = Transpose8X8Fp32Arm64;
#endif
  if (rows < kSide || columns < kSide) {
    if (std::min(rows, columns) >= 4) return TransposeByFours(from, from_stride, rows, columns, to, to_stride);
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < rows; ++row) to[column * to_stride + row] = from[row * from_stride + column];
    }
    return;
  }
  // A band of source rows fills whole cache lines of the target. The last block of each axis overlaps the one before.
  for (size_t band = 0; band < rows; band += kLineFloats) {
    for (size_t next_column = 0; next_column < columns; next_column += kSide) {
      const size_t column = std::min(next_column, columns - kSide);
      // The hardware prefetcher cannot follow short rows, so fetch the next band by hand.
      if (column % kLineFloats == 0 && columns <= kShortRow) {
        for (size_t row = band + kLineFloats; row < std::min(band + 2 * kLineFloats, rows); ++row)
          __builtin_prefetch(from + row * from_stride + column);
      }
      for (size_t next_row = band; next_row < std::min(band + kLineFloats, rows); next_row += kSide) {
        const size_t row = std::min(next_row, rows - kSide);
        transpose_block(from + row * from_stride + column, to + column * to_stride + row, from_stride, to_stride);
      }
    }
  }
}

void Pad(ThreadPool &pool, Shape dims, Shape widths, float fill, const float *from, float *to) {
  // A last axis without padding is merged into the one before, which makes the copies longer.
  while (dims.size() > 1 && IsUnpadded(widths, dims.size() - 1)) {
    const int length = dims.back();
    dims.pop_back();
    widths.resize(2 * dims.size());
    const size_t last = dims.size() - 1;
    dims[last] *= length;
    widths[2 * last] *= length;
    widths[2 * last + 1] *= length;
  }
  // A first axis without padding is divided among the threads.
  const bool splits = dims.size() > 1 && IsUnpadded(widths, 0);
  const size_t first_axis = splits ? 1 : 0;
  const size_t blocks = splits ? dims[0] : 1;
  size_t source_size = 1, target_size = 1;
  for (size_t axis = first_axis; axis < dims.size(); ++axis) {
    source_size *= dims[axis];
    target_size *= PaddedLength(dims, widths, axis);
  }
  pool.ForRanges(blocks, 1, MemoryCost(blocks * target_size), [&](size_t first, size_t end, Scratch &) {
    const float *source = from + first * source_size;
    for (size_t block = first; block < end; ++block)
      PadBlock(first_axis, dims, widths, fill, source, to + block * target_size);
  });
}

// The source is seen as [outer, dims[axis], inner].
void Gather(ThreadPool &pool, const Shape &dims, size_t axis, const Shape &indices, const float *from, float *to) {
  const size_t inner = StrideOf(dims.data(), dims.size(), axis);
  const size_t block_size = dims[axis] * inner;
  const size_t outer = dims[0] * StrideOf(dims.data(), dims.size(), 0) / block_size;
  pool.ForRanges(outer, 1, MemoryCost(outer * indices.size() * inner), [&](size_t first, size_t end, Scratch &) {
    float *target = to + first * indices.size() * inner;
    for (size_t block = first; block < end; ++block) {
      const float *source = from + block * block_size;
      if (inner == 1) {
        for (int index : indices) *target++ = source[index];
      } else {
        for (int index : indices) target = std::copy_n(source + index * inner, inner, target);
      }
    }
  });
}

Permutation::Permutation(const Shape &dims, const Shape &order) {
  for (int axis : order) axes.Append({static_cast<size_t>(dims[axis]), StrideOf(dims.data(), dims.size(), axis)});
}

Permutation Permutation::Broadcast(const Shape &from, const Shape &to) {
  Permutation broadcast;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    const size_t step = from[axis] == 1 ? 0 : StrideOf(from.data(), from.size(), axis);
    broadcast.axes.Append({static_cast<size_t>(to[axis]), step});
  }
  return broadcast;
}

// The work is cut into matrices whose columns are the result's last axis. If that is contiguous or broadcast in the
// source, the rows are the axis before it, and are copied. Otherwise the rows are the source's last axis, and the
// matrix is transposed.
void Permute(ThreadPool &pool, const Permutation &permutation, const float *from, float *to) {
  const Strides &axes = permutation.axes;
  const size_t last = axes.size() - 1;
  const bool transposes = axes[last].step > 1;
  size_t row_axis = last - 1;
  if (transposes)
    row_axis = std::find_if(axes.begin(), axes.end(), [](Stride axis) { return axis.step == 1; }) - axes.begin();
  std::vector<size_t> target_steps(axes.size(), 1);
  for (size_t axis = last; axis > 0; --axis) target_steps[axis - 1] = target_steps[axis] * axes[axis].size;
  const size_t total = target_steps[0] * axes[0].size;
  const size_t height = axes[row_axis].size, width = axes[last].size;
  pool.ForRanges(total / (width * height), 1, MemoryCost(2.0 * total), [&](size_t first, size_t end, Scratch &) {
    for (size_t matrix = first; matrix < end; ++matrix) {
      const float *source = from;
      float *target = to;
      size_t rest = matrix;
      for (size_t axis = last; axis-- > 0;) {
        if (axis == row_axis) continue;
        const size_t index = rest % axes[axis].size;
        source += index * axes[axis].step;
        target += index * target_steps[axis];
        rest /= axes[axis].size;
      }
      if (transposes) {
        Transpose(source, axes[last].step, width, height, target, target_steps[row_axis]);
        continue;
      }
      for (size_t row = 0; row < height; ++row, source += axes[row_axis].step, target += width) {
        if (axes[last].step == 1) {
          std::copy_n(source, width, target);
        } else {
          std::fill_n(target, width, *source);
        }
      }
    }
  });
}

}  // namespace bridge

// The loops that transpose, permute, pad and gather.
#include "tuned/kernels/copying.h"

namespace bridge {
namespace {

constexpr size_t kShortRow = 64;

// Transposes a block of 4×4, with the arguments of the library's routines for 8×8.
inline void TransposeFour(const float *from, float *to, size_t from_stride, size_t to_stride) {
  typedef float Four __attribute__((vector_size(16), aligned(alignof(float)), may_alias));
  using Lanes = int __attribute__((vector_size(16)));
  constexpr Lanes kLow{0, 4, 1, 5}, kHigh{2, 6, 3, 7};
  const auto in = [&](size_t i) { return *reinterpret_cast<const Four *>(from + i * from_stride); };
  const auto out = [&](size_t i, Four x) { *reinterpret_cast<Four *>(to + i * to_stride) = x; };
  const Four a = __builtin_shuffle(in(0), in(2), kLow), b = __builtin_shuffle(in(1), in(3), kLow);
  const Four c = __builtin_shuffle(in(0), in(2), kHigh), d = __builtin_shuffle(in(1), in(3), kHigh);
  out(0, __builtin_shuffle(a, b, kLow));
  out(1, __builtin_shuffle(a, b, kHigh));
  out(2, __builtin_shuffle(c, d, kLow));
  out(3, __builtin_shuffle(c, d, kHigh));
}

// A band of source rows fills whole cache lines of the target. The last block of each axis overlaps the one before.
template <size_t kSide, auto kTransposeBlock>
void TransposeBlocks(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
  for (size_t band = 0; band < rows; band += kLineFloats) {
    for (size_t next_column = 0; next_column < columns; next_column += kSide) {
      const size_t column = std::min(next_column, columns - kSide);
      // The hardware prefetcher cannot follow short rows, so fetch the next band by hand.
      if (kSide > 4 && column % kLineFloats == 0 && columns <= kShortRow) {
        for (size_t row = band + kLineFloats; row < std::min(band + 2 * kLineFloats, rows); ++row)
          __builtin_prefetch(from + row * from_stride + column);
      }
      for (size_t next_row = band; next_row < std::min(band + kLineFloats, rows); next_row += kSide) {
        const size_t row = std::min(next_row, rows - kSide);
        kTransposeBlock(from + row * from_stride + column, to + column * to_stride + row, from_stride, to_stride);
      }
    }
  }
}

}  // namespace

void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
#if defined(__x86_64__)
  constexpr auto kTransposeEight = Transpose8X8Fp32Avx;
#else
  constexpr auto kTransposeEight = Transpose8X8Fp32Arm64;
#endif
  const size_t side = std::min(rows, columns);
  if (side >= 8) return TransposeBlocks<8, kTransposeEight>(from, from_stride, rows, columns, to, to_stride);
  if (side >= 4) return TransposeBlocks<4, TransposeFour>(from, from_stride, rows, columns, to, to_stride);
  const auto move = [=](size_t height, size_t stride) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < height; ++row) to[column * stride + row] = from[row * from_stride + column];
    }
  };
  rows == 3 && to_stride == 3 ? move(3, 3) : move(rows, to_stride);  // The compiler vectorises the case of RGB images.
}

// The source is a slice of the target. Each contiguous run of that slice is copied, and the gap before it is filled.
void Pad(ThreadPool &pool, const Shape &dims, const Shape &widths, float fill, const float *from, float *to) {
  Shape padded = dims;
  for (size_t axis = 0; axis < dims.size(); ++axis) padded[axis] += widths[2 * axis] + widths[2 * axis + 1];
  Strides runs;
  size_t start = 0, count = 1;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    const size_t step = StrideOf(padded.data(), padded.size(), axis);
    runs.Append({static_cast<size_t>(dims[axis]), step});
    start += widths[2 * axis] * step;
    count *= dims[axis];
  }
  const size_t length = runs.Inner().step == 1 ? runs.back().size : 1;
  if (length > 1) runs.pop_back();
  count /= length;
  const size_t total = padded[0] * StrideOf(padded.data(), padded.size(), 0);
  pool.ForRanges(count, 1, MemoryCost(total), [&](size_t first, size_t end, Scratch &) {
    float *written = first ? to + start + runs.OffsetOf(first - 1) + length : to;
    for (size_t run = first; run < end; ++run) {
      float *target = to + start + runs.OffsetOf(run);
      std::fill(written, target, fill);
      written = std::copy_n(from + run * length, length, target);
    }
    if (end == count) std::fill(written, to + total, fill);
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

// The work is cut into matrices whose columns are the result's last axis. If that is contiguous or broadcast in the
// source, the rows are the axis before it, and are copied. Otherwise the rows are the source's last axis, and the
// matrix is transposed.
void Permute(ThreadPool &pool, const Strides &axes, const float *from, float *to) {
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

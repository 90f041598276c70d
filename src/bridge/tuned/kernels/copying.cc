#include "tuned/kernels/copying.h"

#include "session/tensors.h"
#include "tuned/simd/lanes.h"
#include "wheel_abi.h"

namespace bridge {

void Transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to, size_t to_stride) {
#if defined(__x86_64__)
  const auto block = Transpose8X8Fp32Avx;
#else
  const auto block = Transpose8X8Fp32Arm64;
#endif
  if (rows < 8 || columns < 8) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < rows; ++row) to[column * to_stride + row] = from[row * from_stride + column];
    }
    return;
  }
  // Whole cache lines are written before the next are begun. The last block overlaps the one before.
  for (size_t band = 0; band < rows; band += 16) {
    for (size_t next_column = 0; next_column < columns; next_column += 8) {
      const size_t column = std::min(next_column, columns - 8);
      // Short rows are too far apart for the processor to foresee them.
      for (size_t row = band + 16; column % 16 == 0 && columns <= 64 && row < std::min(band + 32, rows); ++row)
        __builtin_prefetch(from + row * from_stride + column);
      for (size_t next_row = band; next_row < std::min(band + 16, rows); next_row += 8) {
        const size_t row = std::min(next_row, rows - 8);
        block(from + row * from_stride + column, to + column * to_stride + row, from_stride, to_stride);
      }
    }
  }
}

static float *PadFrom(size_t axis, const Shape &dims, const Shape &widths, float fill, const float *&from, float *to) {
  size_t inner = 1;
  for (size_t later = axis + 1; later < dims.size(); ++later)
    inner *= dims[later] + widths[2 * later] + widths[2 * later + 1];
  to = std::fill_n(to, widths[2 * axis] * inner, fill);
  if (axis + 1 == dims.size()) {
    to = std::copy_n(from, dims[axis], to);
    from += dims[axis];
  } else {
    for (int at = 0; at < dims[axis]; ++at) to = PadFrom(axis + 1, dims, widths, fill, from, to);
  }
  return std::fill_n(to, widths[2 * axis + 1] * inner, fill);
}

void Pad(ThreadPool &pool, Shape dims, Shape widths, float fill, const float *from, float *to) {
  // Last axes without padding join the one before.
  for (; dims.size() > 1 && !widths.back() && !widths.end()[-2]; dims.pop_back(), widths.resize(2 * dims.size())) {
    for (int *number : {&dims.end()[-2], &widths.end()[-4], &widths.end()[-3]}) *number *= dims.back();
  }
  const size_t first = dims.size() > 1 && !widths[0] && !widths[1], count = first ? dims[0] : 1;
  size_t source = 1, target = 1;
  for (size_t axis = first; axis < dims.size(); ++axis) {
    source *= dims[axis];
    target *= dims[axis] + widths[2 * axis] + widths[2 * axis + 1];
  }
  pool.Split(count, 1, MovingCost(count * target), [&](size_t begin, size_t end, Scratch &) {
    const float *next = from + begin * source;
    for (size_t at = begin; at < end; ++at) PadFrom(first, dims, widths, fill, next, to + at * target);
  });
}

void Pick(ThreadPool &pool, const Shape &dims, size_t axis, const Shape &places, const float *from, float *to) {
  const size_t inner = StrideOf(dims.data(), dims.size(), axis), line = dims[axis] * inner;
  const size_t count = dims[0] * StrideOf(dims.data(), dims.size(), 0) / line;
  pool.Split(count, 1, MovingCost(count * places.size() * inner), [&](size_t first, size_t end, Scratch &) {
    float *next = to + first * places.size() * inner;
    for (size_t at = first; at < end; ++at) {
      const float *source = from + at * line;
      if (inner == 1) {
        for (int place : places) *next++ = source[place];
      } else {
        for (int place : places) next = std::copy_n(source + place * inner, inner, next);
      }
    }
  });
}

void Permutation::Append(size_t size, size_t stride) {
  if (size == 1) return;
  if (!sizes.empty() && strides.back() == stride * size) {
    sizes.back() *= size;
    strides.back() = stride;
  } else {
    sizes.push_back(size);
    strides.push_back(stride);
  }
}

Permutation::Permutation(const Shape &dims, const Shape &order) {
  for (int axis : order) Append(dims[axis], StrideOf(dims.data(), dims.size(), axis));
}

Permutation Permutation::Broadcast(const Shape &from, const Shape &to) {
  Permutation broadcast;
  for (size_t axis = 0; axis < to.size(); ++axis)
    broadcast.Append(to[axis], from[axis] == 1 ? 0 : StrideOf(from.data(), from.size(), axis));
  return broadcast;
}

// Each piece is a matrix over the result's last axis and one other: the source's last axis, or if those are the
// same, the axis before.
void Permute(ThreadPool &pool, const Permutation &permutation, const float *from, float *to) {
  const auto &[sizes, strides] = permutation;
  const size_t last = sizes.size() - 1, width = sizes[last];
  const bool rows_stay = strides[last] <= 1;
  const size_t other = rows_stay ? last - 1 : std::find(strides.begin(), strides.end(), 1) - strides.begin();
  std::vector<size_t> to_strides(sizes.size(), 1);
  for (size_t axis = last; axis > 0; --axis) to_strides[axis - 1] = to_strides[axis] * sizes[axis];
  const size_t total = to_strides[0] * sizes[0], height = sizes[other];
  pool.Split(total / (width * height), 1, MovingCost(2.0 * total), [&](size_t first, size_t end, Scratch &) {
    for (size_t piece = first; piece < end; ++piece) {
      const float *source = from;
      float *target = to;
      for (size_t axis = last, rest = piece; axis-- > 0;) {
        if (axis == other) continue;
        source += rest % permutation.sizes[axis] * permutation.strides[axis];
        target += rest % permutation.sizes[axis] * to_strides[axis];
        rest /= permutation.sizes[axis];
      }
      if (!rows_stay) {
        Transpose(source, permutation.strides[last], width, height, target, to_strides[other]);
        continue;
      }
      for (size_t row = 0; row < height; ++row, source += permutation.strides[other], target += width) {
        permutation.strides[last] ? std::copy_n(source, width, target) : std::fill_n(target, width, *source);
      }
    }
  });
}

}  // namespace bridge

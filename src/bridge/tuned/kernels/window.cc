// Copies images into the forms that the convolution methods read: padded, or window by window.
#include "tuned/kernels/window.h"

#include <algorithm>
#include <cstring>

#include "tuned/simd/vector.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {
namespace {

constexpr size_t kBandPixels = 256;  // A band of output rows has about so many windows.
constexpr size_t kMoveFloats = 8;

}  // namespace

void PadImage(const Window &window, const float *image, size_t group, float *padded) {
  const size_t channels = window.group_inputs(), row_size = window.x.padded() * channels;
  // The windows may not reach the last rows and columns of the input.
  const int rows = std::min(window.y.input, window.y.padded() - window.y.pad);
  const int columns = std::min(window.x.input, window.x.padded() - window.x.pad);
  std::fill_n(padded, window.y.padded() * row_size, 0.f);
  if (columns <= 0) return;
  for (int row = 0; row < rows; ++row) {
    const float *from = image + row * window.x.input * window.in_channels + group * channels;
    float *to = padded + (row + window.y.pad) * row_size + window.x.pad * channels;
    if (window.groups == 1) {
      memcpy(to, from, columns * channels * sizeof(float));
      continue;
    }
    for (int column = 0; column < columns; ++column)
      memcpy(to + column * channels, from + column * window.in_channels, channels * sizeof(float));
  }
}

WindowCopier::WindowCopier(const Window &window)
    : size(window.taps() * window.group_inputs()),
      stride(RoundUp(size + kMoveFloats - 1, kLineFloats)),
      band(std::min<size_t>(window.y.output, CeilDiv(kBandPixels, window.x.output))),
      window_(window) {
  const size_t channels = window.group_inputs();
  const size_t run = window.x.dilation == 1 ? window.x.filter * channels : channels;  // So many floats are contiguous.
  for (size_t offset = 0; offset < size; offset += run) {
    const size_t down = offset / channels / window.x.filter, across = offset / channels % window.x.filter;
    const size_t start = (down * window.y.dilation * window.x.padded() + across * window.x.dilation) * channels;
    for (size_t lane = 0; lane < run; lane += kMoveFloats) moves_.push_back({start + lane, offset + lane});
  }
}

void WindowCopier::Copy(const float *padded, size_t top, size_t rows, float *windows) const {
  const size_t channels = window_.group_inputs();
  const size_t step = window_.x.stride * channels;
  // These are local copies, since the compiler must assume that the stores below could change members.
  const size_t width = window_.x.output, window_stride = stride;
  for (size_t row = 0; row < rows; ++row) {
    const float *image_row = padded + (top + row) * window_.y.stride * window_.x.padded() * channels;
    for (const Move &move : moves_) {
      const float *from = image_row + move.from;
      float *to = windows + row * width * window_stride + move.to;
      for (size_t column = 0; column < width; ++column, from += step, to += window_stride) {
        Vector parts[kMoveFloats / kLanes];
        UNROLLED_FOR (v, std::size(parts)) parts[v] = Load(from + v * kLanes);
        UNROLLED_FOR (v, std::size(parts)) Store(to + v * kLanes, parts[v]);
      }
    }
  }
}

}  // namespace bridge

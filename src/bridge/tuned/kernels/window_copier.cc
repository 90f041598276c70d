// Copies a convolution's windows into the rows of a matrix.
#include "tuned/kernels/convolution.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

constexpr size_t kMoveFloats = 8, kLongRun = 64;

// Copies `count` runs of `length` floats. Up to kMoveFloats - 1 floats after each run may be overwritten.
void CopyRuns(const float *from, size_t from_step, size_t count, size_t length, float *to, size_t to_step) {
  if (length >= kLongRun) {
    for (size_t i = 0; i < count; ++i) std::copy_n(from + i * from_step, length, to + i * to_step);
    return;
  }
  for (size_t offset = 0; offset < length; offset += kMoveFloats) {
    for (size_t i = 0; i < count; ++i) {
      Vector parts[kMoveFloats / kLanes];
      UNROLLED_FOR (v, std::size(parts)) parts[v] = Load(from + offset + i * from_step + v * kLanes);
      UNROLLED_FOR (v, std::size(parts)) Store(to + offset + i * to_step + v * kLanes, parts[v]);
    }
  }
}

}  // namespace

WindowCopier::WindowCopier(const Window &window, const float *images, size_t max_rows, Scratch &scratch)
    : stride(RoundUp(window.taps() * window.group_inputs() + kMoveFloats - 1, kLineFloats)),
      window_(window),
      images_(images),
      row_floats_(window.x.padded() * window.group_inputs()),
      padded_(scratch.Floats(Scratch::kImage, window.y.padded() * row_floats_)),
      windows_(scratch.Floats(Scratch::kColumns, max_rows * window.x.output * stride)) {}

void WindowCopier::Pad(const float *image) {
  const WindowAxis &y = window_.y, &x = window_.x;
  const size_t channels = window_.group_inputs();
  // The windows may not reach the last rows and columns of the input.
  const int rows = std::min(y.input, y.padded() - y.pad), columns = std::min(x.input, x.padded() - x.pad);
  const int run = window_.groups == 1 ? columns : 1;  // So many pixels are contiguous.
  float *written = padded_;
  for (int row = 0; row < rows && columns > 0; ++row) {
    float *to = padded_ + (row + y.pad) * row_floats_ + x.pad * channels;
    std::fill(written, to, 0.f);
    for (int column = 0; column < columns; column += run)
      written = to = std::copy_n(image + (row * x.input + column) * window_.in_channels, run * channels, to);
  }
  std::fill(written, padded_ + y.padded() * row_floats_, 0.f);
  padded_image_ = image;
}

const float *WindowCopier::Copy(size_t group, size_t first_row, size_t rows) {
  const WindowAxis &y = window_.y, &x = window_.x;
  const size_t channels = window_.group_inputs();
  const int run = x.dilation == 1 ? x.filter : 1;  // So many taps are contiguous.
  for (size_t row = first_row; row < first_row + rows; ++row) {
    const float *image = images_ + row / y.output * window_.input_pixels() * window_.in_channels + group * channels;
    if (image != padded_image_) Pad(image);
    const float *from = padded_ + row % y.output * y.stride * row_floats_;
    float *to = windows_ + (row - first_row) * x.output * stride;
    // Each run overwrites the excess of the one before.
    for (int down = 0; down < y.filter; ++down, from += y.dilation * row_floats_) {
      for (int across = 0; across < x.filter; across += run, to += run * channels)
        CopyRuns(from + across * x.dilation * channels, x.stride * channels, x.output, run * channels, to, stride);
    }
  }
  return windows_;
}

}  // namespace bridge

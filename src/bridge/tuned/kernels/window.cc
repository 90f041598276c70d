#include "tuned/kernels/window.h"

#include <algorithm>
#include <cstring>

#include "tuned/simd/lanes.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

void PadImage(const Window &window, const float *image, size_t group, float *padded) {
  const size_t channels = window.group_inputs(), row_size = window.x.padded() * channels;
  const int columns = std::min(window.x.input, window.x.padded() - window.x.pad);
  std::fill_n(padded, window.y.padded() * row_size, 0.f);
  for (int row = 0; row < std::min(window.y.input, window.y.padded() - window.y.pad) && columns > 0; ++row) {
    const float *from = image + row * window.x.input * window.inputs + group * channels;
    float *to = padded + (row + window.y.pad) * row_size + window.x.pad * channels;
    if (window.groups == 1) {
      memcpy(to, from, columns * channels * sizeof(float));
      continue;
    }
    for (int column = 0; column < columns; ++column)
      memcpy(to + column * channels, from + column * window.inputs, channels * sizeof(float));
  }
}

WindowCopier::WindowCopier(const Window &window)
    : size(window.taps() * window.group_inputs()),
      stride(RoundUp(size + kLanes - 1, 16)),
      band(std::min<size_t>(window.y.output, CeilDiv(256, window.x.output))),
      window_(window) {
  const size_t channels = window.group_inputs(), run = window.x.dilation == 1 ? window.x.filter * channels : channels;
  for (size_t done = 0; done < size; done += run) {
    const size_t down = done / channels / window.x.filter, across = done / channels % window.x.filter;
    const size_t start = (down * window.y.dilation * window.x.padded() + across * window.x.dilation) * channels;
    for (size_t lane = 0; lane < run; lane += kLanes) pieces_.push_back({start + lane, done + lane});
  }
}

void WindowCopier::Copy(const float *padded, size_t top, size_t rows, float *windows) const {
  const size_t channels = window_.group_inputs(), step = window_.x.stride * channels, width = window_.x.output,
               pitch = stride;
  for (size_t row = 0; row < rows; ++row) {
    const float *line = padded + (top + row) * window_.y.stride * window_.x.padded() * channels;
    for (const Piece &piece : pieces_) {
      const float *from = line + piece.from;
      float *to = windows + row * width * pitch + piece.to;
      for (size_t column = 0; column < width; ++column) Store(to + column * pitch, Load(from + column * step));
    }
  }
}

}  // namespace bridge

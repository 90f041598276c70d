#include "tuned/kernels/convolution.h"

namespace bridge {
namespace {

// Every pixel of a pointwise convolution is an image of its own.
Window Simplified(Window window) {
  if (!window.pointwise()) return window;
  window.batch *= window.input_pixels();
  window.y = window.x = {1, 1, 1, 1, 1, 0};
  return window;
}

}  // namespace

Convolution::Convolution(const Window &window, Direction direction)
    : window_(Simplified(window)),
      forward_(direction == kForward),
      channels_(forward_ ? window.group_inputs() : window.group_outputs()),
      columns_(forward_ ? window.group_outputs() : window.group_inputs()),
      depth_(window.taps() * channels_),
      rows_(forward_ ? window_.y.OfOutputs() : window_.y.OfInputs()) {
  for (const std::vector<Tap> &taps : forward_ ? window_.x.OfOutputs() : window_.x.OfInputs()) {
    std::vector<Stretch> &stretches = stretches_.emplace_back();
    for (const Tap &tap : taps) {
      const int filter = forward_ ? tap.filter : window_.x.filter - 1 - tap.filter;
      Stretch *last = stretches.empty() || window_.groups > 1 ? nullptr : &stretches.back();
      if (last && filter == last->filter + last->count && tap.image == last->image + last->count) {
        ++last->count;
      } else {
        stretches.push_back({filter, tap.image, 1});
      }
    }
  }
}

void Convolution::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  const size_t blocks = CeilDiv(columns_, Panels::kBlock), filter_size = window_.taps() * window_.group_inputs();
  pool.Run(window_.groups * blocks, MovingCost(2.0 * PackedFloats()), [&](size_t task, Scratch &scratch) {
    const size_t group = task / blocks, left = task % blocks * Panels::kBlock;
    const Panels panels = PanelsOf(packed, group).Columns(left, Panels::kBlock);
    const float *source = filters + group * window_.group_outputs() * filter_size;
    if (!forward_) {
      for (size_t tap = 0, width = window_.x.filter; tap < window_.taps(); ++tap) {
        const size_t mirrored = tap / width * width + width - 1 - tap % width;
        panels.Pack({source + tap * columns_ + left, filter_size, 1}, mirrored * channels_, channels_);
      }
      return;
    }
    source += left * filter_size;
    if (scales) {
      float *scaled = scratch.Floats(Scratch::kColumns, panels.columns * filter_size);
      for (size_t filter = 0; filter < panels.columns; ++filter) {
        const float scale = scales[group * columns_ + left + filter];
        for (size_t i = filter * filter_size; i < (filter + 1) * filter_size; ++i) scaled[i] = source[i] * scale;
      }
      source = scaled;
    }
    panels.Pack({source, 1, filter_size}, 0, depth_);
  });
}

void Convolution::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                      float *to) const {
  const Result result{to, 0, bias, clamp};
  const bool small = window_.batch < 6 && window_.output_pixels() >= 4 && window_.output_pixels() <= 100;
  if (forward_ && small && window_.groups == 1) return RunByImage(pool, from, packed, result);
  // A product needs several rows. With few images or few channels, a row of one image serves better.
  const bool short_runs = channels_ * window_.x.filter < 32;
  const bool wide = window_.x.output >= 6 || (short_runs && window_.batch < 6);
  const bool by_row = forward_ && (window_.batch < 6 || channels_ < 8) && wide;
  if (!by_row) return RunByPosition(pool, from, packed, result);
  short_runs ? RunByWindows(pool, from, packed, result) : RunByRow(pool, from, packed, result);
}

void Convolution::RunPosition(size_t position, const float *from, size_t images, const Panels &panels,
                              const Result &result, Scratch &scratch) const {
  const std::vector<Tap> &rows = rows_[position / stretches_.size()];
  const std::vector<Stretch> &stretches = stretches_[position % stretches_.size()];
  const size_t pixel = channels_ * window_.groups, width = forward_ ? window_.x.input : window_.x.output;
  const size_t image = pixel * (forward_ ? window_.input_pixels() : window_.output_pixels());
  size_t term = 0;
  const size_t terms = rows.size() * stretches.size();
  if (!terms) MultiplyNothing(images, panels.columns, result);
  for (const Tap &row : rows) {
    for (const Stretch &stretch : stretches) {
      ++term;
      Multiply(from + (row.image * width + stretch.image) * pixel, image, images, panels,
               (row.filter * window_.x.filter + stretch.filter) * channels_, stretch.count * channels_,
               result.Term(term == 1, term == terms), scratch);
    }
  }
}

void Convolution::RunByPosition(ThreadPool &pool, const float *from, float *packed, const Result &whole) const {
  const size_t positions = rows_.size() * stretches_.size(), pixel = columns_ * window_.groups;
  const size_t image = channels_ * window_.groups * (forward_ ? window_.input_pixels() : window_.output_pixels());
  // Large filters go a block at a time, which stays in the cache for all positions.
  const size_t block = depth_ * columns_ > 1 << 16 ? Panels::kBlock : columns_, blocks = CeilDiv(columns_, block);
  const size_t band = RoundUp(CeilDiv(window_.batch, CeilDiv(window_.batch, 48)), 12),
               bands = CeilDiv(window_.batch, band);
  pool.Split(window_.groups * blocks * bands * positions, 1, cost(), [&](size_t first, size_t end, Scratch &scratch) {
    for (size_t item = first; item < end; ++item) {
      const size_t position = item % positions, top = item / positions % bands * band, slice = item / positions / bands;
      const size_t group = slice / blocks, left = slice % blocks * block;
      const Result result{whole.data + position * pixel, positions * pixel, whole.bias, whole.clamp};
      RunPosition(position, from + top * image + group * channels_, std::min(band, window_.batch - top),
                  PanelsOf(packed, group).Columns(left, block), result.At(top, group * columns_ + left), scratch);
    }
  });
}

void Convolution::RunByWindows(ThreadPool &pool, const float *from, float *packed, const Result &whole) const {
  const WindowCopier copier(window_);
  const Axis &y = window_.y, &x = window_.x;
  const double copying = MovingCost(window_.batch * window_.output_pixels() * copier.stride);
  const size_t band = std::min<size_t>(CeilDiv(24, x.output), y.output), bands = CeilDiv(y.output, band);
  const size_t planes = window_.batch * window_.groups;
  pool.Split(planes * bands, planes > 1 ? bands : 1, cost() + copying, [&](size_t first, size_t end, Scratch &scratch) {
    float *padded = scratch.Floats(Scratch::kImage, y.padded() * x.padded() * channels_);
    float *windows = scratch.Floats(Scratch::kColumns, band * x.output * copier.stride);
    for (size_t item = first; item < end; ++item) {
      const size_t row = item % bands * band, group = item / bands % window_.groups,
                   image = item / bands / window_.groups;
      const size_t rows = std::min(band, y.output - row);
      if (item == first || row == 0)
        PadImage(window_, from + image * window_.input_pixels() * window_.inputs, group, padded);
      copier.Copy(padded, row, rows, windows);
      const Result result = Result{whole.data, window_.outputs, whole.bias, whole.clamp}.At(
          (image * y.output + row) * x.output, group * columns_);
      Multiply(windows, copier.stride, rows * x.output, PanelsOf(packed, group), 0, depth_, result, scratch);
    }
  });
}

// All windows of a small image at once, so that the filters are read once.
void Convolution::RunByImage(ThreadPool &pool, const float *from, float *packed, const Result &whole) const {
  const size_t pixels = window_.batch * window_.output_pixels(), stride = RoundUp(depth_, 16) + 16;
  float *const windows = pool.Shared(pixels * stride, 1);
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    const size_t position = pixel % window_.output_pixels();
    const float *image = from + pixel / window_.output_pixels() * window_.input_pixels() * channels_;
    const std::vector<Tap> &rows = rows_[position / stretches_.size()];
    float *window = windows + pixel * stride;
    std::fill_n(window, depth_, 0.f);
    for (const Tap &row : rows) {
      for (const Stretch &stretch : stretches_[position % stretches_.size()]) {
        std::copy_n(image + (row.image * window_.x.input + stretch.image) * channels_, stretch.count * channels_,
                    window + (row.filter * window_.x.filter + stretch.filter) * channels_);
      }
    }
  }
  const Result result{whole.data, columns_, whole.bias, whole.clamp};
  const double reading = MovingCost(PackedFloats());
  pool.Run(CeilDiv(columns_, Panels::kBlock), cost() + reading, [&](size_t block, Scratch &scratch) {
    const size_t left = block * Panels::kBlock;
    Multiply(windows, stride, pixels, PanelsOf(packed, 0).Columns(left, Panels::kBlock), 0, depth_, result.At(0, left),
             scratch);
  });
}

void Convolution::RunByRow(ThreadPool &pool, const float *from, float *packed, const Result &whole) const {
  const Axis &y = window_.y, &x = window_.x;
  const size_t row_size = x.padded() * channels_, run = x.dilation == 1 ? x.filter : 1;
  pool.Split(window_.batch * window_.groups * y.output, 1, cost(), [&](size_t first, size_t end, Scratch &scratch) {
    float *padded = scratch.Floats(Scratch::kImage, y.padded() * row_size);
    for (size_t item = first; item < end; ++item) {
      const size_t row = item % y.output, group = item / y.output % window_.groups,
                   image = item / y.output / window_.groups;
      if (item == first || row == 0)
        PadImage(window_, from + image * window_.input_pixels() * window_.inputs, group, padded);
      const Result result = Result{whole.data, window_.outputs, whole.bias, whole.clamp}.At(
          (image * y.output + row) * x.output, group * columns_);
      for (size_t down = 0, tap = 0; down < static_cast<size_t>(y.filter); ++down) {
        for (int across = 0; across < x.filter; across += run, tap += run) {
          const float *start =
              padded + (row * y.stride + down * y.dilation) * row_size + across * x.dilation * channels_;
          Multiply(start, x.stride * channels_, x.output, PanelsOf(packed, group), tap * channels_, run * channels_,
                   result.Term(tap == 0, tap + run == window_.taps()), scratch);
        }
      }
    }
  });
}

}  // namespace bridge

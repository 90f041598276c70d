// Four methods for a convolution, which differ in what the rows of their matmuls are, and the choice between them.
#include "tuned/kernels/convolution.h"

namespace bridge {
namespace {

// A pointwise convolution treats each pixel alone, so each can count as an image of its own.
Window Simplified(Window window) {
  if (!window.pointwise()) return window;
  window.batch *= window.input_pixels();
  window.full_batch *= window.input_pixels();
  window.y = window.x = {1, 1, 1, 1, 1, 0};
  return window;
}

}  // namespace

Convolution::Convolution(const Window &window, Direction direction, bool batch_invariant)
    : window_(Simplified(window)),
      forward_(direction == Direction::kForward),
      batch_invariant_(batch_invariant),
      channels_(forward_ ? window.group_inputs() : window.group_outputs()),
      columns_(forward_ ? window.group_outputs() : window.group_inputs()),
      depth_(window.taps() * channels_),
      row_taps_(forward_ ? window_.y.TapsOfOutputs() : window_.y.TapsOfInputs()) {
  for (const std::vector<Tap> &taps : forward_ ? window_.x.TapsOfOutputs() : window_.x.TapsOfInputs()) {
    std::vector<TapRun> &runs = column_runs_.emplace_back();
    for (const Tap &tap : taps) {
      const int filter = forward_ ? tap.filter : window_.x.filter - 1 - tap.filter;
      TapRun *last = runs.empty() || window_.groups > 1 ? nullptr : &runs.back();  // Groups interleave in the image.
      if (last && filter == last->filter + last->count && tap.image == last->image + last->count) {
        ++last->count;
      } else {
        runs.push_back({filter, tap.image, 1});
      }
    }
  }
}

void Convolution::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  const size_t blocks = CeilDiv(columns_, Panels::kBlock), filter_size = window_.taps() * window_.group_inputs();
  pool.ForEach(window_.groups * blocks, MemoryCost(2.0 * PackedFloats()), [&](size_t task, Scratch &scratch) {
    const size_t group = task / blocks, left = task % blocks * Panels::kBlock;
    const Panels panels = PanelsOf(packed, group).ColumnBlock(left, Panels::kBlock);
    const float *source = filters + group * window_.group_outputs() * filter_size;
    // The backward pass reads each filter row mirrored, so that its taps ascend with the image's positions.
    if (!forward_) {
      const size_t width = window_.x.filter;
      for (size_t tap = 0; tap < window_.taps(); ++tap) {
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
  // A matmul is efficient only with kMinRows rows or more, and with some depth.
  constexpr size_t kMinRows = 6, kMinChannels = 8, kMinDepth = 32, kMinSmallPixels = 4, kMaxSmallPixels = 100;
  const MatmulOutput output{to, 0, bias, clamp};
  if (!forward_) return RunByPosition(pool, from, packed, output);
  const bool few_images = (batch_invariant_ ? window_.full_batch : window_.batch) < kMinRows;
  const bool small_image = window_.output_pixels() >= kMinSmallPixels && window_.output_pixels() <= kMaxSmallPixels;
  if (few_images && small_image && window_.groups == 1) return RunByImage(pool, from, packed, output);
  const bool short_filter_rows = channels_ * window_.x.filter < kMinDepth;
  const bool long_image_rows = static_cast<size_t>(window_.x.output) >= kMinRows;
  const bool image_rows_serve = long_image_rows || (short_filter_rows && few_images);
  if (image_rows_serve && (few_images || channels_ < kMinChannels)) {
    if (short_filter_rows) return RunByWindows(pool, from, packed, output);
    return RunByRow(pool, from, packed, output);
  }
  RunByPosition(pool, from, packed, output);
}

// Computes one position of the result for several images, as a sum of one matmul for each run of taps.
void Convolution::RunPosition(size_t position, const float *from, size_t images, const Panels &panels,
                              const MatmulOutput &result) const {
  const std::vector<Tap> &rows = row_taps_[position / column_runs_.size()];
  const std::vector<TapRun> &runs = column_runs_[position % column_runs_.size()];
  const size_t pixel_floats = channels_ * window_.groups;
  const size_t width = forward_ ? window_.x.input : window_.x.output;
  const size_t image_floats = pixel_floats * (forward_ ? window_.input_pixels() : window_.output_pixels());
  size_t term = 0;
  const size_t terms = rows.size() * runs.size();
  if (!terms) FillWithBias(images, panels.columns, result);
  for (const Tap &row : rows) {
    for (const TapRun &run : runs) {
      ++term;
      const float *source = from + (row.image * width + run.image) * pixel_floats;
      const size_t filter_offset = (row.filter * window_.x.filter + run.filter) * channels_;
      Multiply(source, image_floats, images, panels, filter_offset, run.count * channels_,
               result.Term(term == 1, term == terms));
    }
  }
}

// The usual method: the rows of each matmul are a band of images at one position.
void Convolution::RunByPosition(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  constexpr size_t kLargeFilters = 1 << 16, kMaxBand = 48, kBandGrain = 12;
  const size_t positions = row_taps_.size() * column_runs_.size();
  const size_t pixel_floats = columns_ * window_.groups;
  const size_t image_floats =
      channels_ * window_.groups * (forward_ ? window_.input_pixels() : window_.output_pixels());
  // Large filters go a block of columns at a time, which stays in the cache for all positions.
  const size_t block = depth_ * columns_ > kLargeFilters ? Panels::kBlock : columns_;
  const size_t blocks = CeilDiv(columns_, block);
  const size_t band = RoundUp(CeilDiv(window_.batch, CeilDiv(window_.batch, kMaxBand)), kBandGrain);
  const size_t bands = CeilDiv(window_.batch, band);
  pool.ForRanges(window_.groups * blocks * bands * positions, 1, cost(), [&](size_t first, size_t end, Scratch &) {
    for (size_t item = first; item < end; ++item) {
      const size_t position = item % positions;
      const size_t top = item / positions % bands * band;
      const size_t left = item / positions / bands % blocks * block;
      const size_t group = item / positions / bands / blocks;
      const MatmulOutput result{output.data + position * pixel_floats, positions * pixel_floats, output.bias,
                                output.clamp};
      RunPosition(position, from + top * image_floats + group * channels_, std::min(band, window_.batch - top),
                  PanelsOf(packed, group).ColumnBlock(left, block), result.At(top, group * columns_ + left));
    }
  });
}

// For few channels: the windows of a band of output rows are copied out, and are the rows of one matmul.
void Convolution::RunByWindows(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  const WindowCopier copier(window_);
  const WindowAxis &y = window_.y, &x = window_.x;
  const double copying = MemoryCost(window_.batch * window_.output_pixels() * copier.stride);
  constexpr size_t kBandPixels = 24;
  const size_t band = std::min<size_t>(CeilDiv(kBandPixels, x.output), y.output);
  const size_t bands = CeilDiv(y.output, band);
  const MatmulOutput pixels{output.data, window_.out_channels, output.bias, output.clamp};
  const size_t planes = window_.batch * window_.groups;
  pool.ForRanges(planes * bands, planes > 1 ? bands : 1, cost() + copying,
                 [&](size_t first, size_t end, Scratch &scratch) {
                   float *padded = scratch.Floats(Scratch::kImage, y.padded() * x.padded() * channels_);
                   float *windows = scratch.Floats(Scratch::kColumns, band * x.output * copier.stride);
                   for (size_t item = first; item < end; ++item) {
                     const size_t row = item % bands * band;
                     const size_t group = item / bands % window_.groups;
                     const size_t image = item / bands / window_.groups;
                     const size_t rows = std::min(band, y.output - row);
                     if (item == first || row == 0)
                       PadImage(window_, from + image * window_.input_pixels() * window_.in_channels, group, padded);
                     copier.Copy(padded, row, rows, windows);
                     const MatmulOutput result = pixels.At((image * y.output + row) * x.output, group * columns_);
                     Multiply(windows, copier.stride, rows * x.output, PanelsOf(packed, group), 0, depth_, result);
                   }
                 });
}

// For a few small images: all windows are copied out at once, so that the filters are read only once.
void Convolution::RunByImage(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  const size_t pixels = window_.batch * window_.output_pixels();
  const size_t stride = RoundUp(depth_, kLineFloats) + kLineFloats;
  float *const windows = pool.Workspace(pixels * stride, /*block=*/1);  // Block 0 may hold the packed filters.
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    const size_t position = pixel % window_.output_pixels();
    const float *image = from + pixel / window_.output_pixels() * window_.input_pixels() * channels_;
    const std::vector<Tap> &rows = row_taps_[position / column_runs_.size()];
    float *window = windows + pixel * stride;
    std::fill_n(window, depth_, 0.f);
    for (const Tap &row : rows) {
      for (const TapRun &run : column_runs_[position % column_runs_.size()]) {
        std::copy_n(image + (row.image * window_.x.input + run.image) * channels_, run.count * channels_,
                    window + (row.filter * window_.x.filter + run.filter) * channels_);
      }
    }
  }
  const MatmulOutput result{output.data, columns_, output.bias, output.clamp};
  const double reading = MemoryCost(PackedFloats());
  pool.ForEach(CeilDiv(columns_, Panels::kBlock), cost() + reading, [&](size_t block, Scratch &) {
    const size_t left = block * Panels::kBlock;
    Multiply(windows, stride, pixels, PanelsOf(packed, 0).ColumnBlock(left, Panels::kBlock), 0, depth_,
             result.At(0, left));
  });
}

// For a few large images: each matmul's rows are the pixels of one output row, read from a padded copy of the image.
void Convolution::RunByRow(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  const WindowAxis &y = window_.y, &x = window_.x;
  const size_t row_size = x.padded() * channels_;
  const size_t run = x.dilation == 1 ? x.filter : 1;  // So many taps are contiguous.
  const MatmulOutput pixels{output.data, window_.out_channels, output.bias, output.clamp};
  pool.ForRanges(window_.batch * window_.groups * y.output, 1, cost(), [&](size_t first, size_t end, Scratch &scratch) {
    float *padded = scratch.Floats(Scratch::kImage, y.padded() * row_size);
    for (size_t item = first; item < end; ++item) {
      const size_t row = item % y.output;
      const size_t group = item / y.output % window_.groups;
      const size_t image = item / y.output / window_.groups;
      if (item == first || row == 0)
        PadImage(window_, from + image * window_.input_pixels() * window_.in_channels, group, padded);
      const MatmulOutput result = pixels.At((image * y.output + row) * x.output, group * columns_);
      for (size_t down = 0, tap = 0; down < static_cast<size_t>(y.filter); ++down) {
        for (int across = 0; across < x.filter; across += run, tap += run) {
          const float *start =
              padded + (row * y.stride + down * y.dilation) * row_size + across * x.dilation * channels_;
          Multiply(start, x.stride * channels_, x.output, PanelsOf(packed, group), tap * channels_, run * channels_,
                   result.Term(tap == 0, tap + run == window_.taps()));
        }
      }
    }
  });
}

}  // namespace bridge

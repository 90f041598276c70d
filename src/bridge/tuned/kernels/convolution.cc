// Two methods for a convolution, which differ in what the rows of their matmuls are, and the choice between them.
#include "tuned/kernels/convolution.h"

#include "tuned/kernels/copying.h"

namespace bridge {
namespace {

constexpr size_t kMaxStrip = 48, kStripGrain = 12, kDepthwiseImages = 4;

// Narrow groups are merged until they fill a matmul's tile, and depthwise ones into one. A pointwise convolution
// treats each pixel alone, so each can count as an image of its own.
Window Simplified(Window window, Direction direction) {
  const size_t tile_columns = kCpu.avx512 ? 16 : 8;  // The narrowest tile that is fast.
  size_t merged = direction == Direction::kForward ? tile_columns / window.group_outputs() : 1;
  while (merged > 1 && window.groups % merged) --merged;
  if (window.depthwise()) merged = window.groups;
  if (merged > 1) window.groups /= merged;
  if (!window.pointwise()) return window;
  window.batch *= window.input_pixels();
  window.full_batch *= window.input_pixels();
  window.y = window.x = {1, 1, 1, 1, 1, 0};
  return window;
}

// Evenly spaced positions along one axis of the result that have the same taps.
struct Span {
  size_t first, count;
};

// Cuts an axis into spans whose positions lie `step` apart. From each to the next, the taps move by `shift`.
std::vector<Span> SpansOf(const Taps &taps, size_t step, int shift) {
  const auto follows = [&](Tap a, Tap b) { return a.filter == b.filter && a.image + shift == b.image; };
  std::vector<Span> spans;
  for (size_t phase = 0; phase < step; ++phase) {
    for (size_t position = phase; position < taps.size(); position += step) {
      const std::vector<Tap> &own = taps[position], &before = taps[position == phase ? phase : position - step];
      const bool continues = position != phase && spans.back().count < kMaxStrip &&
                             std::equal(before.begin(), before.end(), own.begin(), own.end(), follows);
      if (!continues) spans.push_back({position, 0});
      ++spans.back().count;
    }
  }
  return spans;
}

}  // namespace

Convolution::Convolution(const Window &window, Direction direction, bool batch_invariant)
    : window_(Simplified(window, direction)),
      forward_(direction == Direction::kForward),
      depthwise_(window.depthwise()),
      batch_invariant_(batch_invariant),
      cost_(MatmulCost((depthwise_ ? window : window_).matmul_equivalents()) + MemoryCost(window.floats())),
      merged_(window.groups / window_.groups),
      channels_(forward_ ? window_.group_inputs() : window_.group_outputs()),
      columns_(forward_ ? window_.group_outputs() : window_.group_inputs()),
      depth_(window.taps() * channels_),
      source_width_(forward_ ? window_.x.input : window_.x.output),
      row_taps_(window_.y.TapsOf(direction)) {
  const Taps column_taps = window_.x.TapsOf(direction);
  for (const std::vector<Tap> &taps : column_taps) {
    std::vector<TapRun> &runs = column_runs_.emplace_back();
    for (const Tap &tap : taps) {
      const int filter = forward_ || depthwise_ ? tap.filter : window_.x.filter - 1 - tap.filter;
      TapRun *last = runs.empty() || window_.groups > 1 ? nullptr : &runs.back();  // Groups interleave in the image.
      if (last && filter == last->filter + last->count && tap.image == last->image + last->count) {
        ++last->count;
      } else {
        runs.push_back({filter, tap.image, 1});
      }
    }
  }
  // Longer strips are faster. The choice changes no bit of the result.
  strips_ = StripsOfImage(column_taps);
  const size_t mean_length = row_taps_.size() * column_runs_.size() / strips_.size();
  if (mean_length <= std::min(window_.batch, depthwise_ ? kDepthwiseImages : kMaxStrip)) strips_ = {};
}

// Strips lie along the rows. Only where those would be short, as at the left and right edges, they run down.
std::vector<Convolution::Strip> Convolution::StripsOfImage(const Taps &column_taps) const {
  const WindowAxis &y = window_.y, &x = window_.x;
  const size_t y_step = forward_ ? 1 : y.stride, y_shift = forward_ ? y.stride : 1;
  const size_t x_step = forward_ ? 1 : x.stride, x_shift = forward_ ? x.stride : 1;
  const std::vector<Span> column_spans = SpansOf(column_taps, x_step, x_shift);
  std::vector<Strip> strips;
  for (const Span &rows : SpansOf(row_taps_, y_step, y_shift)) {
    for (const Span &columns : column_spans) {
      if (columns.count >= std::min(rows.count, kStripGrain)) {
        for (size_t i = 0; i < rows.count; ++i)
          strips.push_back({rows.first + i * y_step, columns.first, columns.count, x_shift, x_step});
      } else {
        for (size_t i = 0; i < columns.count; ++i)
          strips.push_back({rows.first, columns.first + i * x_step, rows.count, y_shift * source_width_,
                            y_step * column_taps.size()});
      }
    }
  }
  return strips;
}

void Convolution::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  if (depthwise_) {  // Its layout is taps by channels.
    Transpose(filters, window_.taps(), channels_, window_.taps(), packed, channels_);
    for (size_t i = 0; scales && i < depth_; ++i) packed[i] *= scales[i % channels_];
    return;
  }
  const size_t blocks = CeilDiv(columns_, Panels::kBlock), filter_size = window_.taps() * window_.group_inputs();
  pool.ForEach(window_.groups * blocks, MemoryCost(2.0 * PackedFloats()), [&](size_t task, Scratch &scratch) {
    const size_t group = task / blocks, left = task % blocks * Panels::kBlock;
    const Panels panels = PanelsOf(packed, group).ColumnBlock(left, Panels::kBlock);
    const float *source = filters + group * window_.group_outputs() * filter_size / merged_;
    // The backward pass reads each filter row mirrored, so that its taps ascend with the image's positions.
    if (!forward_) {
      const size_t width = window_.x.filter;
      for (size_t tap = 0; tap < window_.taps(); ++tap) {
        const size_t mirrored = tap / width * width + width - 1 - tap % width;
        panels.Pack({source + tap * columns_ + left, filter_size, 1}, mirrored * channels_, channels_);
      }
      return;
    }
    source += left * filter_size / merged_;
    if (scales || merged_ > 1) {
      // In a merged group, a filter is zero for the channels of the other groups.
      float *full = scratch.Floats(Scratch::kColumns, panels.columns * filter_size);
      if (merged_ > 1) std::fill_n(full, panels.columns * filter_size, 0.f);
      const size_t own_channels = channels_ / merged_;
      for (size_t filter = 0; filter < panels.columns; ++filter) {
        const float scale = scales ? scales[group * columns_ + left + filter] : 1;
        float *to = full + filter * filter_size + filter * merged_ / columns_ * own_channels;
        for (size_t tap = 0; tap < window_.taps(); ++tap, source += own_channels, to += channels_) {
          for (size_t channel = 0; channel < own_channels; ++channel) to[channel] = source[channel] * scale;
        }
      }
      source = full;
    }
    panels.Pack({source, 1, filter_size}, 0, depth_);
  });
}

void Convolution::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                      float *to) const {
  // A matmul is efficient only with kMinRows rows or more, and with some depth.
  constexpr size_t kMinRows = 6, kMinChannels = 8, kMinDepth = 32, kMinSmallPixels = 4, kMaxSmallPixels = 100;
  const bool few_images = (batch_invariant_ ? window_.full_batch : window_.batch) < kMinRows;
  const bool small_image = window_.output_pixels() >= kMinSmallPixels && window_.output_pixels() <= kMaxSmallPixels;
  const size_t filter_row = channels_ * window_.x.filter;
  // Copying the windows of an RGB image does not pay for so few filters.
  const bool few_filters =
      window_.groups == 1 && filter_row > 8 && filter_row < 16 && (columns_ == 8 || columns_ == 16);
  const bool short_filter_rows = filter_row < kMinDepth && !(few_images && few_filters);
  const bool long_image_rows = static_cast<size_t>(window_.x.output) >= kMinRows;
  const bool windows_serve = few_images ? short_filter_rows || (small_image && window_.groups == 1)
                                        : short_filter_rows && long_image_rows && channels_ < kMinChannels;
  const MatmulOutput output{to, columns_ * window_.groups, bias, clamp};
  if (forward_ && !depthwise_ && windows_serve) return RunByWindows(pool, from, packed, output);
  RunByStrips(pool, from, packed, output);
}

// Computes one strip, as a sum of one matmul for each run of taps. `image` is the source of its first pixel.
void Convolution::RunStrip(const Strip &strip, const float *image, const Panels &panels,
                           const MatmulOutput &result) const {
  const std::vector<Tap> &rows = row_taps_[strip.row];
  const std::vector<TapRun> &runs = column_runs_[strip.column];
  const size_t pixel_floats = channels_ * window_.groups;
  size_t term = 0;
  const size_t terms = rows.size() * runs.size();
  if (!terms) FillWithBias(strip.pixels, panels.columns, result);
  for (const Tap &row : rows) {
    for (const TapRun &run : runs) {
      ++term;
      const float *source = image + (row.image * source_width_ + run.image) * pixel_floats;
      const size_t filter_offset = (row.filter * window_.x.filter + run.filter) * channels_;
      Multiply(source, strip.source_step * pixel_floats, strip.pixels, panels, filter_offset, run.count * channels_,
               result.Term(term == 1, term == terms));
    }
  }
}

// `taps` is room for the pointers of all taps.
void Convolution::RunDepthwiseStrip(const Strip &strip, const float *image, const float *packed,
                                    const MatmulOutput &result, TapPointers *taps) const {
  TapPointers *end = taps;
  for (const Tap &row : row_taps_[strip.row]) {
    for (const TapRun &run : column_runs_[strip.column]) {
      const size_t pixel = row.image * source_width_ + run.image, tap = row.filter * window_.x.filter + run.filter;
      for (int i = 0; i < run.count; ++i) *end++ = {image + (pixel + i) * channels_, packed + (tap + i) * channels_};
    }
  }
  BRIDGE_WIDEST(ConvolveDepthwise)({taps, end, strip.pixels, channels_, strip.source_step * channels_, result});
}

// The usual method. It takes one image at a time, or a band of images if the strips run across the batch.
void Convolution::RunByStrips(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  const size_t width = column_runs_.size(), pixels = row_taps_.size() * width;
  const size_t source_pixels = forward_ ? window_.input_pixels() : window_.output_pixels();
  // Large filters go a block of columns at a time, which stays in the cache for all strips.
  const size_t block = !depthwise_ && depth_ * columns_ > kLargeFilters ? Panels::kBlock : columns_;
  const size_t blocks = CeilDiv(columns_, block);
  const bool across_batch = strips_.empty();
  size_t band = across_batch ? RoundUp(CeilDiv(window_.batch, CeilDiv(window_.batch, kMaxStrip)), kStripGrain) : 1;
  if (across_batch && depthwise_ && pixels > 1) band = kDepthwiseImages;
  const size_t bands = CeilDiv(window_.batch, band), strips = across_batch ? pixels : strips_.size();
  pool.ForRanges(window_.groups * blocks * bands * strips, 1, cost_, [&](size_t first, size_t end, Scratch &) {
    std::vector<TapPointers> taps(depthwise_ ? window_.taps() : 0);
    for (size_t item = first; item < end;) {
      const size_t plane = item / strips, image = plane % bands * band, images = std::min(band, window_.batch - image);
      const size_t left = plane / bands % blocks * block, group = plane / bands / blocks;
      const float *source = from + (image * source_pixels * window_.groups + group) * channels_;
      for (size_t index = item % strips; index < strips && item < end; ++index, ++item) {
        const Strip strip =
            across_batch ? Strip{index / width, index % width, images, source_pixels, pixels} : strips_[index];
        MatmulOutput result = output.At(image * pixels + strip.row * width + strip.column, group * columns_ + left);
        result.stride *= strip.result_step;
        if (depthwise_) {
          RunDepthwiseStrip(strip, source, packed, result, taps.data());
        } else {
          RunStrip(strip, source, PanelsOf(packed, group).ColumnBlock(left, block), result);
        }
      }
    }
  });
}

// For few channels, or a few small images: the windows of a band of output rows are copied out, and are the rows of one
// matmul. Large filters get long bands, so that they are seldom read.
void Convolution::RunByWindows(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &output) const {
  constexpr size_t kShortBand = 24, kLongBand = 120;  // They count pixels.
  const size_t width = window_.x.output, rows = window_.batch * window_.y.output;
  const size_t band = std::min(CeilDiv(depth_ * columns_ > kLargeFilters ? kLongBand : kShortBand, width), rows);
  const double cost = cost_ + MemoryCost(rows * width * depth_ + PackedFloats());
  const size_t bands = CeilDiv(rows, band), columns = ColumnsPerTask(columns_, bands, pool.ThreadsFor(cost));
  const size_t parts = CeilDiv(columns_, columns);
  pool.ForRanges(window_.groups * bands * parts, 1, cost, [&](size_t first, size_t end, Scratch &scratch) {
    WindowCopier copier(window_, from, band, scratch);
    for (size_t item = first; item < end; ++item) {
      const size_t left = item % parts * columns, top = item / parts % bands * band, group = item / parts / bands;
      const size_t height = std::min(band, rows - top);
      Multiply(copier.Copy(group, top, height), copier.stride, height * width,
               PanelsOf(packed, group).ColumnBlock(left, columns), 0, depth_,
               output.At(top * width, group * columns_ + left));
    }
  });
}

}  // namespace bridge

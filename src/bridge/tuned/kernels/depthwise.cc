// Lays out the work of a depthwise convolution for the inner loops in wide/depthwise_loops.cc.
#include "tuned/kernels/depthwise.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/matmul.h"
#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

// A multiplication counts four times as much here as in a matmul.
double Cost(const Window &window) { return window.multiplications() / 16 + MemoryCost(window.floats()); }

}  // namespace

Depthwise::Depthwise(const Window &window, Direction direction)
    : window_(window),
      forward_(direction == Direction::kForward),
      row_taps_(forward_ ? window.y.TapsOfOutputs() : window.y.TapsOfInputs()) {
  const Taps columns = forward_ ? window.x.TapsOfOutputs() : window.x.TapsOfInputs();
  // In the backward pass, the pixels that use the same taps lie one stride apart.
  const size_t period = forward_ ? 1 : window.x.stride;
  const auto same_filter_column = [](const Tap &a, const Tap &b) { return a.filter == b.filter; };
  for (size_t phase = 0; phase < period; ++phase) {
    for (size_t column = phase; column < columns.size(); column += period) {
      const std::vector<Tap> &taps = columns[column];
      const bool continues_series = column != phase && std::equal(taps.begin(), taps.end(), series_.back().taps.begin(),
                                                                  series_.back().taps.end(), same_filter_column);
      if (continues_series) {
        ++series_.back().count;
      } else {
        series_.push_back({column, 1, taps});
      }
    }
  }
}

void Depthwise::Pack(ThreadPool &, const float *filters, const float *scales, float *packed) const {
  const size_t channels = window_.in_channels;
  Transpose(filters, window_.taps(), channels, window_.taps(), packed, channels);
  if (!scales) return;
  for (size_t i = 0; i < PackedFloats(); ++i) packed[i] *= scales[i % channels];
}

void Depthwise::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                    float *to) const {
  const WindowAxis &x = window_.x;
  const size_t channels = window_.in_channels;
  const size_t source_width = forward_ ? x.input : x.output;
  const size_t target_width = forward_ ? x.output : x.input;
  // The sizes are the floats of one image, and the steps those between two pixels of a series.
  const size_t source_size = channels * (forward_ ? window_.input_pixels() : window_.output_pixels());
  const size_t target_size = row_taps_.size() * target_width * channels;
  const size_t source_step = channels * (forward_ ? x.stride : 1);
  const size_t target_step = channels * (forward_ ? 1 : x.stride);
  const ClampBounds bounds(clamp);
  // The inner loop wants several pixels with the same taps. If series are short, they come from several images.
  constexpr size_t kMinSeries = 3, kImagesAtOnce = 4;
  const bool short_series = kMinSeries * series_.size() > target_width;
  const size_t images = short_series && window_.batch >= kImagesAtOnce ? kImagesAtOnce : 1;
  const size_t items = CeilDiv(window_.batch, images) * row_taps_.size();  // Each is one row of those images.
  pool.ForRanges(items, 1, Cost(window_), [&](size_t first, size_t end, Scratch &) {
    std::vector<TapPointers> taps(window_.taps());
    for (size_t item = first; item < end; ++item) {
      const size_t image = item / row_taps_.size() * images;
      const size_t target_row = item % row_taps_.size();
      for (const Series &series : series_) {
        TapPointers *taps_end = taps.data();
        for (const Tap &row : row_taps_[target_row]) {
          for (const Tap &column : series.taps) {
            *taps_end++ = {from + image * source_size + (row.image * source_width + column.image) * channels,
                           packed + (row.filter * x.filter + column.filter) * channels};
          }
        }
        float *target = to + image * target_size + (target_row * target_width + series.first) * channels;
        DepthwisePixels pixels{taps.data(), taps_end, series.count, channels,    source_step,
                               target_step, bias,     bounds.low,   bounds.high, target};
        if (images == 1) {
          BRIDGE_WIDEST(ConvolveDepthwise)(pixels);
          continue;
        }
        pixels.count = std::min(images, window_.batch - image);
        pixels.source_stride = source_size;
        pixels.target_stride = target_size;
        for (size_t pixel = 0; pixel < series.count; ++pixel, pixels.target += target_step) {
          BRIDGE_WIDEST(ConvolveDepthwise)(pixels);
          for (TapPointers *tap = taps.data(); tap != taps_end; ++tap) tap->image += source_step;
        }
      }
    }
  });
}

void DepthwiseFilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  constexpr size_t kMaxParts = 8, kBandFloats = 2048;
  const WindowAxis &down = window.y, &across = window.x;
  const size_t channels = window.in_channels;
  const size_t stride = RoundUp(channels, kMaxLanes);
  // So many rows stay in the L1 cache while all taps read them.
  const int band = std::max<size_t>(kBandFloats / (across.input * channels), 1);
  std::vector<WindowAxis::Range> rows, columns;
  for (int tap = 0; tap < down.filter; ++tap) rows.push_back(down.ValidOutputs(tap));
  for (int tap = 0; tap < across.filter; ++tap) columns.push_back(across.ValidOutputs(tap));
  // Adds what one band of one image contributes to `by_tap`, which has a row of channels for each tap.
  const auto add_band = [&](size_t image, int top, float *by_tap) {
    for (int tap_y = 0; tap_y < down.filter; ++tap_y) {
      const int first = std::max(top, rows[tap_y].first), end = std::min(top + band, rows[tap_y].end);
      if (first >= end) continue;
      for (int tap_x = 0; tap_x < across.filter; ++tap_x) {
        const auto [left, right] = columns[tap_x];
        if (left == right) continue;
        const size_t output = (image * down.output + first) * across.output + left;
        const size_t input =
            (image * down.input + down.InputAt(first, tap_y)) * across.input + across.InputAt(left, tap_x);
        TapGradientArgs args;
        args.dy = dy + output * channels;
        args.x = x + input * channels;
        args.rows = end - first;
        args.columns = right - left;
        args.channels = channels;
        args.dy_row_stride = across.output * channels;
        args.x_row_stride = channels * down.stride * across.input;
        args.x_column_stride = across.stride * channels;
        args.total = by_tap + (tap_y * across.filter + tap_x) * stride;
        BRIDGE_WIDEST(AddTapGradient)(args);
      }
    }
  };
  const size_t parts = std::min(window.batch, kMaxParts);  // Each part sums over some of the images.
  const auto compute_part = [&](size_t part, float *result, Scratch &scratch) {
    float *by_tap = scratch.Floats(Scratch::kColumns, window.taps() * stride);
    std::fill_n(by_tap, window.taps() * stride, 0.f);
    for (size_t image = window.batch * part / parts; image < window.batch * (part + 1) / parts; ++image) {
      for (int top = 0; top < down.output; top += band) add_band(image, top, by_tap);
    }
    Transpose(by_tap, stride, window.taps(), channels, result, window.taps());
  };
  SumOfParts(pool, parts, channels * window.taps(), Cost(window), filters, compute_part);
}

}  // namespace bridge

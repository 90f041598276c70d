#include "tuned/kernels/depthwise.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/matmul.h"
#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

double Cost(const Window &window) { return window.multiplications() / 16 + MovingCost(window.floats()); }

}  // namespace

Depthwise::Depthwise(const Window &window, bool forward)
    : window_(window), forward_(forward), rows_(forward ? window.y.OfOutputs() : window.y.OfInputs()) {
  const Taps columns = forward ? window.x.OfOutputs() : window.x.OfInputs();
  const size_t period = forward ? 1 : window.x.stride;
  const auto same_filter = [](const Tap &a, const Tap &b) { return a.filter == b.filter; };
  for (size_t phase = 0; phase < period; ++phase) {
    for (size_t column = phase; column < columns.size(); column += period) {
      const std::vector<Tap> &taps = columns[column];
      if (column != phase &&
          std::equal(taps.begin(), taps.end(), series_.back().taps.begin(), series_.back().taps.end(), same_filter)) {
        ++series_.back().count;
      } else {
        series_.push_back({column, 1, taps});
      }
    }
  }
}

void Depthwise::Pack(ThreadPool &, const float *filters, const float *scales, float *packed) const {
  const size_t channels = window_.inputs;
  Transpose(filters, window_.taps(), channels, window_.taps(), packed, channels);
  for (size_t i = 0; scales && i < PackedFloats(); ++i) packed[i] *= scales[i % channels];
}

void Depthwise::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                    float *to) const {
  const Axis &x = window_.x;
  const size_t channels = window_.inputs, source_width = forward_ ? x.input : x.output,
               target_width = forward_ ? x.output : x.input;
  const size_t source_size = channels * (forward_ ? window_.input_pixels() : window_.output_pixels());
  const size_t source_step = channels * (forward_ ? x.stride : 1), target_step = channels * (forward_ ? 1 : x.stride);
  const Bounds bounds(clamp);
  // Where few neighbours share their taps, the same pixel of several images does.
  const size_t images = 3 * series_.size() > target_width && window_.batch >= 4 ? 4 : 1;
  const size_t target_size = rows_.size() * target_width * channels;
  pool.Split(CeilDiv(window_.batch, images) * rows_.size(), 1, Cost(window_), [&](size_t first, size_t end, Scratch &) {
    std::vector<Pair> pairs(window_.taps());
    for (size_t item = first; item < end; ++item) {
      const size_t image = item / rows_.size() * images, line = item % rows_.size();
      for (const Series &series : series_) {
        Pair *last = pairs.data();
        for (const Tap &row : rows_[line]) {
          for (const Tap &column : series.taps) {
            *last++ = {from + image * source_size + (row.image * source_width + column.image) * channels,
                       packed + (row.filter * x.filter + column.filter) * channels};
          }
        }
        float *target = to + image * target_size + (line * target_width + series.first) * channels;
        Pixels pixels{pairs.data(), last, series.count, channels,    source_step,
                      target_step,  bias, bounds.low,   bounds.high, target};
        if (images == 1) {
          BRIDGE_WIDEST(Convolve)(pixels);
          continue;
        }
        pixels.count = std::min(images, window_.batch - image);
        pixels.source_step = source_size;
        pixels.target_step = target_size;
        for (size_t pixel = 0; pixel < series.count; ++pixel, pixels.target += target_step) {
          BRIDGE_WIDEST(Convolve)(pixels);
          for (Pair *pair = pairs.data(); pair != last; ++pair) pair->image += source_step;
        }
      }
    }
  });
}

void DepthwiseFilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  const Axis &down = window.y, &across = window.x;
  const size_t channels = window.inputs, parts = std::min<size_t>(window.batch, 8), stride = RoundUp(channels, 16);
  // So many rows stay in the nearest cache for all taps.
  const int band = std::max<size_t>(2048 / (across.input * channels), 1);
  std::vector<Axis::Range> rows, columns;
  for (int tap = 0; tap < down.filter; ++tap) rows.push_back(down.Reach(tap));
  for (int tap = 0; tap < across.filter; ++tap) columns.push_back(across.Reach(tap));
  const auto add_band = [&](size_t image, int top, float *by_tap) {
    for (int tap_y = 0; tap_y < down.filter; ++tap_y) {
      const int first = std::max(top, rows[tap_y].first), end = std::min(top + band, rows[tap_y].end);
      for (int tap_x = 0; first < end && tap_x < across.filter; ++tap_x) {
        const auto [left, right] = columns[tap_x];
        if (left == right) continue;
        const size_t output = (image * down.output + first) * across.output + left;
        const size_t input =
            (image * down.input + down.InputAt(first, tap_y)) * across.input + across.InputAt(left, tap_x);
        BRIDGE_WIDEST(Correlate)({dy + output * channels, x + input * channels, static_cast<size_t>(end - first),
                                  static_cast<size_t>(right - left), channels, across.output * channels,
                                  channels * down.stride * across.input, across.stride * channels,
                                  by_tap + (tap_y * across.filter + tap_x) * stride});
      }
    }
  };
  SumOfParts(pool, parts, channels * window.taps(), Cost(window), filters,
             [&](size_t part, float *result, Scratch &scratch) {
               float *by_tap = scratch.Floats(Scratch::kColumns, window.taps() * stride);
               std::fill_n(by_tap, window.taps() * stride, 0.f);
               for (size_t image = window.batch * part / parts; image < window.batch * (part + 1) / parts; ++image) {
                 for (int top = 0; top < down.output; top += band) add_band(image, top, by_tap);
               }
               Transpose(by_tap, stride, window.taps(), channels, result, window.taps());
             });
}

}  // namespace bridge

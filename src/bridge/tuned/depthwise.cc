#include "tuned/depthwise.h"

#include "tuned/copying.h"
#include "tuned/product.h"

namespace bridge {
namespace {

double Cost(const Window &window) { return window.multiplications() / 16 + MovingCost(window.floats()); }

struct Pair {
  const float *image, *filter;
};

// What the pixels of a series share.
struct Pixels {
  const Pair *begin, *end;
  size_t channels, source_step, target_step;
  const float *bias;
  Clamp clamp;
  float *target;
};

// Several pixels at once, so that each filter value is loaded once for all of them.
template <int kPixels>
void Convolve(const Pixels with, size_t first) {
  const Bounds bounds(with.clamp);
  ForChannels(with.channels, [&](auto vectors, int channel, int count) __attribute__((always_inline)) {
    Lanes sums[kPixels][vectors()];
    for (int v = 0; v < vectors; ++v) {
      for (int p = 0; p < kPixels; ++p) sums[p][v] = with.bias ? Load(with.bias + channel + v * kLanes) : Lanes{};
    }
    for (const Pair *pair = with.begin; pair != with.end; ++pair) {
      const float *image = pair->image + first * with.source_step + channel;
      for (int v = 0; v < vectors; ++v) {
        const Lanes weight = Load(pair->filter + channel + v * kLanes);
        for (int p = 0; p < kPixels; ++p) sums[p][v] += Load(image + p * with.source_step + v * kLanes) * weight;
      }
    }
    for (int p = 0; p < kPixels; ++p) {
      float *target = with.target + (first + p) * with.target_step + channel;
      for (int v = 0; v < vectors; ++v)
        Store(target + v * kLanes, with.clamp == Clamp::kNone ? sums[p][v] : bounds.Apply(sums[p][v]), count);
    }
  });
}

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
        series_.push_back({static_cast<int>(column), 1, taps});
      }
    }
  }
}

void Depthwise::Pack(Pool &, const float *filters, const float *scales, float *packed) const {
  const size_t channels = window_.inputs;
  Transpose(filters, window_.taps(), channels, window_.taps(), packed, channels);
  for (size_t i = 0; scales && i < PackedFloats(); ++i) packed[i] *= scales[i % channels];
}

void Depthwise::Run(Pool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const {
  const Axis &x = window_.x;
  const size_t channels = window_.inputs, source_width = forward_ ? x.input : x.output,
               target_width = forward_ ? x.output : x.input;
  const size_t source_size = channels * (forward_ ? window_.input_pixels() : window_.output_pixels());
  const size_t source_step = channels * (forward_ ? x.stride : 1), target_step = channels * (forward_ ? 1 : x.stride);
  pool.Split(window_.batch * rows_.size(), 1, Cost(window_), [&](size_t first, size_t end, Scratch &) {
    std::vector<Pair> pairs(window_.taps());
    for (size_t item = first; item < end; ++item) {
      const float *image = from + item / rows_.size() * source_size;
      for (const Series &series : series_) {
        Pair *last = pairs.data();
        for (const Tap &row : rows_[item % rows_.size()]) {
          for (const Tap &column : series.taps) {
            *last++ = {image + (row.image * source_width + column.image) * channels,
                       packed + (row.filter * x.filter + column.filter) * channels};
          }
        }
        const Pixels pixels{pairs.data(), last, channels, source_step,
                            target_step,  bias, clamp,    to + (item * target_width + series.first) * channels};
        int done = 0;
        for (; done + 3 <= series.count; done += 3) Convolve<3>(pixels, done);
        for (; done < series.count; ++done) Convolve<1>(pixels, done);
      }
    }
  });
}

void DepthwiseFilterGradient(Pool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  const size_t channels = window.inputs, parts = std::min<size_t>(window.batch, 8), stride = RoundUp(channels, kLanes);
  const Taps rows = window.y.OfOutputs();
  std::vector<Axis::Range> reaches;
  for (int tap = 0; tap < window.x.filter; ++tap) reaches.push_back(window.x.Reach(tap));
  SumOfParts(pool, parts, channels * window.taps(), Cost(window), filters,
             [&](size_t part, float *result, Scratch &scratch) {
               float *by_tap = scratch.Floats(Scratch::kColumns, window.taps() * stride);
               std::fill_n(by_tap, window.taps() * stride, 0.f);
               for (size_t item = window.batch * part / parts * rows.size();
                    item < window.batch * (part + 1) / parts * rows.size(); ++item) {
                 const float *image = x + item / rows.size() * window.input_pixels() * channels;
                 for (const Tap &row : rows[item % rows.size()]) {
                   for (int tap = 0; tap < window.x.filter; ++tap) {
                     const int first = reaches[tap].first, count = reaches[tap].end - first;
                     const size_t step = window.x.stride * channels;
                     const float *gradients = dy + (item * window.x.output + first) * channels;
                     const float *inputs =
                         image +
                         (static_cast<ptrdiff_t>(row.image) * window.x.input + window.x.InputAt(first, tap)) * channels;
                     float *total = by_tap + (row.filter * window.x.filter + tap) * stride;
                     ForChannels(channels, [&](auto vectors, int channel, int) {
                       Lanes sums[vectors()] = {};
                       for (int column = 0; column < count; ++column) {
                         for (int v = 0; v < vectors; ++v)
                           sums[v] += Load(gradients + column * channels + channel + v * kLanes) *
                                      Load(inputs + column * step + channel + v * kLanes);
                       }
                       for (int v = 0; v < vectors; ++v)
                         Store(total + channel + v * kLanes, Load(total + channel + v * kLanes) + sums[v]);
                     });
                   }
                 }
               }
               Transpose(by_tap, stride, window.taps(), channels, result, window.taps());
             });
}

}  // namespace bridge

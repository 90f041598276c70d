// Batch norm, biases and their gradients, as vectorised loops. The library makes several scalar passes for each.
#include <array>
#include <cmath>
#include <numeric>

#include "tuned/kernels/kernels.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// Cuts a matrix into *lines* of one or more whole rows, so that the loops below are long even with few channels. The
// per-channel parameters are repeated to the length of a line. A body gets an element's index, and its lane in the
// line.
class Lines {
 public:
  Lines(ThreadPool &pool, ChannelShape shape, Feed feed = {})
      : pool_(pool), feed_(std::move(feed)), channels_(shape.channels), total_(shape.rows * shape.channels) {
    constexpr size_t kManyChannels = 256, kMinWidth = 128;
    width_ = RoundUp(kMinWidth, channels_ >= kManyChannels ? channels_ : std::lcm(channels_, kLanes));
    // Sums are taken in parts, each of which is short enough for floats to stay accurate.
    constexpr size_t kParts = 8, kMinPartLines = 32, kMaxPartLines = 512;
    part_floats_ = width_ * std::clamp(CeilDiv(CeilDiv(total_, width_), kParts), kMinPartLines, kMaxPartLines);
  }

  // Returns a line of the channels' values, or of ones if `values` is null.
  const float *Repeat(const float *values) {
    float *line = repeated_.emplace_back(width_, 1.f).data();
    for (size_t offset = 0; values && offset < width_; offset += channels_)
      std::copy_n(values, channels_, line + offset);
    return line;
  }

  // Calls the body for each element. `passes` counts the tensors that it touches, for the cost.
  template <class Body>
  void ForEach(int passes, Body body) const {
    if (feed_) return ForParts(passes, [&](size_t, size_t first, size_t end) { Walk(first, end, body); });
    pool_.ForRanges(total_, width_, Cost(passes), [&](size_t first, size_t end, Scratch &) { Walk(first, end, body); });
  }

  // The body returns kTerms floats for each element. Returns the total of each term for each channel.
  template <size_t kTerms, class Body>
  std::array<std::vector<double>, kTerms> Sum(int passes, Body body) const {
    const size_t lines = kTerms * CeilDiv(total_, part_floats_), stride = RoundUp(width_, kLineFloats);
    float *partial = pool_.Workspace(lines * stride);
    ForParts(passes, [&](size_t part, size_t first, size_t end) {
      float *sums = partial + part * kTerms * stride;
      std::fill_n(sums, kTerms * stride, 0.f);
      Walk(first, end, [=](size_t index, size_t lane) {
        const std::array<float, kTerms> terms = body(index, lane);
        for (size_t n = 0; n < kTerms; ++n) sums[n * stride + lane] += terms[n];
      });
    });
    std::array<std::vector<double>, kTerms> totals;
    for (size_t line = 0; line < lines; ++line) {
      std::vector<double> &total = totals[line % kTerms];
      total.resize(channels_);
      for (size_t offset = 0; offset < width_; offset += channels_) {
        for (size_t channel = 0; channel < channels_; ++channel)
          total[channel] += partial[line * stride + offset + channel];
      }
    }
    return totals;
  }

 private:
  double Cost(int passes) const { return MemoryCost(total_) * passes / 2; }

  template <class Body>
  void ForParts(int passes, Body body) const {
    ForEachFed(pool_, feed_, CeilDiv(total_, part_floats_), part_floats_, Cost(passes), [&](size_t part, Scratch &) {
      body(part, part * part_floats_, std::min(total_, (part + 1) * part_floats_));
    });
  }

  // The body is a copy, so the compiler knows that no store changes the floats that it has captured.
  template <class Body>
  void Walk(size_t first, size_t end, const Body body) const {
    for (size_t offset = first; offset < end; offset += width_) {
      const size_t count = std::min(width_, end - offset);
#pragma GCC ivdep  // A result may be an input itself, but does not overlap it otherwise.
      for (size_t lane = 0; lane < count; ++lane) body(offset + lane, lane);
    }
  }

  ThreadPool &pool_;
  Feed feed_;
  size_t channels_, total_, width_, part_floats_;
  std::vector<std::vector<float>> repeated_;
};

}  // namespace

void ScaleAndShift(ThreadPool &pool, ChannelShape shape, const float *x, const float *scale, const float *shift,
                   Clamp clamp, float *y) {
  Lines lines(pool, shape);
  const float *scales = lines.Repeat(scale), *shifts = lines.Repeat(shift);
  lines.ForEach(2, [=](size_t i, size_t lane) { y[i] = clamp.Apply(std::fma(x[i], scales[lane], shifts[lane])); });
}

void ColumnSums(ThreadPool &pool, ChannelShape shape, const float *x, float *sums) {
  const auto [totals] = Lines(pool, shape).Sum<1>(1, [x](size_t i, size_t) { return std::array{x[i]}; });
  std::copy(totals.begin(), totals.end(), sums);
}

void ColumnMoments(ThreadPool &pool, ChannelShape shape, const float *x, float *mean, float *variance) {
  const auto [rows, channels] = shape;
  // A one-pass variance is accurate if it is measured from near the mean. So first estimate that from a few rows.
  constexpr size_t kSampleRows = 13;
  const size_t samples = std::min(rows, kSampleRows);
  std::fill_n(mean, channels, 0.f);
  for (size_t sample = 0; sample < samples; ++sample) {
    const float *row = x + (2 * sample + 1) * rows / (2 * samples) * channels;
    for (size_t channel = 0; channel < channels; ++channel) mean[channel] += row[channel] / samples;
  }
  Lines lines(pool, shape);
  const auto [sums, squares] = lines.Sum<2>(1, [x, centers = lines.Repeat(mean)](size_t i, size_t lane) {
    const float distance = x[i] - centers[lane];
    return std::array{distance, distance * distance};
  });
  for (size_t channel = 0; channel < channels; ++channel) {
    const double shift = sums[channel] / rows;
    mean[channel] += shift;
    variance[channel] = std::max(squares[channel] / rows - shift * shift, 0.0);
  }
}

void NormGradient::Compute(ThreadPool &pool, ChannelShape shape, const Feed &feed) const {
  Lines lines(pool, shape, feed);
  const float *scales = lines.Repeat(scale), *shifts = lines.Repeat(shift), *means = lines.Repeat(mean);
  // This rounds as ScaleAndShift does, so the gradient passes exactly where the forward pass did not clamp.
  const auto passed = [=, bounds = clamp](size_t i, size_t lane) {
    const float value = std::fma(x[i], scales[lane], shifts[lane]), gradient = dy[i];
    return (value > bounds.low) & (value <= bounds.high) ? gradient : 0.f;
  };
  const auto [sums, products] = lines.Sum<2>(
      2, [=](size_t i, size_t lane) { return std::array{passed(i, lane), passed(i, lane) * (x[i] - means[lane])}; });
  std::vector<float> gain(shape.channels), slope(shape.channels), intercept(shape.channels);
  for (size_t channel = 0; channel < shape.channels; ++channel) {
    const float inverse_deviation = 1 / std::sqrt(variance[channel] + epsilon);
    dbeta[channel] = sums[channel];
    dgamma[channel] = products[channel] * inverse_deviation;
    gain[channel] = gamma[channel] * inverse_deviation;
    slope[channel] = -gain[channel] * inverse_deviation * dgamma[channel] / shape.rows;
    intercept[channel] = -gain[channel] * dbeta[channel] / shape.rows;
  }
  const float *gains = lines.Repeat(gain.data()), *slopes = lines.Repeat(slope.data());
  lines.ForEach(3, [=, intercepts = lines.Repeat(intercept.data())](size_t i, size_t lane) {
    dx[i] = passed(i, lane) * gains[lane] + ((x[i] - means[lane]) * slopes[lane] + intercepts[lane]);
  });
}

}  // namespace bridge

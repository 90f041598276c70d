// The per-channel kernels, as plain loops that the compiler vectorises.
#include "tuned/kernels/channels.h"

#include <cmath>
#include <numeric>

#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// Cuts a matrix into *lines* of one or more whole rows, so that the loops below are long even with few channels. The
// per-channel parameters are repeated to the length of a line.
class Lines {
 public:
  explicit Lines(ChannelShape shape, Feed feed = {})
      : feed_(std::move(feed)), channels_(shape.channels), total_(shape.rows * shape.channels) {
    constexpr size_t kManyChannels = 256, kMinWidth = 128;
    const size_t unit = channels_ >= kManyChannels ? channels_ : std::lcm(channels_, kLanes);
    width_ = unit * CeilDiv(kMinWidth, unit);
    // Sums are taken in parts, each of which is short enough for floats to stay accurate.
    constexpr size_t kParts = 8, kMinPartLines = 32, kMaxPartLines = 512;
    part_floats_ = width_ * std::clamp(CeilDiv(CeilDiv(total_, width_), kParts), kMinPartLines, kMaxPartLines);
  }

  // Returns a line of the channels' values, or of ones if `values` is null.
  std::vector<float> Repeat(const float *values) const {
    std::vector<float> line(width_, 1.f);
    if (!values) return line;
    for (size_t offset = 0; offset < width_; offset += channels_) std::copy_n(values, channels_, &line[offset]);
    return line;
  }

  // Calls body(offset, length) for each line. `passes` counts the tensors that it touches, for the cost.
  template <class Body>
  void ForEachLine(ThreadPool &pool, int passes, Body body) const {
    const double cost = MemoryCost(total_) * passes / 2;
    const auto run_range = [&](size_t first, size_t end, Scratch &) {
      for (size_t offset = first; offset < end; offset += width_) body(offset, std::min(width_, end - offset));
    };
    if (!feed_) return pool.ForRanges(total_, width_, cost, run_range);
    ForEachFed(pool, feed_, CeilDiv(total_, part_floats_), part_floats_, cost, [&](size_t part, Scratch &scratch) {
      run_range(part * part_floats_, std::min(total_, (part + 1) * part_floats_), scratch);
    });
  }

  // Calls body(offset, length, first_sums, second_sums) for each line, which adds to both arrays. Returns the first
  // totals of all channels, followed by the second totals.
  template <class Body>
  std::vector<double> SumByChannel(ThreadPool &pool, int passes, Body body) const {
    const size_t parts = CeilDiv(total_, part_floats_), stride = RoundUp(width_, kLineFloats);
    float *partial = pool.Workspace(2 * parts * stride);
    ForEachFed(pool, feed_, parts, part_floats_, MemoryCost(total_) * passes / 2, [&](size_t part, Scratch &) {
      float *sums = partial + 2 * part * stride;
      std::fill_n(sums, 2 * stride, 0.f);
      const size_t end = std::min(total_, (part + 1) * part_floats_);
      for (size_t offset = part * part_floats_; offset < end; offset += width_)
        body(offset, std::min(width_, end - offset), sums, sums + stride);
    });
    std::vector<double> totals(2 * channels_);
    for (size_t line = 0; line < 2 * parts; ++line) {
      for (size_t offset = 0; offset < width_; offset += channels_) {
        for (size_t channel = 0; channel < channels_; ++channel)
          totals[line % 2 * channels_ + channel] += partial[line * stride + offset + channel];
      }
    }
    return totals;
  }

 private:
  Feed feed_;
  size_t channels_, total_, width_, part_floats_;
};

using In = const float *__restrict;
using Out = float *__restrict;

// Affine and MaskedGradient round alike, so the gradient passes exactly where the forward pass did not clamp.
void Affine(size_t count, In x, In scale, In shift, ClampBounds bounds, Out y) {
  for (size_t i = 0; i < count; ++i) y[i] = bounds.Apply(std::fma(x[i], scale[i], shift[i]));
}

inline float MaskedGradient(float dy, float x, float scale, float shift, ClampBounds bounds) {
  const float value = std::fma(x, scale, shift);
  return (value > bounds.low) & (value <= bounds.high) ? dy : 0.f;
}

void AddMoments(size_t count, In x, In center, Out sums, Out squares) {
  for (size_t i = 0; i < count; ++i) {
    sums[i] += x[i] - center[i];
    squares[i] += (x[i] - center[i]) * (x[i] - center[i]);
  }
}

void AddGradients(size_t count, In dy, In x, In scale, In shift, ClampBounds bounds, In mean, Out sums, Out products) {
  for (size_t i = 0; i < count; ++i) {
    const float gradient = MaskedGradient(dy[i], x[i], scale[i], shift[i], bounds);
    sums[i] += gradient;
    products[i] += gradient * (x[i] - mean[i]);
  }
}

void InputGradient(size_t count, const float *dy, In x, In scale, In shift, ClampBounds bounds, In mean, In gain,
                   In slope, In intercept, float *dx) {
#pragma GCC ivdep  // dx may be dy itself, but does not overlap it otherwise.
  for (size_t i = 0; i < count; ++i)
    dx[i] = MaskedGradient(dy[i], x[i], scale[i], shift[i], bounds) * gain[i] +
            ((x[i] - mean[i]) * slope[i] + intercept[i]);
}

}  // namespace

void ScaleAndShift(ThreadPool &pool, ChannelShape shape, const float *x, const float *scale, const float *shift,
                   Clamp clamp, float *y) {
  const Lines lines(shape);
  const std::vector<float> scales = lines.Repeat(scale), shifts = lines.Repeat(shift);
  lines.ForEachLine(pool, 2, [&](size_t offset, size_t count) {
    Affine(count, x + offset, scales.data(), shifts.data(), ClampBounds(clamp), y + offset);
  });
}

void ColumnSums(ThreadPool &pool, ChannelShape shape, const float *x, float *sums) {
  const std::vector<double> totals =
      Lines(shape).SumByChannel(pool, 1, [x](size_t offset, size_t count, Out line, float *) {
        for (size_t i = 0; i < count; ++i) line[i] += x[offset + i];
      });
  std::copy_n(totals.begin(), shape.channels, sums);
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
  const Lines lines(shape);
  const std::vector<float> centers = lines.Repeat(mean);
  const std::vector<double> totals =
      lines.SumByChannel(pool, 1, [&](size_t offset, size_t count, float *sums, float *squares) {
        AddMoments(count, x + offset, centers.data(), sums, squares);
      });
  for (size_t channel = 0; channel < channels; ++channel) {
    const double shift = totals[channel] / rows;
    mean[channel] += shift;
    variance[channel] = std::max(totals[channels + channel] / rows - shift * shift, 0.0);
  }
}

void NormGradient::Compute(ThreadPool &pool, ChannelShape shape, const Feed &feed) const {
  const Lines lines(shape, feed);
  const ClampBounds bounds(clamp);
  const std::vector<float> scales = lines.Repeat(scale), shifts = lines.Repeat(shift), means = lines.Repeat(mean);
  const std::vector<double> totals =
      lines.SumByChannel(pool, 2, [&](size_t offset, size_t count, float *sums, float *products) {
        AddGradients(count, dy + offset, x + offset, scales.data(), shifts.data(), bounds, means.data(), sums,
                     products);
      });
  // For each channel, dx = dy * gain + (x - mean) * slope + intercept.
  std::vector<float> gains(shape.channels), slopes(shape.channels), intercepts(shape.channels);
  for (size_t channel = 0; channel < shape.channels; ++channel) {
    const float inverse_deviation = 1 / std::sqrt(variance[channel] + epsilon);
    dbeta[channel] = totals[channel];
    dgamma[channel] = totals[shape.channels + channel] * inverse_deviation;
    gains[channel] = gamma[channel] * inverse_deviation;
    slopes[channel] = -gains[channel] * inverse_deviation * dgamma[channel] / shape.rows;
    intercepts[channel] = -gains[channel] * dbeta[channel] / shape.rows;
  }
  gains = lines.Repeat(gains.data());
  slopes = lines.Repeat(slopes.data());
  intercepts = lines.Repeat(intercepts.data());
  lines.ForEachLine(pool, 3, [&](size_t offset, size_t count) {
    InputGradient(count, dy + offset, x + offset, scales.data(), shifts.data(), bounds, means.data(), gains.data(),
                  slopes.data(), intercepts.data(), dx + offset);
  });
}

}  // namespace bridge

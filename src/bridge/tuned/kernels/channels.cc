#include "tuned/kernels/channels.h"

#include <cmath>
#include <numeric>

namespace bridge {
namespace {

// Several short rows count as one line, so that the loops below are long and flat, and the compiler vectorises them.
class Lines {
 public:
  explicit Lines(Columns shape) : channels_(shape.channels), total_(shape.rows * shape.channels) {
    const size_t whole = channels_ >= 256 ? channels_ : std::lcm(channels_, kLanes);
    width_ = whole * CeilDiv(128, whole);
    // Short enough for float sums to stay accurate.
    part_ = width_ * std::clamp<size_t>(CeilDiv(CeilDiv(total_, width_), 8), 32, 512);
  }

  std::vector<float> Repeated(const float *values) const {
    std::vector<float> line(width_, 1.f);
    for (size_t at = 0; values && at < width_; at += channels_) std::copy_n(values, channels_, &line[at]);
    return line;
  }

  // Calls body(offset, length) for each line.
  template <class Body>
  void Each(ThreadPool &pool, int passes, Body body) const {
    pool.Split(total_, width_, MovingCost(total_) * passes / 2, [&](size_t first, size_t end, Scratch &) {
      for (size_t at = first; at < end; at += width_) body(at, std::min(width_, end - at));
    });
  }

  // Calls body(offset, length, first sums, second sums) for each line, and returns both sums for each channel.
  template <class Body>
  std::vector<double> Sum(ThreadPool &pool, int passes, Body body) const {
    const size_t parts = CeilDiv(total_, part_), stride = RoundUp(width_, 16);
    float *partial = pool.Shared(2 * parts * stride);
    pool.Run(parts, MovingCost(total_) * passes / 2, [&](size_t part, Scratch &) {
      float *sums = partial + 2 * part * stride;
      std::fill_n(sums, 2 * stride, 0.f);
      const size_t end = std::min(total_, (part + 1) * part_);
      for (size_t at = part * part_; at < end; at += width_) body(at, std::min(width_, end - at), sums, sums + stride);
    });
    std::vector<double> totals(2 * channels_);
    for (size_t line = 0; line < 2 * parts; ++line) {
      for (size_t at = 0; at < width_; at += channels_) {
        for (size_t channel = 0; channel < channels_; ++channel)
          totals[line % 2 * channels_ + channel] += partial[line * stride + at + channel];
      }
    }
    return totals;
  }

 private:
  size_t channels_, total_, width_, part_;
};

using In = const float *__restrict;
using Out = float *__restrict;

// These two round alike, so the gradient passes exactly where the forward pass did not clamp.
void Affine(size_t count, In x, In scale, In shift, Bounds bounds, Out y) {
  for (size_t i = 0; i < count; ++i) y[i] = bounds.Apply(std::fma(x[i], scale[i], shift[i]));
}

inline float Passed(float dy, float x, float scale, float shift, Bounds bounds) {
  const float value = std::fma(x, scale, shift);
  return (value > bounds.low) & (value <= bounds.high) ? dy : 0.f;
}

void AddMoments(size_t count, In x, In center, Out sums, Out squares) {
  for (size_t i = 0; i < count; ++i) {
    sums[i] += x[i] - center[i];
    squares[i] += (x[i] - center[i]) * (x[i] - center[i]);
  }
}

void AddGradients(size_t count, In dy, In x, In scale, In shift, Bounds bounds, In mean, Out sums, Out products) {
  for (size_t i = 0; i < count; ++i) {
    const float passed = Passed(dy[i], x[i], scale[i], shift[i], bounds);
    sums[i] += passed;
    products[i] += passed * (x[i] - mean[i]);
  }
}

void InputGradient(size_t count, In dy, In x, In scale, In shift, Bounds bounds, In mean, In gain, In slope, In level,
                   Out dx) {
  for (size_t i = 0; i < count; ++i)
    dx[i] = Passed(dy[i], x[i], scale[i], shift[i], bounds) * gain[i] + ((x[i] - mean[i]) * slope[i] + level[i]);
}

}  // namespace

void ScaleAndShift(ThreadPool &pool, Columns shape, const float *x, const float *scale, const float *shift, Clamp clamp,
                   float *y) {
  const Lines lines(shape);
  const std::vector<float> scales = lines.Repeated(scale), shifts = lines.Repeated(shift);
  lines.Each(pool, 2, [&](size_t at, size_t count) {
    Affine(count, x + at, scales.data(), shifts.data(), Bounds(clamp), y + at);
  });
}

void ColumnSums(ThreadPool &pool, Columns shape, const float *x, float *sums) {
  const std::vector<double> totals = Lines(shape).Sum(pool, 1, [x](size_t at, size_t count, Out line, float *) {
    for (size_t i = 0; i < count; ++i) line[i] += x[at + i];
  });
  std::copy_n(totals.begin(), shape.channels, sums);
}

void ColumnMoments(ThreadPool &pool, Columns shape, const float *x, float *mean, float *variance) {
  const auto [rows, channels] = shape;
  // One pass is accurate if it measures from somewhere near the mean.
  const size_t samples = std::min<size_t>(rows, 13);
  std::fill_n(mean, channels, 0.f);
  for (size_t sample = 0; sample < samples; ++sample) {
    const float *row = x + (2 * sample + 1) * rows / (2 * samples) * channels;
    for (size_t channel = 0; channel < channels; ++channel) mean[channel] += row[channel] / samples;
  }
  const Lines lines(shape);
  const std::vector<float> centers = lines.Repeated(mean);
  const std::vector<double> totals = lines.Sum(pool, 1, [&](size_t at, size_t count, float *sums, float *squares) {
    AddMoments(count, x + at, centers.data(), sums, squares);
  });
  for (size_t channel = 0; channel < channels; ++channel) {
    const double offset = totals[channel] / rows;
    mean[channel] += offset;
    variance[channel] = std::max(totals[channels + channel] / rows - offset * offset, 0.0);
  }
}

void NormGradient::Compute(ThreadPool &pool, Columns shape) const {
  const Lines lines(shape);
  const Bounds bounds(clamp);
  const std::vector<float> scales = lines.Repeated(scale), shifts = lines.Repeated(shift), means = lines.Repeated(mean);
  const std::vector<double> totals = lines.Sum(pool, 2, [&](size_t at, size_t count, float *sums, float *products) {
    AddGradients(count, dy + at, x + at, scales.data(), shifts.data(), bounds, means.data(), sums, products);
  });
  std::vector<float> gains(shape.channels), slopes(shape.channels), levels(shape.channels);
  for (size_t channel = 0; channel < shape.channels; ++channel) {
    const float inverse = 1 / std::sqrt(variance[channel] + epsilon);
    dbeta[channel] = totals[channel];
    dgamma[channel] = totals[shape.channels + channel] * inverse;
    gains[channel] = gamma[channel] * inverse;
    slopes[channel] = -gains[channel] * inverse * dgamma[channel] / shape.rows;
    levels[channel] = -gains[channel] * dbeta[channel] / shape.rows;
  }
  gains = lines.Repeated(gains.data());
  slopes = lines.Repeated(slopes.data());
  levels = lines.Repeated(levels.data());
  lines.Each(pool, 3, [&](size_t at, size_t count) {
    InputGradient(count, dy + at, x + at, scales.data(), shifts.data(), bounds, means.data(), gains.data(),
                  slopes.data(), levels.data(), dx + at);
  });
}

}  // namespace bridge

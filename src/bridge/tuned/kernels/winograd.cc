// The transforms of Winograd's method, with channels along the lanes of a vector, and the choice between them.
#include "tuned/kernels/winograd.h"

#include <array>

#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// A row or a column of a patch or a filter. Each of the next four structs has the three transforms along one axis.
template <size_t kLength>
using Line = std::array<Vector, kLength>;

// F(outputs, taps) by Toom and Cook. It evaluates polynomials at pairs ±root, at 0 if one more is needed, and at
// infinity. Once the loops are unrolled, the compiler folds the factors and drops what no point needs.
template <int kOutputCount, int kTapCount>
struct ToomCook {
  static constexpr int kOutputs = kOutputCount, kTaps = kTapCount, kPoints = kOutputs + kTaps - 1, kInputs = kPoints;
  static constexpr size_t kPairs = (kPoints - 1) / 2, kZero = (kPoints - 1) % 2;
  // These roots for one, two and three pairs round least.
  static constexpr float kAllRoots[][3] = {{1}, {0.75f, 1.5f}, {0.5f, 1, 2}};
  static constexpr float Power(size_t pair, int n) { return n ? kAllRoots[kPairs - 1][pair] * Power(pair, n - 1) : 1; }
  // Returns the product of `square` less each root's square, but for the root of one pair.
  static constexpr float Distances(float square, size_t skipped, size_t pair = 0) {
    return pair == kPairs ? 1 : (pair == skipped ? 1 : square - Power(pair, 2)) * Distances(square, skipped, pair + 1);
  }

  static BRIDGE_INLINE Line<kPoints> FromTaps(const Line<kTaps> &w) {
    Line<kPoints> points;
    UNROLLED_FOR (pair, kPairs) {
      Vector sums[2] = {w[0], Power(pair, 1) * w[1]};  // Of the even and the odd taps.
      UNROLLED_FOR (n, kTaps - 2) sums[n % 2] += Power(pair, n + 2) * w[n + 2];
      const float factor = 0.5f / (Power(pair, 1 + kZero) * Distances(Power(pair, 2), pair));
      points[2 * pair] = factor * (sums[0] + sums[1]);
      points[2 * pair + 1] = (kZero ? factor : -factor) * (sums[0] - sums[1]);
    }
    if (kZero) points[2 * kPairs] = w[0] * (1 / Distances(0, kPairs));
    points.back() = w.back();
    return points;
  }
  static BRIDGE_INLINE Line<kPoints> ToPoints(const Line<kInputs> &x) {
    Line<kPoints> points;
    UNROLLED_FOR (pair, kPairs) {
      Line<kInputs> y = x;  // The inputs, filtered so that they vanish at the other pairs' roots.
      UNROLLED_FOR (other, kPairs) {
        UNROLLED_FOR (n, kInputs - 2) y[n] = other == pair ? y[n] : y[n + 2] - Power(other, 2) * y[n];
      }
      points[2 * pair] = y[kZero + 1] + Power(pair, 1) * y[kZero];
      points[2 * pair + 1] = y[kZero + 1] - Power(pair, 1) * y[kZero];
      UNROLLED_FOR (n, kZero + 1) points[2 * kPairs + n] = y[n + 2] - Power(pair, 2) * y[n];
    }
    return points;
  }
  static BRIDGE_INLINE Line<kOutputs> ToPixels(const Line<kPoints> &p) {
    Line<kOutputs> pixels;
    UNROLLED_FOR (n, kOutputs) {
      pixels[n] = n + 1 == kOutputs ? p.back() : (kZero && n == 0 ? p[2 * kPairs] : -Vector{});
      UNROLLED_FOR (pair, kPairs)
        pixels[n] += Power(pair, n) * (n % 2 ? p[2 * pair] - p[2 * pair + 1] : p[2 * pair] + p[2 * pair + 1]);
    }
    return pixels;
  }
};

// Three taps with a stride of 2. The outer ones meet the even pixels, and the middle one meets the odd pixels.
struct Strided {
  using Even = ToomCook<4, 2>;
  static constexpr int kOutputs = 4, kTaps = 3, kPoints = 9, kInputs = 9;
  static BRIDGE_INLINE Line<9> FromTaps(const Line<3> &w) {
    const Line<5> even = Even::FromTaps({w[0], w[2]});
    return {even[0], even[1], even[2], even[3], even[4], w[1], w[1], w[1], w[1]};
  }
  static BRIDGE_INLINE Line<9> ToPoints(const Line<9> &x) {
    const Line<5> even = Even::ToPoints({x[0], x[2], x[4], x[6], x[8]});
    return {even[0], even[1], even[2], even[3], even[4], x[1], x[3], x[5], x[7]};
  }
  static BRIDGE_INLINE Line<4> ToPixels(const Line<9> &p) {
    const Line<4> even = Even::ToPixels({p[0], p[1], p[2], p[3], p[4]});
    return {even[0] + p[5], even[1] + p[6], even[2] + p[7], even[3] + p[8]};
  }
};

// An axis of just two pixels between its padding takes three multiplications in place of four.
struct TwoPixels {
  static constexpr int kOutputs = 2, kTaps = 3, kPoints = 3, kInputs = 4;
  static BRIDGE_INLINE Line<3> FromTaps(const Line<3> &w) { return {w[1], w[2] - w[1], w[0] - w[1]}; }
  static BRIDGE_INLINE Line<3> ToPoints(const Line<4> &x) { return {x[1] + x[2], x[2], x[1]}; }
  static BRIDGE_INLINE Line<2> ToPixels(const Line<3> &p) { return {p[0] + p[1], p[0] + p[2]}; }
};

// The vertical axis of a *stem*: a first layer with few channels, wide filters and a stride of 2. Its matmuls would be
// too shallow, so two neighbouring pixels count as one, and all rows of the filter count as its channels.
struct StemRows {
  static constexpr int kOutputs = 1, kTaps = 1, kPoints = 1, kMaxWidth = 8, kMaxChannels = 4;
  static BRIDGE_INLINE Line<1> FromTaps(const Line<1> &w) { return w; }
  static BRIDGE_INLINE Line<1> ToPixels(const Line<1> &p) { return p; }
};

// An array for each point or tap. A spare cache line between two keeps them out of each other's cache sets.
struct Arrays {
  static Arrays In(Scratch &scratch, Scratch::Use use, size_t count, size_t floats) {
    return {scratch.Floats(use, count * (floats + kLineFloats)), floats + kLineFloats};
  }
  float *operator[](size_t index) const { return data + index * step; }
  Arrays From(size_t offset) const { return {data + offset, step}; }
  float *data;
  size_t step;
};

// The top left pixel of a patch of the output.
struct Corner {
  size_t image;
  int top, left;
};

template <class Down, class Across>
struct Transforms {
  // Transforms the columns of a patch and then its rows. It calls read(row, column) and write(row, column, vector).
  template <size_t kRows, size_t kColumns, auto kDown, auto kAcross, class Read, class Write>
  static BRIDGE_INLINE void Patch(Read read, Write write) {
    decltype(kDown({})) columns[kColumns];
    for (size_t column = 0; column < kColumns; ++column) {
      Line<kRows> line;
      UNROLLED_FOR (row, kRows) line[row] = read(row, column);
      columns[column] = kDown(line);
    }
    for (size_t row = 0; row < columns[0].size(); ++row) {
      Line<kColumns> line;
      UNROLLED_FOR (column, kColumns) line[column] = columns[column][row];
      const auto transformed = kAcross(line);
      UNROLLED_FOR (column, transformed.size()) write(row, column, transformed[column]);
    }
  }

  // Computes one row of points for `count` weights.
  static void Filters(Arrays taps, size_t count, size_t row, Arrays points) {
    Line<Down::kTaps> factors;
    for (size_t tap = 0; tap < Down::kTaps; ++tap) {
      Line<Down::kTaps> unit{};
      unit[tap] = Splat(1);
      factors[tap] = Down::FromTaps(unit)[row];
    }
    for (size_t i = 0; i < count; i += kLanes) {
      Line<Across::kTaps> line{};
      UNROLLED_FOR (tap, Down::kTaps * Across::kTaps)
        line[tap % line.size()] += factors[tap / line.size()] * Load(taps[tap] + i);
      const auto transformed = Across::FromTaps(line);
      UNROLLED_FOR (column, Across::kPoints) Store(points[column] + i, transformed[column]);
    }
  }

  // Transforms a patch of the input. Pixels in the padding read from `zeros`.
  static void Input(const Window &window, Corner corner, const float *image, const float *zeros, Arrays points) {
    const size_t channels = window.in_channels;
    const auto pixel_at = [&](int row, int column) {
      const int y = window.y.InputAt(corner.top, row), x = window.x.InputAt(corner.left, column);
      const bool inside = y >= 0 && y < window.y.input && x >= 0 && x < window.x.input;
      return inside ? image + (static_cast<size_t>(y) * window.x.input + x) * channels : zeros;
    };
    if constexpr (std::is_same_v<Down, StemRows>) {
      constexpr int kWidth = 2 * Across::kInputs;
      for (int row = 0; row < window.y.filter; ++row) {
        const float *pixels = pixel_at(row, 0);
        float padded[(kWidth + 2) * StemRows::kMaxChannels];
        if (pixels == zeros || pixel_at(row, kWidth - 1) == zeros) {
          for (int x = 0; x < kWidth; ++x) Store(padded + x * channels, Load(pixel_at(row, x)));
          pixels = padded;
        }
        for (size_t lane = 0; lane < 2 * channels; lane += kLanes) {  // Each store overwrites the excess of the last.
          Line<Across::kInputs> line;
          UNROLLED_FOR (pair, line.size()) line[pair] = Load(pixels + pair * 2 * channels + lane);
          line = Across::ToPoints(line);
          UNROLLED_FOR (point, line.size()) Store(points[point] + row * 2 * channels + lane, line[point]);
        }
      }
    } else {
      const float *pixels[Down::kInputs][Across::kInputs];
      for (int row = 0; row < Down::kInputs; ++row) {
        for (int column = 0; column < Across::kInputs; ++column) pixels[row][column] = pixel_at(row, column);
      }
      for (size_t channel = 0; channel < channels; channel += kLanes) {
        Patch<Down::kInputs, Across::kInputs, Down::ToPoints, Across::ToPoints>(
            [&](size_t row, size_t column) { return Load(pixels[row][column] + channel); },
            [&](size_t row, size_t column, Vector x) { Store(points[row * Across::kPoints + column] + channel, x); });
      }
    }
  }

  // Transforms some channels of a patch back to pixels, finishes them, and stores those that lie inside the output.
  static void Output(const Window &window, Corner corner, Arrays points, size_t channels, const float *scales,
                     const MatmulOutput result) {
    const size_t height = window.y.output - corner.top, width = window.x.output - corner.left;
    const size_t row_floats = window.x.output * result.stride;
    float *to = result.data + (corner.image * window.y.output + corner.top) * row_floats + corner.left * result.stride;
    for (size_t channel = 0; channel < channels; channel += kLanes, to += kLanes) {
      const Vector scale = Load(scales + channel), bias = result.bias ? Load(result.bias + channel) : Vector{};
      const size_t lanes = std::min(kLanes, channels - channel);
      Patch<Down::kPoints, Across::kPoints, Down::ToPixels, Across::ToPixels>(
          [&](size_t row, size_t column) { return Load(points[row * Across::kPoints + column] + channel); },
          [&](size_t row, size_t column, Vector sum) {
            const Vector pixel = Clip(sum * scale + bias, result.clamp);
            if (row < height && column < width)
              StoreFirst(to + row * row_floats + column * result.stride, pixel, lanes);
          });
    }
  }
};

// Counts the taps along an axis that a plain convolution computes, which leaves out those in the padding.
double TapsInside(const WindowAxis &axis) {
  double taps = 0;
  for (int tap = 0; tap < axis.filter; ++tap) taps += axis.ValidOutputs(tap).end - axis.ValidOutputs(tap).first;
  return taps;
}

}  // namespace

struct Winograd::Method {
  template <class Down, class Across = Down, class T = Transforms<Down, Across>>
  static constexpr Method Of() {
    return {Down::kOutputs, Across::kOutputs, Down::kPoints, Across::kPoints, Down::kTaps * Across::kTaps,
            T::Filters,     T::Input,         T::Output};
  }
  bool is_stem() const { return height == 1; }

  size_t height, width, point_rows, point_columns, taps;
  void (*transform_filters)(Arrays, size_t, size_t, Arrays);
  void (*transform_input)(const Window &, Corner, const float *, const float *, Arrays);
  void (*transform_output)(const Window &, Corner, Arrays, size_t, const float *, MatmulOutput);
};

Winograd::Winograd(const Window &window, Direction direction, const Method &method)
    : window_(window),
      forward_(direction == Direction::kForward),
      method_(&method),
      points_(method.point_rows * method.point_columns),
      patches_(window.batch * CeilDiv(window.y.output, method.height) * CeilDiv(window.x.output, method.width)),
      depth_(window.in_channels * (method.is_stem() ? 2 * window.y.filter : 1)) {
  constexpr size_t kShortBand = 24, kLongBand = 48;
  // This bounds the memory that points add to a layer. Those of a stride of 2 or of a gradient are worth less.
  const size_t max_floats = forward_ && window.x.stride == 1 ? 1 << 20 : 1 << 18;
  const bool is_small = points_ * Panels::Floats(depth_, window.out_channels) <= max_floats;
  matrices_ = is_small || method.is_stem() ? points_ : method.taps;
  band_ = std::min(patches_, is_small ? kShortBand : kLongBand);
  block_ = std::min(RoundUp(window.out_channels, kLineFloats),
                    matrices_ == points_ || kCpu.avx512 ? Panels::kBlock : Panels::kBlock / 2);
  // Transforming the filters takes as long as four more patches. The transforms gain nothing from AVX-512.
  const double rows = patches_ + (matrices_ == points_ ? 0 : 4 * CeilDiv(patches_, band_));
  cost_ = MatmulCost(rows * points_ * depth_ * window.out_channels) +
          MemoryCost((kCpu.avx512 ? 1 : 0.5) * patches_ * points_ * (depth_ + window.out_channels));
}

std::optional<Winograd> Winograd::For(Window window, Direction direction) {
  constexpr size_t kMinPatches = 12;
  constexpr double kMaxCostRatio = 0.85;  // A smaller gain is not worth the extra rounding.
  static constexpr Method kSmall = Method::Of<ToomCook<2, 3>>(), kLarge = Method::Of<ToomCook<4, 3>>();
  static constexpr Method kTwoPixels = Method::Of<TwoPixels>(), kStrided = Method::Of<Strided>();
  static constexpr Method kStem = Method::Of<StemRows, ToomCook<4, StemRows::kMaxWidth / 2>>();
  WindowAxis &y = window.y, &x = window.x;
  if (window.groups != 1 || y.dilation != 1 || x.dilation != 1 || y.stride != x.stride) return std::nullopt;
  if (direction == Direction::kBackward) {
    if (x.stride != 1) return std::nullopt;
    std::swap(window.in_channels, window.out_channels);
    for (WindowAxis *axis : {&y, &x})
      *axis = {axis->output, axis->input, axis->filter, 1, 1, axis->filter - 1 - axis->pad};
  }
  const auto has_two_pixels = [](WindowAxis axis) { return axis.input == 2 && axis.output == 2 && axis.pad == 1; };
  std::vector<const Method *> methods;
  if (y.filter == 3 && x.filter == 3 && x.stride == 1)
    methods = {has_two_pixels(y) && has_two_pixels(x) ? &kTwoPixels : &kSmall, &kLarge};
  if (y.filter == 3 && x.filter == 3 && x.stride == 2) methods = {&kStrided};
  if (x.filter > 4 && x.filter <= StemRows::kMaxWidth && x.stride == 2 && window.in_channels <= StemRows::kMaxChannels)
    methods = {&kStem};
  // The choice is made for the full batch, so that a shorter one needs no other packed filters and gets the same bits.
  Window full = window;
  full.batch = window.full_batch;
  double best_cost =
      kMaxCostRatio * MatmulCost(TapsInside(y) * TapsInside(x) * full.batch * full.in_channels * full.out_channels);
  std::optional<Winograd> best;
  for (const Method *method : methods) {
    const Winograd layer(full, direction, *method);
    if (layer.patches_ < kMinPatches || layer.cost_ >= best_cost) continue;
    best_cost = layer.cost_;
    best = Winograd(window, direction, *method);
  }
  return best;
}

void Winograd::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  const size_t columns = window_.out_channels, taps = method_->taps;
  std::vector<float> stem(method_->is_stem() ? columns * taps * depth_ + kMaxLanes : 0);
  if (method_->is_stem()) {  // Its filters become [filter][pair of pixels][row][the pair's channels].
    const size_t pair = 2 * window_.in_channels, height = window_.y.filter,
                 length = window_.x.filter * window_.in_channels;
    for (size_t row = 0; row < columns * height; ++row) {
      for (size_t i = 0; i < length; ++i)
        stem[(row / height * taps + i / pair) * depth_ + row % height * pair + i % pair] = *filters++;
    }
    filters = stem.data();
  }
  const Arrays matrices{packed, MatrixStep(columns)};
  pool.ForEach(CeilDiv(columns, block_), MemoryCost(2.0 * PackedFloats()), [&](size_t block, Scratch &scratch) {
    const size_t left = block * block_, count = std::min(block_, columns - left);
    const Arrays target = matrices.From(left * depth_);
    const Arrays by_tap = matrices_ == points_ ? Arrays::In(scratch, Scratch::kRight, taps, depth_ * block_) : target;
    for (size_t tap = 0; tap < taps; ++tap) {
      // The backward pass reads the filters mirrored, and with their inputs as the outputs.
      const Matrix weights = forward_ ? Matrix{filters + tap * depth_, 1, taps * depth_}
                                      : Matrix{filters + (taps - 1 - tap) * columns, taps * columns, 1};
      Panels{by_tap[tap], depth_, count}.Pack(weights.At(0, left), 0, depth_);
    }
    for (size_t row = 0; matrices_ == points_ && row < method_->point_rows; ++row)
      method_->transform_filters(by_tap, Panels::Floats(depth_, count), row,
                                 {target[row * method_->point_columns], target.step});
  });
  for (size_t column = 0; column < columns; ++column) matrices[matrices_][column] = scales ? scales[column] : 1;
}

// Computes the output channels from `left` to `right`, for a band of patches from `first` on.
void Winograd::RunBand(size_t first, size_t left, size_t right, const float *from, float *packed,
                       const MatmulOutput &result, Scratch &scratch) const {
  const size_t count = std::min(band_, patches_ - first), stride = RoundUp(depth_, kLineFloats),
               side = method_->point_columns;
  const size_t down = CeilDiv(window_.y.output, method_->height), across = CeilDiv(window_.x.output, method_->width);
  // Each point has a matrix of inputs and one of outputs, with a row for each patch.
  const Arrays inputs = Arrays::In(scratch, Scratch::kImage, points_, band_ * stride);
  const Arrays outputs = Arrays::In(scratch, Scratch::kColumns, points_, band_ * block_);
  const Arrays matrices{packed, MatrixStep(window_.out_channels)};
  const std::vector<float> zeros(stride);
  std::vector<Corner> corners(count);
  for (size_t i = 0, patch = first; i < count; ++i, ++patch) {
    corners[i] = {patch / across / down, int(patch / across % down * method_->height),
                  int(patch % across * method_->width)};
    const float *image = from + corners[i].image * window_.input_pixels() * window_.in_channels;
    method_->transform_input(window_, corners[i], image, zeros.data(), inputs.From(i * stride));
  }
  for (; left < right; left += block_) {
    const size_t columns = std::min(block_, right - left);
    for (size_t point = 0; point < points_; point += side) {
      const Arrays row = matrices_ == points_ ? Arrays{matrices[point] + left * depth_, matrices.step}
                                              : Arrays::In(scratch, Scratch::kRight, side, depth_ * block_);
      if (matrices_ != points_)
        method_->transform_filters(matrices.From(left * depth_), Panels::Floats(depth_, columns), point / side, row);
      for (size_t i = 0; i < side; ++i)
        Multiply(inputs[point + i], stride, count, {row[i], depth_, columns}, 0, depth_, {outputs[point + i], block_});
    }
    for (size_t i = 0; i < count; ++i)
      method_->transform_output(window_, corners[i], outputs.From(i * block_), columns, matrices[matrices_] + left,
                                result.At(0, left));
  }
}

void Winograd::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                   float *to) const {
  const size_t columns = window_.out_channels, bands = CeilDiv(patches_, band_);
  const size_t width = ColumnsPerTask(columns, bands, pool.ThreadsFor(cost_)), parts = CeilDiv(columns, width);
  pool.ForEach(bands * parts, cost_, [&](size_t task, Scratch &scratch) {
    const size_t left = task % parts * width;
    RunBand(task / parts * band_, left, std::min(left + width, columns), from, packed, {to, columns, bias, clamp},
            scratch);
  });
}

}  // namespace bridge

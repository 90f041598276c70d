// The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3), with channels along the lanes of a vector.
#include "tuned/kernels/winograd.h"

#include <array>

#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// Transformed filters are 16/9 or 4 times as large as plain ones. This bounds the memory that a layer adds.
constexpr size_t kMaxPackedFloats = 1 << 20;
constexpr size_t kSquaresAtOnce = 24;

// The transforms evaluate polynomials at 0, ±1 and infinity for a side of 2, and at 0, ±kA, ±kB and infinity for a side
// of 4. These values round less than the usual 1 and 2.
constexpr float kA = 0.75f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

// Returns what each of a filter's three taps contributes to that point, along one axis.
std::array<double, 3> FilterWeights(int side, size_t point) {
  const auto finite = side == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, kA, -kA, kB, -kB};
  if (point == finite.size()) return {0, 0, 1};
  const double x = finite[point];
  double divisor = 1;
  for (double other : finite) divisor *= other == x ? 1 : x - other;
  return {1 / divisor, x / divisor, x * x / divisor};
}

// A row or a column of a square. ToPoints is the input transform of one, and ToPixels the output transform.
template <size_t kLength>
using Line = std::array<Vector, kLength>;

BRIDGE_INLINE Line<4> ToPoints(const Line<4> &x) { return {x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]}; }

BRIDGE_INLINE Line<6> ToPoints(const Line<6> &x) {
  const Vector even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
  const Vector even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
  return {even_a - kA2 * (x[2] - kB2 * x[0]),
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          x[5] - kB2 * x[3] - kA2 * odd_a};
}

BRIDGE_INLINE Line<2> ToPixels(const Line<4> &p) { return {p[0] + p[1] + p[2], p[1] - p[2] + p[3]}; }

BRIDGE_INLINE Line<4> ToPixels(const Line<6> &p) {
  const Vector even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
  return {p[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
          p[5] + kA * kA2 * odd_a + kB * kB2 * odd_b};
}

// Transforms the columns of a square and then its rows. It calls read(row, column) and write(row, column, vector).
template <size_t kFrom, size_t kTo, Line<kTo> kTransform(const Line<kFrom> &), class Read, class Write>
BRIDGE_INLINE void TransformSquare(Read read, Write write) {
  Line<kFrom> rows[kTo];
  for (size_t column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < kFrom; ++row) line[row] = read(row, column);
    const Line<kTo> transformed = kTransform(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < kTo; ++row) rows[row][column] = transformed[row];
  }
  for (size_t row = 0; row < kTo; ++row) {
    const Line<kTo> transformed = kTransform(rows[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < kTo; ++column) write(row, column, transformed[column]);
  }
}

// A matrix for each point, with a row of channels for each square. A spare cache line between two matrices keeps them
// out of each other's cache sets.
struct PointMatrices {
  PointMatrices(Scratch &scratch, Scratch::Use use, size_t points, size_t channels)
      : stride(RoundUp(channels, kLineFloats)),
        step(kSquaresAtOnce * stride + kLineFloats),
        data(scratch.Floats(use, points * step)) {}
  float *Row(size_t point, size_t square) const { return data + point * step + square * stride; }

  const size_t stride, step;  // The floats from one row to the next, and from one matrix to the next.
  float *const data;
};

// The top left pixel of the output square with that index.
struct Corner {
  Corner(const Window &window, int side, size_t square) {
    const size_t down = CeilDiv(window.y.output, side), across = CeilDiv(window.x.output, side);
    image = square / across / down;
    top = square / across % down * side;
    left = square % across * side;
  }

  size_t image;
  int top, left;
};

// Transforms one square of the input. Pixels in the padding read from `zeros`, and the points are written `step` apart.
template <int kSide>
void TransformInput(const Window &window, const float *from, Corner corner, const float *zeros, float *to,
                    size_t step) {
  constexpr int kInputSide = kSide + 2;
  const float *pixels[kInputSide][kInputSide];
  for (int row = 0; row < kInputSide; ++row) {
    for (int column = 0; column < kInputSide; ++column) {
      const int y = window.y.InputAt(corner.top, row), x = window.x.InputAt(corner.left, column);
      const bool inside = y >= 0 && y < window.y.input && x >= 0 && x < window.x.input;
      pixels[row][column] =
          inside ? from + ((corner.image * window.y.input + y) * window.x.input + x) * window.in_channels : zeros;
    }
  }
  for (size_t channel = 0, channels = window.in_channels; channel < channels; channel += kLanes) {
    TransformSquare<kInputSide, kInputSide, ToPoints>(
        [&](size_t row, size_t column) { return Load(pixels[row][column] + channel); },
        [&](size_t row, size_t column, Vector vector) {
          Store(to + (row * kInputSide + column) * step + channel, vector);
        });
  }
}

// Transforms one square's points back to pixels, adds the bias, clamps, and stores those that lie inside the output.
template <int kSide>
void TransformOutput(const Window &window, const float *from, size_t step, Corner corner, const MatmulOutput &result) {
  constexpr int kInputSide = kSide + 2;
  const ClampBounds bounds(result.clamp);
  const size_t height = window.y.output - corner.top, width = window.x.output - corner.left;
  const size_t channels = window.out_channels, row_floats = window.x.output * channels;
  float *to = result.data + (corner.image * window.y.output + corner.top) * row_floats + corner.left * channels;
  for (size_t channel = 0; channel < channels; channel += kLanes) {
    const Vector bias = result.bias ? Load(result.bias + channel) : Vector{};
    const size_t count = std::min(kLanes, channels - channel);
    TransformSquare<kInputSide, kSide, ToPixels>(
        [&](size_t row, size_t column) { return Load(from + (row * kInputSide + column) * step + channel); },
        [&](size_t row, size_t column, Vector vector) {
          if (row < height && column < width)
            StoreFirst(to + row * row_floats + column * channels + channel,
                       Clip(vector + bias, bounds.low, bounds.high), count);
        });
  }
}

// Counts the taps along an axis that a plain convolution computes, which leaves out those in the padding.
double TapsInside(const WindowAxis &axis) {
  double taps = 0;
  for (int tap = 0; tap < axis.filter; ++tap) taps += axis.ValidOutputs(tap).end - axis.ValidOutputs(tap).first;
  return taps;
}

}  // namespace

std::optional<Winograd> Winograd::For(const Window &window) {
  const auto is_supported = [](const WindowAxis &axis) {
    return axis.filter == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (window.groups != 1 || !is_supported(window.y) || !is_supported(window.x)) return std::nullopt;
  // The choice is made for the full batch, so that a shorter one needs no other packed filters and gets the same bits.
  Window full = window;
  full.batch = window.full_batch;
  const double plain = TapsInside(full.y) * TapsInside(full.x) * full.batch * full.in_channels * full.out_channels;
  constexpr double kMaxCostRatio = 0.8;  // A smaller gain is not worth the extra rounding.
  double best_cost = kMaxCostRatio * MatmulCost(plain);
  std::optional<Winograd> best;
  for (int side : {2, 4}) {
    const Winograd layer(full, side);
    if (layer.PackedFloats() > kMaxPackedFloats || layer.squares() < kSquaresAtOnce / 2 || layer.cost() >= best_cost)
      continue;
    best_cost = layer.cost();
    best = Winograd(window, side);
  }
  return best;
}

double Winograd::cost() const {
  const double rows = 1.0 * squares() * points();
  return MatmulCost(rows * window_.in_channels * window_.out_channels) +
         MemoryCost(rows * (window_.in_channels + window_.out_channels));
}

// For each point, the 3×3 taps are combined into a matrix of filters by channels, which is then packed for the matmul.
void Winograd::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  const size_t channels = window_.in_channels;
  pool.ForEach(points(), MemoryCost(4.0 * PackedFloats()), [&](size_t point, Scratch &scratch) {
    const auto down = FilterWeights(side_, point / (side_ + 2)), across = FilterWeights(side_, point % (side_ + 2));
    float *matrix = scratch.Floats(Scratch::kColumns, window_.out_channels * channels);
    for (size_t filter = 0; filter < window_.out_channels; ++filter) {
      const float *taps = filters + filter * 9 * channels;
      const double scale = scales ? scales[filter] : 1;
      for (size_t channel = 0; channel < channels; ++channel) {
        double sum = 0;
        for (size_t tap = 0; tap < 9; ++tap) sum += down[tap / 3] * across[tap % 3] * taps[tap * channels + channel];
        matrix[filter * channels + channel] = sum * scale;
      }
    }
    PanelsOf(packed, point).Pack({matrix, 1, channels}, 0, channels);
  });
}

template <int kSide>
void Winograd::RunSquares(size_t first, size_t count, const float *from, float *packed, const MatmulOutput &result,
                          Scratch &scratch) const {
  const PointMatrices inputs(scratch, Scratch::kImage, points(), window_.in_channels);
  const PointMatrices outputs(scratch, Scratch::kColumns, points(), window_.out_channels);
  float *zeros = scratch.Floats(Scratch::kLeft, inputs.stride);
  std::fill_n(zeros, inputs.stride, 0.f);
  for (size_t i = 0; i < count; ++i)
    TransformInput<kSide>(window_, from, {window_, kSide, first + i}, zeros, inputs.Row(0, i), inputs.step);
  for (size_t point = 0; point < points(); ++point) {
    Multiply(inputs.Row(point, 0), inputs.stride, count, PanelsOf(packed, point), 0, window_.in_channels,
             {outputs.Row(point, 0), outputs.stride});
  }
  for (size_t i = 0; i < count; ++i)
    TransformOutput<kSide>(window_, outputs.Row(0, i), outputs.step, {window_, kSide, first + i}, result);
}

void Winograd::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                   float *to) const {
  const auto run = side_ == 2 ? &Winograd::RunSquares<2> : &Winograd::RunSquares<4>;
  pool.ForEach(CeilDiv(squares(), kSquaresAtOnce), cost(), [&](size_t task, Scratch &scratch) {
    const size_t first = task * kSquaresAtOnce;
    (this->*run)(first, std::min(kSquaresAtOnce, squares() - first), from, packed, {to, 0, bias, clamp}, scratch);
  });
}

}  // namespace bridge

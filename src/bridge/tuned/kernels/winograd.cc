#include "tuned/kernels/winograd.h"

#include <array>

namespace bridge {
namespace {

// Transformed filters are 16/9 or 4 times the size of plain ones. This bounds what a layer adds to the memory.
constexpr size_t kMostFloats = 1 << 20;
constexpr size_t kSquaresAtOnce = 24;

// Polynomials are evaluated at 0, at ±1 or else at ±kA and ±kB, and at infinity. These two round less than 1 and 2.
constexpr float kA = 0.75f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

// The weights of a filter's three taps at one of those points.
std::array<double, 3> FilterWeights(int side, size_t point) {
  const auto finite = side == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, kA, -kA, kB, -kB};
  if (point == finite.size()) return {0, 0, 1};
  const double at = finite[point];
  double divisor = 1;
  for (double other : finite) divisor *= other == at ? 1 : at - other;
  return {1 / divisor, at / divisor, at * at / divisor};
}

template <size_t kLength>
using Line = std::array<Lanes, kLength>;

#define BRIDGE_INLINE inline __attribute__((always_inline))

BRIDGE_INLINE Line<4> ToPoints(const Line<4> &x) { return {x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]}; }

BRIDGE_INLINE Line<6> ToPoints(const Line<6> &x) {
  const Lanes even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
  const Lanes even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
  return {even_a - kA2 * (x[2] - kB2 * x[0]),
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          x[5] - kB2 * x[3] - kA2 * odd_a};
}

BRIDGE_INLINE Line<2> ToPixels(const Line<4> &p) { return {p[0] + p[1] + p[2], p[1] - p[2] + p[3]}; }

BRIDGE_INLINE Line<4> ToPixels(const Line<6> &p) {
  const Lanes even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
  return {p[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
          p[5] + kA * kA2 * odd_a + kB * kB2 * odd_b};
}

// Transforms the columns of a square and then its rows. Both read and write take a row and a column.
template <size_t kFrom, size_t kTo, Line<kTo> kTransform(const Line<kFrom> &), class Read, class Write>
BRIDGE_INLINE void TransformSquare(Read read, Write write) {
  Line<kFrom> rows[kTo];
  for (size_t column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < kFrom; ++row) line[row] = read(row, column);
    const Line<kTo> done = kTransform(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < kTo; ++row) rows[row][column] = done[row];
  }
  for (size_t row = 0; row < kTo; ++row) {
    const Line<kTo> done = kTransform(rows[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < kTo; ++column) write(row, column, done[column]);
  }
}

// A matrix for each point, with a row for each square. The spare line keeps them out of each other's cache sets.
struct PointMatrices {
  PointMatrices(Scratch &scratch, Scratch::Use use, size_t points, size_t channels)
      : stride(RoundUp(channels, 16)), step(kSquaresAtOnce * stride + 16), data(scratch.Floats(use, points * step)) {}
  float *Row(size_t point, size_t square) const { return data + point * step + square * stride; }

  const size_t stride, step;
  float *const data;
};

// Where a square of the output begins.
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

template <int kSide>
void ReadSquare(const Window &window, const float *from, Corner corner, const float *zeros, float *to, size_t step) {
  constexpr int kWide = kSide + 2;
  const float *pixels[kWide][kWide];
  for (int row = 0; row < kWide; ++row) {
    for (int column = 0; column < kWide; ++column) {
      const int y = window.y.InputAt(corner.top, row), x = window.x.InputAt(corner.left, column);
      const bool inside = y >= 0 && y < window.y.input && x >= 0 && x < window.x.input;
      pixels[row][column] =
          inside ? from + ((corner.image * window.y.input + y) * window.x.input + x) * window.inputs : zeros;
    }
  }
  for (size_t channel = 0, channels = window.inputs; channel < channels; channel += kLanes) {
    TransformSquare<kWide, kWide, ToPoints>(
        [&](size_t row, size_t column) { return Load(pixels[row][column] + channel); },
        [&](size_t row, size_t column, Lanes lanes) { Store(to + (row * kWide + column) * step + channel, lanes); });
  }
}

template <int kSide>
void WriteSquare(const Window &window, const float *from, size_t step, Corner corner, const Result &result) {
  constexpr int kWide = kSide + 2;
  const Bounds bounds(result.clamp);
  const size_t height = window.y.output - corner.top, width = window.x.output - corner.left;
  const size_t channels = window.outputs, pitch = window.x.output * channels;
  float *to = result.data + (corner.image * window.y.output + corner.top) * pitch + corner.left * channels;
  for (size_t channel = 0; channel < channels; channel += kLanes) {
    const Lanes bias = result.bias ? Load(result.bias + channel) : Lanes{};
    const int count = std::min<size_t>(kLanes, channels - channel);
    TransformSquare<kWide, kSide, ToPixels>(
        [&](size_t row, size_t column) { return Load(from + (row * kWide + column) * step + channel); },
        [&](size_t row, size_t column, Lanes lanes) {
          if (row < height && column < width)
            Store(to + row * pitch + column * channels + channel, bounds.Apply(lanes + bias), count);
        });
  }
}

// The taps along an axis that a plain convolution computes, which leaves the padding out.
double TapsInside(const Axis &axis) {
  double taps = 0;
  for (int tap = 0; tap < axis.filter; ++tap) taps += axis.Reach(tap).end - axis.Reach(tap).first;
  return taps;
}

}  // namespace

std::optional<Winograd> Winograd::For(const Window &window) {
  const auto suits = [](const Axis &axis) { return axis.filter == 3 && axis.stride == 1 && axis.dilation == 1; };
  if (window.groups != 1 || !suits(window.y) || !suits(window.x)) return std::nullopt;
  const double plain = TapsInside(window.y) * TapsInside(window.x) * window.batch * window.inputs * window.outputs;
  double least = 0.8 * ProductCost(plain);
  std::optional<Winograd> best;
  for (int side : {2, 4}) {
    const Winograd layer(window, side);
    if (layer.PackedFloats() > kMostFloats || layer.squares() < kSquaresAtOnce / 2 || layer.cost() >= least) continue;
    least = layer.cost();
    best = layer;
  }
  return best;
}

double Winograd::cost() const {
  const double rows = 1.0 * squares() * points();
  return ProductCost(rows * window_.inputs * window_.outputs) + MovingCost(rows * (window_.inputs + window_.outputs));
}

void Winograd::Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const {
  const size_t channels = window_.inputs;
  pool.Run(points(), MovingCost(4.0 * PackedFloats()), [&](size_t point, Scratch &scratch) {
    const auto down = FilterWeights(side_, point / (side_ + 2)), across = FilterWeights(side_, point % (side_ + 2));
    float *matrix = scratch.Floats(Scratch::kColumns, window_.outputs * channels);
    for (size_t filter = 0; filter < window_.outputs; ++filter) {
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
void Winograd::RunSquares(size_t first, size_t count, const float *from, float *packed, const Result &result,
                          Scratch &scratch) const {
  const PointMatrices inputs(scratch, Scratch::kImage, points(), window_.inputs);
  const PointMatrices outputs(scratch, Scratch::kColumns, points(), window_.outputs);
  float *zeros = scratch.Floats(Scratch::kLeft, inputs.stride);
  std::fill_n(zeros, inputs.stride, 0.f);
  for (size_t i = 0; i < count; ++i)
    ReadSquare<kSide>(window_, from, {window_, kSide, first + i}, zeros, inputs.Row(0, i), inputs.step);
  for (size_t point = 0; point < points(); ++point) {
    Multiply(inputs.Row(point, 0), inputs.stride, count, PanelsOf(packed, point), 0, window_.inputs,
             {outputs.Row(point, 0), outputs.stride}, scratch);
  }
  for (size_t i = 0; i < count; ++i)
    WriteSquare<kSide>(window_, outputs.Row(0, i), outputs.step, {window_, kSide, first + i}, result);
}

void Winograd::Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp,
                   float *to) const {
  const auto run = side_ == 2 ? &Winograd::RunSquares<2> : &Winograd::RunSquares<4>;
  pool.Run(CeilDiv(squares(), kSquaresAtOnce), cost(), [&](size_t task, Scratch &scratch) {
    const size_t first = task * kSquaresAtOnce;
    (this->*run)(first, std::min(kSquaresAtOnce, squares() - first), from, packed, {to, 0, bias, clamp}, scratch);
  });
}

}  // namespace bridge

// The loop for each opcode of a chain (see kernels/chain.h). Each loop processes one tile, and an element's result
// does not depend on its position in the tile.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/math.h"

namespace bridge::BRIDGE_ISA {
namespace {

BRIDGE_INLINE float *RowOf(TileOperand operand, size_t row) {
  return reinterpret_cast<float *>(operand.data + row * operand.stride);
}

template <Opcode kOpcode>
BRIDGE_INLINE Vector Compute(Vector a, Vector b, Vector c, float alpha, float beta) {
  constexpr float kSixth = 1.f / 6;
  const Vector zero = {};
  if constexpr (kOpcode == Opcode::kCopy) return a;
  if constexpr (kOpcode == Opcode::kNegative) return -a;
  if constexpr (kOpcode == Opcode::kAbsolute) return Abs(a);
  if constexpr (kOpcode == Opcode::kSquare) return a * a;
  if constexpr (kOpcode == Opcode::kSqrt) return Sqrt(a);
  if constexpr (kOpcode == Opcode::kExp) return Exp(a);
  if constexpr (kOpcode == Opcode::kErf) return Erf(a);
  if constexpr (kOpcode == Opcode::kClamp) return Clip(a, {alpha, beta});
  if constexpr (kOpcode == Opcode::kLeakyRelu) return a > 0 ? a : a * alpha;
  if constexpr (kOpcode == Opcode::kSigmoid) return Sigmoid(a);
  if constexpr (kOpcode == Opcode::kTanh) return Tanh(a);
  if constexpr (kOpcode == Opcode::kGelu) return a * NormalDistribution(a).cdf;
  if constexpr (kOpcode == Opcode::kHardSigmoid) return Clip(a + 3, kRelu6) * kSixth;
  if constexpr (kOpcode == Opcode::kHardSwish) return a * (Clip(a + 3, kRelu6) * kSixth);
  if constexpr (kOpcode == Opcode::kAdd) return a + b;
  if constexpr (kOpcode == Opcode::kSubtract) return a - b;
  if constexpr (kOpcode == Opcode::kMultiply) return a * b;
  if constexpr (kOpcode == Opcode::kDivide) return a / b;
  // `b != b` finds NaN, which a maximum and a minimum pass on from either operand.
  if constexpr (kOpcode == Opcode::kMaximum) return b != b ? b : AtLeast(a, b);
  if constexpr (kOpcode == Opcode::kMinimum) return b != b ? b : AtMost(a, b);
  if constexpr (kOpcode == Opcode::kGreater) return a > b ? Splat(1) : zero;
  if constexpr (kOpcode == Opcode::kGreaterEqual) return a >= b ? Splat(1) : zero;
  if constexpr (kOpcode == Opcode::kScaledMultiply) return a * b * alpha;
  if constexpr (kOpcode == Opcode::kClampGradient) return b > alpha ? (b <= beta ? a : zero) : zero;
  if constexpr (kOpcode == Opcode::kLeakyReluGradient) return b > 0 ? a : a * alpha;
  if constexpr (kOpcode == Opcode::kSigmoidGradient) return a * (b * (1 - b));
  if constexpr (kOpcode == Opcode::kTanhGradient) return a * (1 - b * b);
  if constexpr (kOpcode == Opcode::kHardSigmoidGradient) return Abs(b) > 3 ? zero : a * kSixth;
  if constexpr (kOpcode == Opcode::kHardSwishGradient)
    return b < -3 ? zero : (b > 3 ? a : a * (b * (2 * kSixth) + 0.5f));
  if constexpr (kOpcode == Opcode::kMultiplyAdd) return MultiplyAdd(a, b, c);
  if constexpr (kOpcode == Opcode::kSelect) return a != 0 ? b : c;
  if constexpr (kOpcode == Opcode::kGeluGradient) {
    const NormalDistribution normal(b);
    return a * (normal.cdf + b * normal.density);
  }
}

constexpr unsigned OperandCount(Opcode opcode) {
  if (opcode < Opcode::kAdd) return 1;
  return opcode < Opcode::kMultiplyAdd ? 2 : 3;
}

// Reads one row of an operand. A broadcast operand has one number for the row, and an unused one reads as zeros.
template <bool kUsed, bool kBroadcast>
struct Reader {
  BRIDGE_INLINE Reader(TileOperand operand, size_t row) : from(kUsed ? RowOf(operand, row) : nullptr) {
    if constexpr (kBroadcast) constant = Splat(*from);
  }
  BRIDGE_INLINE Vector Get(size_t vector) const { return kIsArray ? Load(from + vector * kLanes) : constant; }
  BRIDGE_INLINE void Skip(size_t vectors) { from = kIsArray ? Advanced(from, vectors * kLanes) : from; }

  static constexpr bool kIsArray = kUsed && !kBroadcast;
  const float *from;
  Vector constant = {};
};

// Bit n of kBroadcast says that operand n is broadcast. The main loop takes several vectors at once, to hide latency.
template <Opcode kOpcode, unsigned kBroadcast>
void Elementwise(const ChainTile &arguments) {
  constexpr size_t kVectors = kLanes == 4 && !IsCostly(kOpcode) ? 4 : 2, kStep = kVectors * kLanes;
  const ChainTile tile = arguments;
  for (size_t row = 0; row < tile.rows; ++row) {
    Reader<true, (kBroadcast & 1) != 0> a(tile.a, row);
    Reader<(OperandCount(kOpcode) > 1), (kBroadcast & 2) != 0> b(tile.b, row);
    Reader<(OperandCount(kOpcode) > 2), (kBroadcast & 4) != 0> c(tile.c, row);
    const auto compute = [&](size_t v) __attribute__((always_inline)) {
      return Compute<kOpcode>(a.Get(v), b.Get(v), c.Get(v), tile.alpha, tile.beta);
    };
    float *y = RowOf(tile.y, row);
    for (size_t column = 0; column < tile.width / kStep * kStep; column += kStep, y = Advanced(y, kStep)) {
      if constexpr (IsCostly(kOpcode)) {
        for (size_t line = 0; tile.next_tiles && line < kStep; line += kLineFloats) {
          for (int stream = 0; stream < kPrefetchStreams; ++stream)
            __builtin_prefetch(tile.next_tiles[stream] + (row * tile.width + column + line) * sizeof(float), 0, 2);
        }
      }
      Vector results[kVectors];
      UNROLLED_FOR (v, kVectors) results[v] = compute(v);
      UNROLLED_FOR (v, kVectors) Store(y + v * kLanes, results[v]);
      a.Skip(kVectors);
      b.Skip(kVectors);
      c.Skip(kVectors);
    }
    const size_t rest = tile.width % kStep;
#pragma GCC unroll 1
    for (size_t v = 0; v * kLanes < rest; ++v) StoreFirst(y + v * kLanes, compute(v), rest - v * kLanes);
  }
}

template <bool kBroadcast>
void FromBool(const ChainTile &arguments) {
  const ChainTile tile = arguments;
  for (size_t row = 0; row < tile.rows; ++row) {
    const char *__restrict from = tile.a.data + row * tile.a.stride;
    float *__restrict to = RowOf(tile.y, row);
    for (size_t column = 0; column < tile.width; ++column) to[column] = from[kBroadcast ? 0 : column] != 0;
  }
}

void ToBool(const ChainTile &arguments) {
  const ChainTile tile = arguments;
  for (size_t row = 0; row < tile.rows; ++row) {
    const float *__restrict from = RowOf(tile.a, row);
    char *__restrict to = tile.y.data + row * tile.y.stride;
    for (size_t column = 0; column < tile.width; ++column) to[column] = from[column] != 0;
  }
}

constexpr auto kPlus = [](Vector a, Vector b) { return a + b; };

// Reduces a row to one number. `start` fills the unused lanes, so it must not change the result.
template <class Combine>
BRIDGE_INLINE float ReduceRow(const float *x, size_t width, Vector start, Combine combine) {
  Vector even = start, odd = start;
  size_t column = 0;
  for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
    even = combine(even, Load(x + column));
    odd = combine(odd, Load(x + column + kLanes));
  }
  for (; column < width; column += kLanes) even = combine(even, FirstLanes(width - column) ? Load(x + column) : start);
  return ReduceLanes(combine(even, odd), combine);
}

void RowSum(const ChainTile &arguments) {
  const ChainTile tile = arguments;
  for (size_t row = 0; row < tile.rows; ++row)
    *RowOf(tile.y, row) = ReduceRow(RowOf(tile.a, row), tile.width, Vector{}, kPlus) / tile.alpha;
}

BRIDGE_INLINE SoftmaxTerms SoftmaxOf(const float *x, float *y, size_t width) {
  constexpr size_t kBlock = 512;  // Each block has a sum of its own, or a large vocabulary would lose its small terms.
  const size_t full_end = width / kLanes * kLanes, tail_lanes = width - full_end;
  const float largest = ReduceRow(x, width, Splat(*x), [](Vector a, Vector b) { return AtLeast(a, b); });
  // The unused lanes of the last vector get an exponent whose exponential is 0.
  const Vector tail =
      tail_lanes ? BoundedExp(FirstLanes(tail_lanes) ? Load(x + full_end) - largest : Splat(-100)) : Vector{};
  Vector sum = tail;
  for (size_t column = 0; column < full_end;) {
    Vector block_sum = {};
    for (const size_t end = Min(full_end, column + kBlock); column < end; column += kLanes) {
      const Vector power = BoundedExp(Load(x + column) - largest);
      block_sum += power;
      Store(y + column, power);
    }
    sum += block_sum;
  }
  const float total = ReduceLanes(sum, kPlus), scale = 1 / total;
  for (size_t column = 0; column < full_end; column += kLanes) Store(y + column, Load(y + column) * scale);
  if (tail_lanes) StoreFirst(y + full_end, tail * scale, tail_lanes);
  return {largest, total};
}

void Softmax(const ChainTile &arguments) {
  const ChainTile tile = arguments;
  for (size_t row = 0; row < tile.rows; ++row) SoftmaxOf(RowOf(tile.a, row), RowOf(tile.y, row), tile.width);
}

// Adds the sums of kVectors vectors of columns at a time, and then those of the rest. The result must be padded to
// whole vectors.
template <size_t kVectors = 4>
void ColumnSum(const ChainTile &arguments) {
  ChainTile tile = arguments;
  for (; tile.width > (kVectors - 1) * kLanes; tile.width -= kVectors * kLanes) {
    Vector sums[kVectors] = {};
    for (size_t row = 0; row < tile.rows; ++row) {
      UNROLLED_FOR (v, kVectors) sums[v] += Load(RowOf(tile.a, row) + v * kLanes);
    }
    float *y = RowOf(tile.y, 0);
    UNROLLED_FOR (v, kVectors) Store(y + v * kLanes, Load(y + v * kLanes) + sums[v]);
    if (tile.width <= kVectors * kLanes) return;
    tile.a.data += sizeof(sums);
    tile.y.data += sizeof(sums);
  }
  if constexpr (kVectors > 1) ColumnSum<kVectors - 1>(tile);
}

// Finds the instance of Elementwise for run-time arguments, by counting up through the opcodes and then the masks.
template <Opcode kOpcode = Opcode::kCopy, unsigned kBroadcast = 0>
TileLoop *ElementwiseFor(Opcode opcode, unsigned broadcast) {
  if constexpr (kOpcode == Opcode::kFromBool || kBroadcast >> OperandCount(kOpcode)) {
    return nullptr;
  } else if (opcode != kOpcode) {
    return ElementwiseFor<static_cast<Opcode>(static_cast<int>(kOpcode) + 1)>(opcode, broadcast);
  } else {
    return broadcast == kBroadcast ? Elementwise<kOpcode, kBroadcast>
                                   : ElementwiseFor<kOpcode, kBroadcast + 1>(opcode, broadcast);
  }
}

}  // namespace

SoftmaxTerms SoftmaxRow(const float *x, float *y, size_t width) { return SoftmaxOf(x, y, width); }

TileLoop *LoopFor(Opcode opcode, unsigned broadcast) {
  if (opcode == Opcode::kFromBool) return broadcast ? FromBool<true> : FromBool<false>;
  if (opcode == Opcode::kToBool) return ToBool;
  if (opcode == Opcode::kSoftmax) return Softmax;
  if (opcode == Opcode::kRowSum) return RowSum;
  return opcode == Opcode::kColumnSum ? ColumnSum<> : ElementwiseFor(opcode, broadcast);
}

}  // namespace bridge::BRIDGE_ISA

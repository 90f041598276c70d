// The loop of each instruction of a chain. An element's result does not depend on its place in a tile.
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_LANES {
namespace {

BRIDGE_INLINE float *RowOf(Rows rows, size_t row) { return reinterpret_cast<float *>(rows.data + row * rows.step); }

template <Code kCode>
BRIDGE_INLINE Vector Compute(Vector a, Vector b, Vector c, float first, float second) {
  constexpr float kSixth = 1.f / 6;
  const Vector zero = {};
  if constexpr (kCode == Code::kCopy) return a;
  if constexpr (kCode == Code::kNegative) return -a;
  if constexpr (kCode == Code::kAbsolute) return Absolute(a);
  if constexpr (kCode == Code::kSquare) return a * a;
  if constexpr (kCode == Code::kSqrt) return Root(a);
  if constexpr (kCode == Code::kExp) return Exp(a);
  if constexpr (kCode == Code::kErf) return Erf(a);
  if constexpr (kCode == Code::kClamp) return Between(a, first, second);
  if constexpr (kCode == Code::kLeaky) return a > 0 ? a : a * first;
  if constexpr (kCode == Code::kSigmoid) return Sigmoid(a);
  if constexpr (kCode == Code::kTanh) return Tanh(a);
  if constexpr (kCode == Code::kGelu) return a * Normal(a).below;
  if constexpr (kCode == Code::kHardSigmoid) return Between(a + 3, 0, 6) * kSixth;
  if constexpr (kCode == Code::kHardSwish) return a * (Between(a + 3, 0, 6) * kSixth);
  if constexpr (kCode == Code::kAdd) return a + b;
  if constexpr (kCode == Code::kSubtract) return a - b;
  if constexpr (kCode == Code::kMultiply) return a * b;
  if constexpr (kCode == Code::kDivide) return a / b;
  if constexpr (kCode == Code::kMaximum) return b != b ? b : AtLeast(a, b);
  if constexpr (kCode == Code::kMinimum) return b != b ? b : AtMost(a, b);
  if constexpr (kCode == Code::kGreater) return a > b ? All(1) : zero;
  if constexpr (kCode == Code::kGreaterEqual) return a >= b ? All(1) : zero;
  if constexpr (kCode == Code::kScaledProduct) return a * b * first;
  if constexpr (kCode == Code::kClampGradient) return b > first ? (b <= second ? a : zero) : zero;
  if constexpr (kCode == Code::kLeakyGradient) return b > 0 ? a : a * first;
  if constexpr (kCode == Code::kSigmoidGradient) return a * (b * (1 - b));
  if constexpr (kCode == Code::kTanhGradient) return a * (1 - b * b);
  if constexpr (kCode == Code::kHardSigmoidGradient) return Absolute(b) > 3 ? zero : a * kSixth;
  if constexpr (kCode == Code::kHardSwishGradient) return b < -3 ? zero : b > 3 ? a : a * (b * (2 * kSixth) + 0.5f);
  if constexpr (kCode == Code::kMultiplyAdd) return Fused(a, b, c);
  if constexpr (kCode == Code::kSelect) return a != 0 ? b : c;
  if constexpr (kCode == Code::kGeluGradient) {
    const Normal normal(b);
    return a * (normal.below + b * normal.density);
  }
}

constexpr unsigned OperandsOf(Code code) { return code < Code::kAdd ? 1 : code < Code::kMultiplyAdd ? 2 : 3; }

template <bool kUsed, bool kRepeated>
struct Reader {
  BRIDGE_INLINE Reader(Rows rows, size_t row) : from(kUsed ? RowOf(rows, row) : nullptr) {
    if constexpr (kRepeated) number = All(*from);
  }
  BRIDGE_INLINE Vector operator[](size_t at) const { return kUsed && !kRepeated ? Get(from + at) : number; }

  const float *from;
  Vector number = {};
};

template <Code kCode, unsigned kRepeated>
void Pointwise(const Tile &given) {
  const Tile tile = given;
  const size_t whole = tile.width / kWidth * kWidth;
  for (size_t row = 0; row < tile.rows; ++row) {
    const Reader<true, (kRepeated & 1) != 0> a(tile.a, row);
    const Reader<(OperandsOf(kCode) > 1), (kRepeated & 2) != 0> b(tile.b, row);
    const Reader<(OperandsOf(kCode) > 2), (kRepeated & 4) != 0> c(tile.c, row);
    float *y = RowOf(tile.y, row);
    size_t at = 0;
    for (; at + 2 * kWidth <= whole; at += 2 * kWidth) {
      if constexpr (IsCostly(kCode)) {
        for (size_t line = 0; tile.ahead && line < 2 * sizeof(Vector); line += 64) {
          for (int place = 0; place < 3; ++place)
            __builtin_prefetch(tile.ahead[place] + (row * tile.width + at) * sizeof(float) + line, 0, 2);
        }
      }
      const Vector one = Compute<kCode>(a[at], b[at], c[at], tile.first, tile.second);
      const Vector two = Compute<kCode>(a[at + kWidth], b[at + kWidth], c[at + kWidth], tile.first, tile.second);
      Put(y + at, one);
      Put(y + at + kWidth, two);
    }
    for (; at < tile.width; at += kWidth) {
      const Vector result = Compute<kCode>(a[at], b[at], c[at], tile.first, tile.second);
      at < whole ? Put(y + at, result) : Put(y + at, result, tile.width - at);
    }
  }
}

template <bool kRepeated>
void FromBytes(const Tile &given) {
  const Tile tile = given;
  for (size_t row = 0; row < tile.rows; ++row) {
    const char *__restrict from = tile.a.data + row * tile.a.step;
    float *__restrict to = RowOf(tile.y, row);
    for (size_t at = 0; at < tile.width; ++at) to[at] = from[kRepeated ? 0 : at] != 0;
  }
}

void ToBytes(const Tile &given) {
  const Tile tile = given;
  for (size_t row = 0; row < tile.rows; ++row) {
    const float *__restrict from = RowOf(tile.a, row);
    char *__restrict to = tile.y.data + row * tile.y.step;
    for (size_t at = 0; at < tile.width; ++at) to[at] = from[at] != 0;
  }
}

template <class Join>
BRIDGE_INLINE float Reduced(const float *x, size_t width, Vector start, Join join) {
  Vector even = start, odd = start;
  size_t at = 0;
  for (; at + 2 * kWidth <= width; at += 2 * kWidth) {
    even = join(even, Get(x + at));
    odd = join(odd, Get(x + at + kWidth));
  }
  for (; at < width; at += kWidth) even = join(even, Before(width - at) ? Get(x + at) : start);
  return Across(join(even, odd), join);
}

BRIDGE_INLINE float Sum(const float *x, size_t width) {
  return Reduced(x, width, Vector{}, [](Vector a, Vector b) { return a + b; });
}

void RowSum(const Tile &given) {
  const Tile tile = given;
  for (size_t row = 0; row < tile.rows; ++row) *RowOf(tile.y, row) = Sum(RowOf(tile.a, row), tile.width) / tile.first;
}

void Softmax(const Tile &given) {
  const Tile tile = given;
  const size_t whole = tile.width / kWidth * kWidth, rest = tile.width - whole;
  for (size_t row = 0; row < tile.rows; ++row) {
    const float *x = RowOf(tile.a, row);
    const float largest = Reduced(x, tile.width, All(*x), [](Vector a, Vector b) { return AtLeast(a, b); });
    float *y = RowOf(tile.y, row);
    const Vector last = rest ? SmallExp(Before(rest) ? Get(x + whole) - largest : All(-100)) : Vector{};
    Vector sum = last;
    for (size_t at = 0; at < whole; at += kWidth) {
      const Vector power = SmallExp(Get(x + at) - largest);
      sum += power;
      Put(y + at, power);
    }
    const float scale = 1 / Across(sum, [](Vector a, Vector b) { return a + b; });
    for (size_t at = 0; at < whole; at += kWidth) Put(y + at, Get(y + at) * scale);
    if (rest) Put(y + whole, last * scale, rest);
  }
}

// The result has whole vectors.
void ColumnSum(const Tile &given) {
  const Tile tile = given;
  float *y = RowOf(tile.y, 0);
  for (size_t at = 0; at < tile.width; at += kWidth) {
    Vector sum = {};
    for (size_t row = 0; row < tile.rows; ++row) sum += Get(RowOf(tile.a, row) + at);
    Put(y + at, Get(y + at) + sum);
  }
}

template <Code kCode = Code::kCopy, unsigned kRepeated = 0>
Loop *PointwiseFor(Code code, unsigned repeated) {
  if constexpr (kCode == Code::kFromBytes || kRepeated >> OperandsOf(kCode)) {
    return nullptr;
  } else if (code != kCode) {
    return PointwiseFor<static_cast<Code>(static_cast<int>(kCode) + 1)>(code, repeated);
  } else {
    return repeated == kRepeated ? Pointwise<kCode, kRepeated> : PointwiseFor<kCode, kRepeated + 1>(code, repeated);
  }
}

}  // namespace

Loop *LoopFor(Code code, unsigned repeated) {
  switch (code) {
    case Code::kFromBytes:
      return repeated ? FromBytes<true> : FromBytes<false>;
    case Code::kToBytes:
      return ToBytes;
    case Code::kSoftmax:
      return Softmax;
    case Code::kRowSum:
      return RowSum;
    case Code::kColumnSum:
      return ColumnSum;
    default:
      return PointwiseFor(code, repeated);
  }
}

}  // namespace bridge::BRIDGE_LANES

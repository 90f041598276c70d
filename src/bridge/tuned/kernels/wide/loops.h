// The loops that gain from the widest vectors. On x86-64 this folder is compiled twice, once for AVX-512.
//
// The linker keeps one copy of what both builds define, so all else in the folder has to be local to its file.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tuned/simd/prefetcher.h"

namespace bridge {

// What an instruction computes from its operands a, b and c, and its numbers `first` and `second`.
enum class Code : unsigned char {
  kCopy,
  kNegative,
  kAbsolute,
  kSquare,
  kSqrt,
  kExp,
  kErf,
  kClamp,  // Between the numbers.
  kLeaky,  // `first` is the slope.
  kSigmoid,
  kTanh,
  kGelu,
  kHardSigmoid,
  kHardSwish,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kGreater,  // A truth is 1 or 0.
  kGreaterEqual,
  kScaledProduct,  // Times `first`.
  kClampGradient,  // Of each gradient, a is dy. b is the output for sigmoid and tanh, and otherwise the input.
  kLeakyGradient,
  kSigmoidGradient,
  kTanhGradient,
  kGeluGradient,
  kHardSigmoidGradient,
  kHardSwishGradient,
  kMultiplyAdd,
  kSelect,
  kFromBytes,
  kToBytes,
  kSoftmax,    // Along each row.
  kRowSum,     // Divided by `first`.
  kColumnSum,  // Added to the result's one row.
};

constexpr bool IsCostly(Code code) {
  return code == Code::kExp || code == Code::kErf || code == Code::kSigmoid || code == Code::kTanh ||
         code == Code::kGelu || code == Code::kGeluGradient || code == Code::kSoftmax;
}

struct Rows {
  char *data;
  size_t step;  // In bytes.
};

struct Tile {
  Rows y, a, b, c;
  size_t rows, width;
  float first, second;
  const char *const *ahead;  // Three places to fetch from while a costly loop computes, or null.
};

using Loop = void(const Tile &);

// A tap of a depthwise filter, and the pixel that it meets.
struct Pair {
  const float *image, *filter;
};

// Evenly spaced pixels of a depthwise convolution's result, which have the same taps.
struct Pixels {
  const Pair *begin, *end;
  size_t count, channels, source_step, target_step;
  const float *bias;
  float low, high;
  float *target;
};

// The pixels that one tap of a depthwise filter pairs. Their products are added to `total`, which has whole vectors.
struct Pairing {
  const float *dy, *x;
  size_t rows, columns, channels, dy_row, x_row, x_step;
  float *total;
};

// SplitMix64. Its n-th number needs no earlier one.
static inline uint64_t SplitMix64(uint64_t stream, uint64_t n) {
  uint64_t bits = stream + (n + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// An element is kept if the upper half of its draw is at most `largest_kept`.
struct Dropping {
  uint64_t stream;
  uint32_t largest_kept;
  float scale;
  const float *x;
  float *y, *mask;
  size_t count;
};

// Rows of int8 numbers, each times the scale of its row or of its column.
struct Decoding {
  const int8_t *codes;
  const float *scales;
  bool by_row;
  size_t rows, columns, source_step, target_step;
  float *target;
};

constexpr size_t kMostWordDepth = 768;

// A row of numbers that is to be rounded to whole multiples of a unit.
struct Rounding {
  const float *x, *scales;  // Those may be null.
  size_t count;
  const float *later;  // A row to fetch meanwhile.
  int32_t *words;      // Two bytes for each number, up to a multiple of 16 numbers.
};

struct Rounded {
  float unit;      // 0 if a number is NaN or huge.
  int32_t paired;  // The sum of the products of its words, two by two.
};

// The product of rounded rows with at most 64 columns of int8 codes.
struct WordProduct {
  const int32_t *words;
  const Rounded *rounded;
  const int8_t *codes;
  const float *scales, *bias;  // For each column, or null.
  bool turned, add;
  size_t rows, depth, columns, codes_step, target_step;
  float low, high;
  int32_t *panel;  // Room for the codes, at two bytes each, and 32 rows more.
  float *target;
};

#define BRIDGE_WIDE_LOOPS                                                    \
  /* Bit n of `repeated` says that operand n has one number for each row. */ \
  Loop *LoopFor(Code code, unsigned repeated);                               \
  void Convolve(const Pixels &pixels);                                       \
  void Decode(const Decoding &decoding);                                     \
  Rounded Round(const Rounding &rounding);                                   \
  void MultiplyWords(const WordProduct &product, Lookahead &ahead);          \
  void ApplyDropout(const Dropping &dropping);                               \
  void Correlate(const Pairing &pairing);

namespace lanes8 {
BRIDGE_WIDE_LOOPS
}
namespace lanes16 {
BRIDGE_WIDE_LOOPS
}

extern const bool avx512, adds_faster;  // The second says that whole numbers are added faster than multiplied.

#if defined(__x86_64__)
#define BRIDGE_WIDEST(name) (avx512 ? lanes16::name : lanes8::name)
#else
#define BRIDGE_WIDEST(name) lanes8::name
#endif

}  // namespace bridge

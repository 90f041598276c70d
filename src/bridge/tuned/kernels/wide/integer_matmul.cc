// The inner loops of a matmul with int8 weights, in integer arithmetic. kernels/int8_matmul.cc calls them.
//
// QuantizeRow rounds a row of the float operand to 16-bit integers with one scale. MultiplyIntegers packs a panel of
// the weights, multiplies tile by tile with exact 32-bit sums, and scales those back to floats.
//
// The CPU's dot instructions work on 32-bit *words*, which hold several *digits*: two int16 on x86-64, and four int8 on
// Arm. On Arm a 16-bit row is therefore stored as two *planes*, first its high bytes and then its low bytes.
#include <utility>

#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_ISA {
namespace {

// A tile's sums fill the registers. kWordsAtOnce is how many words of a row one pass of a tile's loop may read.
#if defined(__AVX512F__)
constexpr size_t kTileRows = 6, kTileVectors = 4, kWordsAtOnce = 2;
#elif defined(__x86_64__)
constexpr size_t kTileRows = 6, kTileVectors = 2, kWordsAtOnce = 1;
#else
constexpr size_t kTileRows = 3, kTileVectors = 4, kWordsAtOnce = 1;
#endif

#if defined(__x86_64__)
using Digit = int16_t;
#define BRIDGE_DOT_TARGET
#else
using Digit = int8_t;
#define BRIDGE_DOT_TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
constexpr size_t kDigitBits = 8 * sizeof(Digit), kDigitsPerWord = 32 / kDigitBits, kPlanes = 16 / kDigitBits;
constexpr size_t kTileColumns = kTileVectors * kLanes;
using DigitVector = Digit __attribute__((vector_size(kLanes * sizeof(Digit)), aligned(1), may_alias));
typedef IntVector WordVector __attribute__((may_alias));

// The largest magnitude of a quantized input. It leaves room for the carried rounding error, so that kMaxIntegerDepth
// products with any int8 weights fit 32 bits.
constexpr float kMaxQuantized = (1 << 24) / kMaxIntegerDepth - 2;

// LoadWord loads one word of a row for Dot. Dot multiplies its digits with those in each lane of `b`, and adds the
// products to `sum`. They use assembly because GCC runs out of registers with intrinsics, or if it may reorder them.
#if defined(__x86_64__)
BRIDGE_INLINE IntVector LoadWord(const int32_t *word) { return *word + IntVector{}; }

BRIDGE_INLINE void Dot(IntVector &sum, IntVector a, IntVector b) {
#if defined(__AVX512F__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  IntVector both;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(both) : "x"(a), "x"(b));
#endif
}
#else
BRIDGE_INLINE IntVector LoadWord(const int32_t *word) {
  IntVector first;
  asm volatile("ldr %s0, %1" : "=w"(first) : "m"(*word));
  return first;
}

BRIDGE_DOT_TARGET BRIDGE_INLINE void Dot(IntVector &sum, IntVector a, IntVector b) {
  asm volatile("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(a), "w"(b));
}
#endif

// Loads a vector of words from consecutive weights.
BRIDGE_INLINE IntVector LoadWords(const int8_t *weights) {
#if defined(__AVX512F__)
  return IntVector(_mm512_maskz_cvtepi8_epi16(-1, _mm256_loadu_si256(reinterpret_cast<const __m256i *>(weights))));
#elif defined(__x86_64__)
  return IntVector(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i *>(weights))));
#else
  return IntVector(vld1q_s8(weights));
#endif
}

// Loads kLanes int8 values, and extends each to 32 bits.
BRIDGE_INLINE IntVector LoadInt8(const int8_t *from) {
#if defined(__AVX512F__)
  return IntVector(_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(reinterpret_cast<const __m128i *>(from))));
#elif defined(__x86_64__)
  return IntVector(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(from))));
#else
  return IntVector(vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(from)))));
#endif
}

// These give the words that one plane of a row takes in memory, and how many of them a tile reads.
constexpr size_t WordsStored(size_t depth) { return (depth + kMaxLanes - 1) / kMaxLanes * kMaxLanes / kDigitsPerWord; }
constexpr size_t kDigitsAtOnce = kWordsAtOnce * kDigitsPerWord;
constexpr size_t WordsRead(size_t depth) { return (depth + kDigitsAtOnce - 1) / kDigitsAtOnce * kWordsAtOnce; }
static_assert(kLanes % kDigitsAtOnce == 0, "A tile would read past the zeros that pad QuantizeRow's last vector.");

// Packs kTileColumns columns of the weights, from `left` on, so that their words for one depth lie side by side.
// Past the matrix's edges it packs arbitrary weights, which are multiplied by zeros or whose results are not stored.
void PackPanel(const IntegerMatmulArgs &args, size_t left) {
  const size_t words = WordsRead(args.depth);
  WordVector *panel = reinterpret_cast<WordVector *>(args.panel);
  if (!args.transposed) {
    for (size_t word = 0; word < words; ++word) {
      for (size_t v = 0; v < kTileVectors; ++v) {
        IntVector packed = {};
        for (size_t digit = 0; digit < kDigitsPerWord; ++digit) {
          const size_t row = Min(word * kDigitsPerWord + digit, args.depth - 1);
          const IntVector weights = LoadInt8(args.weights + row * args.weights_stride + left + v * kLanes);
          packed |= (weights & ((1 << kDigitBits) - 1)) << static_cast<int>(digit * kDigitBits);
        }
        panel[word * kTileVectors + v] = packed;
      }
    }
    return;
  }
  for (size_t v = 0; v < kTileVectors; ++v) {
    for (size_t word = 0; word < words; word += kLanes) {
      IntVector block[kLanes];
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const size_t column = Min(left + v * kLanes + lane, args.columns - 1);
        block[lane] = LoadWords(args.weights + column * args.weights_stride + word * kDigitsPerWord);
      }
      Transpose(block);
      for (size_t lane = 0; lane < kLanes; ++lane) panel[(word + lane) * kTileVectors + v] = block[lane];
    }
  }
}

using TileRow = IntVector[kTileVectors];
// Intermediate sums may overflow, which is defined only for unsigned integers.
using WrappingVector = unsigned __attribute__((vector_size(sizeof(Vector))));

// Multiplies kHeight quantized rows with a panel. With two planes, a total is 256 * high + low.
template <size_t kHeight>
BRIDGE_DOT_TARGET void PlainTile(const int32_t *a, size_t plane_words, size_t words, const WordVector *b,
                                 TileRow *totals) {
  TileRow sums[kHeight * kPlanes] = {};
  const int32_t *end = a + words;
  do {
    UNROLLED_FOR (row, kHeight * kPlanes) {
      const IntVector word = LoadWord(a + row * plane_words);
      UNROLLED_FOR (v, kTileVectors) Dot(sums[row][v], word, b[v]);
    }
    b += kTileVectors;
  } while (++a < end);
  UNROLLED_FOR (row, kHeight) {
    UNROLLED_FOR (v, kTileVectors)
      totals[row][v] = kPlanes == 1 ? sums[row][v]
                                    : IntVector(WrappingVector(sums[row * kPlanes][v]) * 256 +
                                                WrappingVector(sums[(row + 1) * kPlanes - 1][v]));
  }
}

#if defined(__AVX512F__)
// AMD's cores add on four pipes and multiply on two. There, most of a tile's vectors use Winograd's inner product:
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
// The last two terms are computed once for each row and each column. That gives the same bits in 0.7 of the time.
constexpr size_t kPairedRows = 5, kPairedVectors = 3;

// Returns a row's term: the sum of a0 a1 over all its pairs of words.
int32_t PairSum(const int32_t *words, size_t count) {
  IntVector sum = {};
  for (size_t word = 0; word < count; word += kLanes) {
    const __m512i pairs = _mm512_maskz_loadu_epi32(word + kLanes <= count ? 0xffff : 0xff, words + word);
    Dot(sum, IntVector(pairs), IntVector(_mm512_maskz_srli_epi64(-1, pairs, 32)));
  }
  return ReduceLanes(WrappingVector(sum), [](WrappingVector a, WrappingVector b) { return a + b; });
}

template <size_t kHeight>
void PairedTile(const int32_t *a, size_t plane_words, size_t words, const WordVector *b, TileRow *totals) {
  TileRow sums[kHeight] = {};
  const int32_t *end = a + words;
  do {
    UNROLLED_FOR (row, kHeight) {
      const IntVector a0 = LoadWord(a + row * plane_words), a1 = LoadWord(a + row * plane_words + 1);
      UNROLLED_FOR (v, kTileVectors) {
        if (v < kPairedVectors) {
          IntVector one, two;
          asm volatile("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
                       : "+v"(sums[row][v]), "=&v"(one), "=&v"(two)
                       : "v"(a0), "v"(a1), "v"(b[v]), "v"(b[kTileVectors + v]));
        } else {
          Dot(sums[row][v], a0, b[v]);
          Dot(sums[row][v], a1, b[kTileVectors + v]);
        }
      }
    }
    b += 2 * kTileVectors;
  } while ((a += 2) < end);
  UNROLLED_FOR (row, kHeight) {
    UNROLLED_FOR (v, kTileVectors) totals[row][v] = sums[row][v];
  }
}

// The method for MultiplyPanel that uses Winograd's inner product. Correct subtracts the row's and the columns' terms.
struct PairedTiles {
  static constexpr size_t kHeight = kPairedRows;

  explicit PairedTiles(const IntegerMatmulArgs &args) {
    const WordVector *b = reinterpret_cast<const WordVector *>(args.panel);
    for (size_t word = 0; word < WordsRead(args.depth); word += 2, b += 2 * kTileVectors) {
      for (size_t v = 0; v < kPairedVectors; ++v) Dot(column_terms[v], b[v], b[kTileVectors + v]);
    }
  }

  template <size_t kRowsUsed>
  static constexpr auto kTile = PairedTile<kRowsUsed>;

  BRIDGE_INLINE void Correct(TileRow &row, int32_t pair_sum) const {
    for (size_t v = 0; v < kPairedVectors; ++v)
      row[v] = IntVector(WrappingVector(row[v]) - WrappingVector(column_terms[v]) - static_cast<unsigned>(pair_sum));
  }

  IntVector column_terms[kPairedVectors] = {};
};
#endif

// The method for MultiplyPanel that uses ordinary dot products, which need no correction.
struct PlainTiles {
  static constexpr size_t kHeight = kTileRows;
  explicit PlainTiles(const IntegerMatmulArgs &) {}
  template <size_t kRowsUsed>
  static constexpr auto kTile = PlainTile<kRowsUsed>;
  BRIDGE_INLINE void Correct(TileRow &, int32_t) const {}
};

// Scales a tile's totals to floats, adds the bias or the earlier result, clamps and stores them.
template <bool kFullWidth>
BRIDGE_INLINE void StoreTile(const IntegerMatmulArgs &args, size_t top, size_t height, size_t left,
                             const TileRow *totals) {
  Vector scales[kTileVectors], biases[kTileVectors];
  for (size_t v = 0; v < kTileVectors; ++v) {
    const size_t column = kFullWidth ? left + v * kLanes : Min(left + v * kLanes, args.columns);
    scales[v] = args.scales ? Load(args.scales + column) : Splat(1);
    biases[v] = args.result.bias ? Load(args.result.bias + column) : Vector{};
  }
  for (size_t row = 0; row < height; ++row) {
    const float row_scale = args.row_info[top + row].scale;
    float *y = args.result.data + (top + row) * args.result.stride + left;
#pragma GCC unroll 4
    for (size_t v = 0; v < kTileVectors; ++v, y += kLanes) {
      const size_t column = left + v * kLanes;
      if (!kFullWidth && column >= args.columns) break;
      Vector result = __builtin_convertvector(totals[row][v], Vector) * row_scale;
      result = MultiplyAdd(result, scales[v], args.result.accumulate ? Load(y) : biases[v]);
      StoreFirst(y, Clip(result, args.result.clamp), kFullWidth ? kLanes : args.columns - column);
    }
  }
}

// Prefetches the rows of the next block that are due while the results from `first` to `end` are computed.
BRIDGE_INLINE void PrefetchNext(const IntegerMatmulArgs &args, size_t first, size_t end) {
  constexpr size_t kLineBytes = kLineFloats * sizeof(float);
  const WeightBlock &next = args.next;
  const size_t results = args.rows * ((args.columns + kTileColumns - 1) / kTileColumns * kTileColumns);
  for (size_t row = first * next.rows / results; next.length && row < end * next.rows / results; ++row) {
    // A row need not be aligned, so its last byte may lie in one more line.
    for (size_t byte = 0; byte < next.length + kLineBytes - 1; byte += kLineBytes)
      __builtin_prefetch(next.data + row * args.weights_stride + Min(byte, next.length - 1), 0, /*locality=*/2);
  }
}

// Multiplies all rows with the packed panel. kTiles has a tile function for each height, from 1 up.
template <class Method, size_t... kIndex>
void MultiplyPanel(const IntegerMatmulArgs args, size_t left, std::index_sequence<kIndex...>) {
  constexpr decltype(&PlainTile<1>) kTiles[] = {Method::template kTile<kIndex + 1>...};
  const Method method(args);
  const size_t plane_words = WordsStored(args.depth), words = WordsRead(args.depth);
  for (size_t top = 0; top < args.rows; top += Method::kHeight) {
    const size_t height = Min(Method::kHeight, args.rows - top);
    const size_t done = left * args.rows + top * kTileColumns;
    PrefetchNext(args, done, done + height * kTileColumns);
    for (size_t row = top; row < top + height; ++row) {
      for (size_t column = left; column < left + kTileColumns; column += kLineFloats)
        __builtin_prefetch(args.result.data + row * args.result.stride + column, 1);
    }
    TileRow totals[Method::kHeight];
    kTiles[height - 1](args.words + top * kPlanes * plane_words, plane_words, words,
                       reinterpret_cast<const WordVector *>(args.panel), totals);
    for (size_t row = 0; row < height; ++row) method.Correct(totals[row], args.row_info[top + row].pair_sum);
    if (left + kTileColumns <= args.columns) {
      StoreTile<true>(args, top, height, left, totals);
    } else {
      StoreTile<false>(args, top, height, left, totals);
    }
  }
}

}  // namespace

QuantizedRow QuantizeRow(const QuantizeRowArgs &arguments) {
  constexpr float kMaxMagnitude = 1e25f, kMinMagnitude = 1e-30f;
  const QuantizeRowArgs args = arguments;

  // Find the largest magnitude. Magnitudes are compared by their bits, among which NaN is the largest.
  Vector numbers[kMaxIntegerDepth / kLanes];
  IntVector magnitudes = {};
  for (size_t i = 0; i < args.count; i += kLanes) {
    if (i % kLineFloats == 0) __builtin_prefetch(args.prefetch + i);
    Vector x = args.scales ? Load(args.x + i) * Load(args.scales + i) : Load(args.x + i);
    if (i + kLanes > args.count) x = FirstLanes(args.count - i) ? x : Vector{};
    numbers[i / kLanes] = x;
    const IntVector magnitude = IntVector(Abs(x));
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const float largest =
      ReduceLanes(Vector(magnitudes), [](Vector a, Vector b) { return IntVector(a) > IntVector(b) ? a : b; });
  if (!(largest < kMaxMagnitude)) return {};
  const float scale = (largest > kMinMagnitude ? largest : kMinMagnitude) / kMaxQuantized;
  const float inverse = 1 / scale;

  // Round with error feedback: each lane sums its rounding errors, and carries whole units of that sum into later
  // numbers. So many small numbers of one sign, such as the tail of a softmax, are not lost.
  const size_t plane_digits = WordsStored(args.count) * kDigitsPerWord;
  Digit *digits = reinterpret_cast<Digit *>(args.words);
  constexpr float kRounder = 0x1.8p23f;  // Adding it to a float leaves the nearest integer in the low bits.
  Vector error = {};
  IntVector carried = IntVector(Splat(kRounder));
  for (size_t i = 0; i < args.count; i += kLanes) {
    const Vector x = numbers[i / kLanes];
    const Vector nearest = MultiplyAdd(x, Splat(inverse), Splat(kRounder));
    error += MultiplyAdd(x, Splat(inverse), kRounder - nearest);
    const IntVector carry = IntVector(error + kRounder);
    const IntVector quantized = IntVector(nearest) + (carry - carried);
    carried = carry;
    // The low byte is signed, so the high byte is rounded to the nearest.
    if (kPlanes > 1)
      *reinterpret_cast<DigitVector *>(digits + i) = __builtin_convertvector((quantized + 128) >> 8, DigitVector);
    *reinterpret_cast<DigitVector *>(digits + (kPlanes - 1) * plane_digits + i) =
        __builtin_convertvector(quantized, DigitVector);
  }
#if defined(__AVX512F__)
  if (kCpu.fast_integer_add) return {scale, PairSum(args.words, WordsStored(args.count))};
#endif
  return {scale, 0};
}

void MultiplyIntegers(const IntegerMatmulArgs &args) {
  for (size_t left = 0; left < args.columns; left += kTileColumns) {
    PackPanel(args, left);
#if defined(__AVX512F__)
    if (kCpu.fast_integer_add) {
      MultiplyPanel<PairedTiles>(args, left, std::make_index_sequence<PairedTiles::kHeight>());
      continue;
    }
#endif
    MultiplyPanel<PlainTiles>(args, left, std::make_index_sequence<PlainTiles::kHeight>());
  }
}

}  // namespace bridge::BRIDGE_ISA

#include <utility>

#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_LANES {
namespace {

#if defined(__AVX512F__)
constexpr size_t kRows = 6, kVectors = 4, kWordsAtOnce = 2;
#elif defined(__x86_64__)
constexpr size_t kRows = 6, kVectors = 2, kWordsAtOnce = 1;
#else
constexpr size_t kRows = 3, kVectors = 4, kWordsAtOnce = 1;
#endif

// A word is two numbers of 16 bits. On Arm it is four of 8, so a row takes two planes there: its high and low bytes.
#if defined(__x86_64__)
using Digit = int16_t;
#define BRIDGE_DOTS
#else
using Digit = int8_t;
#define BRIDGE_DOTS __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
constexpr size_t kBits = 8 * sizeof(Digit), kGroup = 32 / kBits, kPlanes = 16 / kBits, kColumns = kVectors * kWidth;
using Digits = Digit __attribute__((vector_size(kWidth * sizeof(Digit)), aligned(1), may_alias));
typedef Integers Words __attribute__((may_alias));

// That many products of a little more than it with any codes fit 32 bits.
constexpr float kMostRounded = (1 << 24) / kMostWordDepth - 2;

// Dot adds the products of the numbers in `a` with those in each lane of `b`. Written with intrinsics, or left free to
// move, it makes GCC run out of registers.
#if defined(__x86_64__)
BRIDGE_INLINE Integers WordAt(const int32_t *word) { return *word + Integers{}; }

BRIDGE_INLINE void Dot(Integers &sum, Integers a, Integers b) {
#if defined(__AVX512F__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Integers both;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(both) : "x"(a), "x"(b));
#endif
}
#else
BRIDGE_INLINE Integers WordAt(const int32_t *word) {
  Integers first;
  asm volatile("ldr %s0, %1" : "=w"(first) : "m"(*word));
  return first;
}

BRIDGE_DOTS BRIDGE_INLINE void Dot(Integers &sum, Integers a, Integers b) {
  asm volatile("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(a), "w"(b));
}
#endif

BRIDGE_INLINE Integers WordsAlong(const int8_t *codes) {
#if defined(__AVX512F__)
  return Integers(_mm512_maskz_cvtepi8_epi16(-1, _mm256_loadu_si256(reinterpret_cast<const __m256i *>(codes))));
#elif defined(__x86_64__)
  return Integers(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i *>(codes))));
#else
  return Integers(vld1q_s8(codes));
#endif
}

// The first or the second halves of two vectors, with their lanes in turns.
BRIDGE_INLINE Integers Zip(Integers a, Integers b, bool second) {
#if defined(__AVX512F__)
  const Integers places = Integers{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * second;
  return Integers(_mm512_permutex2var_epi32(__m512i(a), __m512i(places), __m512i(b)));
#elif defined(__x86_64__)
  const __m256 low = _mm256_unpacklo_ps(Vector(a), Vector(b)), high = _mm256_unpackhi_ps(Vector(a), Vector(b));
  return Integers(second ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20));
#else
  return second ? vzip2q_s32(a, b) : vzip1q_s32(a, b);
#endif
}

BRIDGE_INLINE void Transpose(Integers (&rows)[kWidth]) {
#pragma GCC unroll 4
  for (size_t round = 1; round < kWidth; round *= 2) {
    Integers next[kWidth];
#pragma GCC unroll 16
    for (size_t row = 0; row < kWidth; ++row) next[row] = Zip(rows[row / 2], rows[(row + kWidth) / 2], row % 2);
#pragma GCC unroll 16
    for (size_t row = 0; row < kWidth; ++row) rows[row] = next[row];
  }
}

constexpr size_t Least(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t WordsOf(size_t depth) { return (depth + 15) / 16 * 16 / kGroup; }
constexpr size_t kDigitsAtOnce = kWordsAtOnce * kGroup;
constexpr size_t WordsRead(size_t depth) { return (depth + kDigitsAtOnce - 1) / kDigitsAtOnce * kWordsAtOnce; }
static_assert(kWidth % kDigitsAtOnce == 0, "A tile would read past the zeros with which Round fills its last vector.");

// The words of kColumns columns lie side by side. Past the edges stand any codes: they meet zeros, or are not stored.
void Pack(const WordProduct &with, size_t left) {
  const size_t words = WordsRead(with.depth);
  Words *panel = reinterpret_cast<Words *>(with.panel);
  if (!with.turned) {
    for (size_t word = 0; word < words; ++word) {
      for (size_t v = 0; v < kVectors; ++v) {
        Integers joined = {};
        for (size_t place = 0; place < kGroup; ++place) {
          const size_t row = Least(word * kGroup + place, with.depth - 1);
          joined |= (Widened(with.codes + row * with.codes_step + left + v * kWidth) & ((1 << kBits) - 1))
                    << static_cast<int>(place * kBits);
        }
        panel[word * kVectors + v] = joined;
      }
    }
    return;
  }
  for (size_t v = 0; v < kVectors; ++v) {
    for (size_t word = 0; word < words; word += kWidth) {
      Integers block[kWidth];
      for (size_t lane = 0; lane < kWidth; ++lane) {
        const size_t column = Least(left + v * kWidth + lane, with.columns - 1);
        block[lane] = WordsAlong(with.codes + column * with.codes_step + word * kGroup);
      }
      Transpose(block);
      for (size_t lane = 0; lane < kWidth; ++lane) panel[(word + lane) * kVectors + v] = block[lane];
    }
  }
}

using Totals = Integers[kVectors];
using Wrapping = unsigned __attribute__((vector_size(sizeof(Vector))));

template <size_t kHeight>
BRIDGE_DOTS void Tile(const int32_t *a, size_t plane, size_t words, const Words *b, Totals *totals) {
  Totals sums[kHeight * kPlanes] = {};
  const int32_t *end = a + words;
  do {
#pragma GCC unroll 8
    for (size_t row = 0; row < kHeight * kPlanes; ++row) {
      const Integers word = WordAt(a + row * plane);
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) Dot(sums[row][v], word, b[v]);
    }
    b += kVectors;
  } while (++a < end);
#pragma GCC unroll 8
  for (size_t row = 0; row < kHeight; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v)
      totals[row][v] =
          kPlanes == 1 ? sums[row][v]
                       : Integers(Wrapping(sums[row * kPlanes][v]) * 256 + Wrapping(sums[(row + 1) * kPlanes - 1][v]));
  }
}

#if defined(__AVX512F__)
// AMD's cores add on four pipes and multiply on two. So most of a tile's vectors take Winograd's inner product there:
// a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. In whole numbers that gives the same bits, in 0.7 of the time.
constexpr size_t kPairedRows = 5, kPairedVectors = 3;

int32_t PairedSum(const int32_t *words, size_t count) {
  Integers sum = {};
  for (size_t at = 0; at < count; at += kWidth) {
    const __m512i own = _mm512_maskz_loadu_epi32(at + kWidth <= count ? 0xffff : 0xff, words + at);
    Dot(sum, Integers(own), Integers(_mm512_maskz_srli_epi64(-1, own, 32)));
  }
  const float total = Across(Vector(sum), [](Vector a, Vector b) { return Vector(Wrapping(a) + Wrapping(b)); });
  return Integers(Vector{total})[0];
}

template <size_t kHeight>
void PairedTile(const int32_t *a, size_t plane, size_t words, const Words *b, Totals *totals) {
  Totals sums[kHeight] = {};
  const int32_t *end = a + words;
  do {
#pragma GCC unroll 8
    for (size_t row = 0; row < kHeight; ++row) {
      const Integers a0 = WordAt(a + row * plane), a1 = WordAt(a + row * plane + 1);
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        if (v < kPairedVectors) {
          Integers one, two;
          asm volatile("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
                       : "+v"(sums[row][v]), "=&v"(one), "=&v"(two)
                       : "v"(a0), "v"(a1), "v"(b[v]), "v"(b[kVectors + v]));
        } else {
          Dot(sums[row][v], a0, b[v]);
          Dot(sums[row][v], a1, b[kVectors + v]);
        }
      }
    }
    b += 2 * kVectors;
  } while ((a += 2) < end);
#pragma GCC unroll 8
  for (size_t row = 0; row < kHeight; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) totals[row][v] = sums[row][v];
  }
}

struct PairedTiles {
  static constexpr size_t kHeight = kPairedRows;

  explicit PairedTiles(const WordProduct &with) {
    const Words *b = reinterpret_cast<const Words *>(with.panel);
    for (size_t word = 0; word < WordsRead(with.depth); word += 2, b += 2 * kVectors) {
      for (size_t v = 0; v < kPairedVectors; ++v) Dot(columns[v], b[v], b[kVectors + v]);
    }
  }

  template <size_t kRowsUsed>
  static constexpr auto kTile = PairedTile<kRowsUsed>;

  BRIDGE_INLINE void Correct(Totals &row, int32_t paired) const {
    for (size_t v = 0; v < kPairedVectors; ++v)
      row[v] = Integers(Wrapping(row[v]) - Wrapping(columns[v]) - static_cast<unsigned>(paired));
  }

  Integers columns[kPairedVectors] = {};
};
#endif

struct PlainTiles {
  static constexpr size_t kHeight = kRows;
  explicit PlainTiles(const WordProduct &) {}
  template <size_t kRowsUsed>
  static constexpr auto kTile = Tile<kRowsUsed>;
  BRIDGE_INLINE void Correct(Totals &, int32_t) const {}
};

// With kWhole, all the tile's columns are in use.
template <bool kWhole>
BRIDGE_INLINE void Finish(const WordProduct &with, size_t top, size_t height, size_t left, const Totals *totals) {
  Vector scales[kVectors], biases[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    const size_t at = kWhole ? left + v * kWidth : Least(left + v * kWidth, with.columns);
    scales[v] = with.scales ? Get(with.scales + at) : All(1);
    biases[v] = with.bias ? Get(with.bias + at) : Vector{};
  }
  for (size_t row = 0; row < height; ++row) {
    const float unit = with.rounded[top + row].unit;
    float *y = with.target + (top + row) * with.target_step + left;
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v, y += kWidth) {
      const size_t at = left + v * kWidth;
      if (!kWhole && at >= with.columns) break;
      Vector result = __builtin_convertvector(totals[row][v], Vector) * unit;
      result = Fused(result, scales[v], with.add ? Get(y) : biases[v]);
      result = Between(result, with.low, with.high);
      kWhole || at + kWidth <= with.columns ? Put(y, result) : Put(y, result, with.columns - at);
    }
  }
}

template <class Kind, size_t... kFewer>
void Tiles(const WordProduct with, size_t left, Lookahead &ahead, std::index_sequence<kFewer...>) {
  constexpr decltype(&Tile<1>) kTiles[] = {Kind::template kTile<kFewer + 1>...};
  const Kind kind(with);
  const size_t plane = WordsOf(with.depth), words = WordsRead(with.depth);
  for (size_t top = 0; top < with.rows; top += Kind::kHeight) {
    const size_t height = Least(Kind::kHeight, with.rows - top);
    ahead.Fetch(height * kColumns);
    for (size_t row = top; row < top + height; ++row) {
      for (size_t at = left; at < left + kColumns; at += 16)
        __builtin_prefetch(with.target + row * with.target_step + at, 1);
    }
    Totals totals[Kind::kHeight];
    kTiles[height - 1](with.words + top * kPlanes * plane, plane, words, reinterpret_cast<const Words *>(with.panel),
                       totals);
    for (size_t row = 0; row < height; ++row) kind.Correct(totals[row], with.rounded[top + row].paired);
    if (left + kColumns <= with.columns) {
      Finish<true>(with, top, height, left, totals);
    } else {
      Finish<false>(with, top, height, left, totals);
    }
  }
}

}  // namespace

// Each lane rounds its running sum, so that many small numbers of one sign, such as a softmax's tail, are not lost.
Rounded Round(const Rounding &given) {
  const Rounding with = given;
  Vector numbers[kMostWordDepth / kWidth];
  Integers sizes = {};  // As bits, among which NaN is the largest.
  for (size_t at = 0; at < with.count; at += kWidth) {
    if (at % 16 == 0) __builtin_prefetch(with.later + at);
    Vector x = with.scales ? Get(with.x + at) * Get(with.scales + at) : Get(with.x + at);
    if (at + kWidth > with.count) x = Before(with.count - at) ? x : Vector{};
    const Integers size = Integers(Absolute(numbers[at / kWidth] = x));
    sizes = size > sizes ? size : sizes;
  }
  const float largest = Across(Vector(sizes), [](Vector a, Vector b) { return Integers(a) > Integers(b) ? a : b; });
  if (!(largest < 1e25f)) return {};
  const float unit = (largest > 1e-30f ? largest : 1e-30f) / kMostRounded, inverse = 1 / unit;
  const size_t plane = WordsOf(with.count) * kGroup;
  Digit *digits = reinterpret_cast<Digit *>(with.words);
  constexpr float kRounder = 0x1.8p23f;  // The low bits of a sum with it are the nearest whole number.
  Vector left_over = {};
  Integers carried = Integers(All(kRounder));
  for (size_t at = 0; at < with.count; at += kWidth) {
    const Vector x = numbers[at / kWidth], near = Fused(x, All(inverse), All(kRounder));
    left_over += Fused(x, All(inverse), kRounder - near);
    const Integers carry = Integers(left_over + kRounder), whole = Integers(near) + (carry - carried);
    carried = carry;
    if (kPlanes > 1) *reinterpret_cast<Digits *>(digits + at) = __builtin_convertvector((whole + 128) >> 8, Digits);
    *reinterpret_cast<Digits *>(digits + (kPlanes - 1) * plane + at) = __builtin_convertvector(whole, Digits);
  }
#if defined(__AVX512F__)
  if (adds_faster) return {unit, PairedSum(with.words, WordsOf(with.count))};
#endif
  return {unit, 0};
}

void MultiplyWords(const WordProduct &with, Lookahead &ahead) {
  for (size_t left = 0; left < with.columns; left += kColumns) {
    Pack(with, left);
#if defined(__AVX512F__)
    if (adds_faster) {
      Tiles<PairedTiles>(with, left, ahead, std::make_index_sequence<PairedTiles::kHeight>());
      continue;
    }
#endif
    Tiles<PlainTiles>(with, left, ahead, std::make_index_sequence<PlainTiles::kHeight>());
  }
}

}  // namespace bridge::BRIDGE_LANES

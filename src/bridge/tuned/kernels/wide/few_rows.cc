// The matmul of a few rows, for AVX2 and NEON. The library's kernels are as slow for one row as for four or more.
// AVX-512 has good ones for any number of rows.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

#if !defined(__AVX512F__)
namespace bridge::baseline {
namespace {

constexpr size_t kPanelVectors = 2, kPanelColumns = kPanelVectors * kLanes;
constexpr size_t kSums = 8;  // So many independent sums hide the latency of a multiply-add.

// Returns what is added to the products in that row and those columns.
BRIDGE_INLINE Vector BaseOf(const FewRowsArgs &args, size_t row, size_t column) {
  if (column >= args.columns) return Vector{};
  if (args.accumulate) return Load(args.target + row * args.target_stride + column);
  return args.bias ? Load(args.bias + column) : Vector{};
}

// Computes kRows rows from `top` on, in as many columns from `left` on as the sums hold.
template <size_t kRows>
BRIDGE_INLINE void MultiplyTile(const FewRowsArgs &args, size_t top, size_t left) {
  constexpr size_t kVectors = kSums / kRows;
  const float *panels[kVectors / kPanelVectors];
  Vector sums[kRows][kVectors];
  for (size_t vector = 0; vector < kVectors; ++vector) {
    const size_t column = left + vector * kLanes;
    // Past the last column, the first panel stands in for those that do not exist.
    if (vector % kPanelVectors == 0)
      panels[vector / kPanelVectors] = args.panels + (column < args.columns ? column : left) * args.panel_depth;
    for (size_t row = 0; row < kRows; ++row)
      sums[row][vector] = args.adds_base_last ? Vector{} : BaseOf(args, top + row, column);
  }
  const float *a = args.a + top * args.a_stride;
  for (size_t k = 0; k < args.depth; ++k) {
#pragma GCC unroll 8
    for (size_t vector = 0; vector < kVectors; ++vector) {
      const Vector b = Load(panels[vector / kPanelVectors] + k * kPanelColumns + vector % kPanelVectors * kLanes);
      for (size_t row = 0; row < kRows; ++row)
        sums[row][vector] = MultiplyAdd(Splat(a[row * args.a_stride + k]), b, sums[row][vector]);
    }
  }
#pragma GCC unroll 8
  for (size_t index = 0; index < kSums; ++index) {
    const size_t row = top + index / kVectors, column = left + index % kVectors * kLanes;
    if (column >= args.columns) continue;
    Vector sum = sums[index / kVectors][index % kVectors];
    if (args.adds_base_last) sum += BaseOf(args, row, column);
    sum = Clip(sum, args.low, args.high);
    float *to = args.target + row * args.target_stride + column;
    if (column + kLanes <= args.columns) {
      Store(to, sum);
    } else {
      StoreFirst(to, sum, args.columns - column);
    }
  }
}

}  // namespace

void MultiplyFewRows(const FewRowsArgs &arguments) {
  const FewRowsArgs args = arguments;
  constexpr size_t kPairColumns = kSums / 2 * kLanes, kSingleColumns = kSums * kLanes;
  for (size_t left = 0; left < args.columns; left += kPairColumns) {
    for (size_t top = 0; top + 2 <= args.rows; top += 2) MultiplyTile<2>(args, top, left);
    if (args.rows % 2 && left % kSingleColumns == 0) MultiplyTile<1>(args, args.rows - 1, left);
  }
}

}  // namespace bridge::baseline
#endif

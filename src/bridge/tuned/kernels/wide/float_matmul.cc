// The register tiles of a float matmul for AVX2 and NEON. AVX-512 uses the library's, which come in all sizes.
//
// The library's NEON tile needs A packed and cannot accumulate, and its AVX2 tile is slow at the edges. Here each sum
// starts from the bias or the earlier result and adds its products in order, so its bits do not depend on its tile.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

#if !defined(__AVX512F__)
namespace bridge::baseline {
namespace {

constexpr bool kIsNeon = kLanes == 4;
constexpr size_t kPanelVectors = kPanelColumns / kLanes;
// A tile is one panel wide and up to kTileRows high. With up to kMaxFlatRows rows it spans several panels, so that it
// has at least 8 independent sums to hide the latency of a multiply-add.
constexpr size_t kTileRows = kIsNeon ? 4 : 6, kMaxFlatRows = 2;
constexpr size_t VectorsFor(size_t rows) {
  return rows > kMaxFlatRows ? kPanelVectors : (kIsNeon || rows == 1 ? 8 : 4);
}
constexpr float kZeros[kSparseSide] = {};

// Loads up to a row of a panel. NEON has one instruction for that.
template <size_t kCount>
BRIDGE_INLINE void LoadPanelRow(const float *from, Vector *to) {
#if defined(__aarch64__)
  if constexpr (kCount == kPanelVectors) {
    const float32x4x4_t row = vld1q_f32_x4(from);
    UNROLLED_FOR (v, kCount) to[v] = row.val[v];
    return;
  }
#endif
  UNROLLED_FOR (v, kCount) to[v] = Load(from + v * kLanes);
}

#if defined(__aarch64__)
// Loads two vectors with one instruction, and returns what follows them.
BRIDGE_INLINE const float *LoadPair(const float *from, Vector &first, Vector &second) {
  Vector one, two;
  asm("ldp %q0, %q1, [%2], 32" : "=w"(one), "=w"(two), "+r"(from) : "m"(*reinterpret_cast<const float (*)[8]>(from)));
  first = one;
  second = two;
  return from;
}
#endif

// The sums of kRows rows and kVectors vectors of columns, which stay in registers.
template <size_t kRows, size_t kVectors>
struct Tile {
  static constexpr size_t kPanels = (kVectors + kPanelVectors - 1) / kPanelVectors;

  // Replaces each sum by add(sum, b, row), with its vector `b` from the next row of the panels.
  template <size_t kPanel = 0, class Add>
  BRIDGE_INLINE void Step(Add add) {
    constexpr size_t kFirst = kPanel * kPanelVectors, kCount = kPanel + 1 < kPanels ? kPanelVectors : kVectors - kFirst;
    Vector b[kCount];
    LoadPanelRow<kCount>(panels[kPanel], b);
    panels[kPanel] = Advanced(panels[kPanel], kPanelColumns);
    UNROLLED_FOR (row, kRows) {
      UNROLLED_FOR (v, kCount) sums[row][kFirst + v] = add(sums[row][kFirst + v], b[v], row);
    }
    if constexpr (kPanel + 1 < kPanels) Step<kPanel + 1>(add);
  }

#if defined(__aarch64__)
  // Takes a step with each lane of the rows' `numbers`. With intrinsics, GCC copies and spills the sums.
  template <int kLane = 0>
  BRIDGE_INLINE void StepByLanes(const Vector *numbers) {
    Step([numbers](Vector sum, Vector b, size_t row) {
      asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(b), "w"(numbers[row]), "i"(kLane));
      return sum;
    });
    if constexpr (kLane + 1 < kLanes) StepByLanes<kLane + 1>(numbers);
  }
#endif

  // Adds the products of the rows of A with the panels. Each step prefetches `ahead`, and moves it by `pace` bytes.
  BRIDGE_INLINE void Multiply(const float *a, size_t a_stride, size_t depth, const char *&ahead, size_t pace) {
    const float *const end = a + depth;
#if defined(__aarch64__)
    const float *rows[kRows];
    UNROLLED_FOR (row, kRows) rows[row] = a + row * a_stride;
    for (a = end - depth % (2 * kLanes); rows[0] != a;) {
      Vector low[kRows], high[kRows];
      UNROLLED_FOR (row, kRows) rows[row] = LoadPair(rows[row], low[row], high[row]);
      StepByLanes(low);
      StepByLanes(high);
    }
#endif
    for (; a != end; ++a, ahead += pace) {
      if (!kIsNeon && kRows == kTileRows) __builtin_prefetch(ahead, /*write=*/0, /*locality=*/2);
      Step([&](Vector sum, Vector b, size_t row) { return MultiplyAdd(b, Splat(a[row * a_stride]), sum); });
    }
  }

  // Calls body(sum, its address, whether it ends a row) for each vector of sums, in a matrix with that stride.
  template <class T, class Body>
  BRIDGE_INLINE void ForSums(T *matrix, size_t stride, Body body) {
    UNROLLED_FOR (row, kRows) {
      matrix = Advanced(matrix, row ? stride : 0);
      UNROLLED_FOR (v, kVectors) body(sums[row][v], matrix + v * kLanes, v + 1 == kVectors);
    }
  }

  BRIDGE_INLINE void ApplyRelu(float high) {
    UNROLLED_FOR (row, kRows) {
      UNROLLED_FOR (v, kVectors) sums[row][v] = Clip(sums[row][v], {0, high});
    }
  }

  const float *panels[kPanels];
  Vector sums[kRows][kVectors];
};

// Computes the rows from `top` to `bottom` in tiles of one size, for the columns from `left` on.
template <size_t kRows, size_t kVectors>
__attribute__((noinline)) void MultiplyTiles(const FloatMatmulArgs &args, size_t top, size_t bottom, size_t left) {
  const MatmulOutput &result = args.result;
  const size_t a_stride = args.a_stride, stride = result.stride, depth = args.depth;
  const size_t last_lanes = args.columns - left - (kVectors - 1) * kLanes;
  const float *a = args.a + top * a_stride, *panels = args.panels + left * args.panel_depth;
  float *target = result.data + top * stride + left;
  // The tiles share the fetching of the next panel, or else the first of them would wait for all of it.
  size_t tiles = (bottom - top) / kRows;
  const char *next_panel = reinterpret_cast<const char *>(panels + kPanelColumns * args.panel_depth);
  const size_t pace = (kPanelColumns * sizeof(float) + tiles - 1) / tiles;
  for (; tiles > 0; --tiles, a += kRows * a_stride, target += kRows * stride) {
    Tile<kRows, kVectors> tile;
    UNROLLED_FOR (n, tile.kPanels) tile.panels[n] = panels + n * kPanelColumns * args.panel_depth;
    const float *base = result.accumulate ? target : (result.bias ? result.bias + left : kZeros);
    tile.ForSums(base, result.accumulate ? stride : 0, [](Vector &sum, const float *from, bool) { sum = Load(from); });
    tile.Multiply(a, a_stride, depth, next_panel, pace);
    if (result.clamp.low == 0) tile.ApplyRelu(result.clamp.high);
    if (last_lanes >= kLanes) {
      tile.ForSums(target, stride, [](Vector sum, float *to, bool) { Store(to, sum); });
    } else {
      tile.ForSums(target, stride, [&](Vector sum, float *to, bool is_last) {
        is_last ? StoreFirst(to, sum, last_lanes) : Store(to, sum);
      });
    }
  }
}

// Calls MultiplyTiles with the largest tile that the rows and the columns fill.
template <size_t kRows = kTileRows, size_t kVectors = VectorsFor(kRows)>
BRIDGE_INLINE void MultiplyStrip(const FloatMatmulArgs &args, size_t top, size_t bottom, size_t left) {
  if constexpr (kRows > 1 && kVectors == VectorsFor(kRows)) {
    if (bottom - top < kRows) return MultiplyStrip<kRows - 1>(args, top, bottom, left);
  }
  if constexpr (kVectors > 1) {
    if (args.columns - left <= (kVectors - 1) * kLanes)
      return MultiplyStrip<kRows, kVectors - 1>(args, top, bottom, left);
  }
  MultiplyTiles<kRows, kVectors>(args, top, bottom, left);
}

// Returns a mask in which bit n says that x[n] is not zero, for 32 numbers.
BRIDGE_INLINE uint64_t NonzeroBits(const float *x) {
  const IntVector lane_bits = 1 << LaneNumbers();
  IntVector bits = {};
  UNROLLED_FOR (v, 32 / kLanes) bits |= (Load(x + v * kLanes) != 0) & lane_bits << v * kLanes;
  return static_cast<uint32_t>(ReduceLanes(bits, [](IntVector a, IntVector b) { return a | b; }));
}

// Adds the products of kSparseSide rows and columns of the panels, from row `first` and column `left` on, with those
// numbers of each row of A that its mask lists.
__attribute__((noinline)) void MultiplyNonzeros(const FloatMatmulArgs &args, size_t first, size_t left,
                                                const uint64_t *masks) {
  constexpr size_t kPanels = kSparseSide / kPanelColumns;
  const MatmulOutput &result = args.result;
  const float *a = args.a + first, *panels[kPanels];
  UNROLLED_FOR (n, kPanels)
    panels[n] = Advanced(args.panels, (left + n * kPanelColumns) * args.panel_depth + first * kPanelColumns);
  const float *start = result.bias ? result.bias + left : kZeros;
  const bool accumulates = result.accumulate || first;
  float *target = result.data + left;
  for (size_t row = 0; row < args.rows; ++row, a = Advanced(a, args.a_stride), target += result.stride) {
    Tile<1, kSparseSide / kLanes> tile;
    tile.ForSums(accumulates ? target : start, 0, [](Vector &sum, const float *from, bool) { sum = Load(from); });
    for (uint64_t mask = masks[row]; mask; mask &= mask - 1) {
      const size_t index = __builtin_ctzll(mask);
      const Vector number = Splat(a[index]);
      UNROLLED_FOR (n, kPanels) {
        Vector b[kPanelVectors], *sums = tile.sums[0] + n * kPanelVectors;
        LoadPanelRow<kPanelVectors>(panels[n] + index * kPanelColumns, b);
        UNROLLED_FOR (v, kPanelVectors) sums[v] = MultiplyAdd(b[v], number, sums[v]);
      }
    }
    if (result.clamp.low == 0 && first + kSparseSide >= args.depth) tile.ApplyRelu(result.clamp.high);
    tile.ForSums(target, 0, [](Vector sum, float *to, bool) { Store(to, sum); });
  }
}

}  // namespace

void MultiplySparse(const FloatMatmulArgs &args) {
  uint64_t masks[kMaxSparseRows];
  for (size_t first = 0; first < args.depth; first += kSparseSide) {
    // The last mask overlaps the one before, and is shifted.
    const size_t start = Min(first, args.depth - kSparseSide);
    for (size_t row = 0; row < args.rows; ++row) {
      const float *x = args.a + row * args.a_stride + start;
      masks[row] = (NonzeroBits(x) | NonzeroBits(x + 32) << 32) >> (first - start);
    }
    for (size_t left = 0; left < args.columns; left += kSparseSide) MultiplyNonzeros(args, first, left, masks);
  }
}

void MultiplyFloats(const FloatMatmulArgs &args) {
  const size_t last_rows = args.rows % kTileRows, tiled_rows = args.rows - last_rows;
  for (size_t left = 0; left < args.columns; left += kPanelColumns) {
    if (tiled_rows) MultiplyStrip(args, 0, tiled_rows, left);
    if (last_rows && left % (VectorsFor(last_rows) * kLanes) == 0) MultiplyStrip(args, tiled_rows, args.rows, left);
  }
}

}  // namespace bridge::baseline
#endif

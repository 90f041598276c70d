#include "tuned/kernels/tiles.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/wide/loops.h"
#include "wheel_abi.h"

namespace bridge {

#if defined(__x86_64__)
const bool avx512 = [] {
  const char *limit = getenv("MSLITE_AVX512");
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && !(limit && limit == std::string_view("0"));
}();
const bool adds_faster = avx512 && __builtin_cpu_is("amd");
constexpr size_t kTileRows = 6, kTileColumns = 16;
#else
const bool avx512 = false;
constexpr size_t kTileRows = 12, kTileColumns = 8;
#endif

namespace {

const size_t panel_columns = avx512 ? 64 : kTileColumns;

// The last panel is only as wide as it has to be.
size_t PanelWidth(size_t columns_left) { return std::min(panel_columns, RoundUp(columns_left, kTileColumns)); }

// Finishes a product that a kernel has left in a tile of its own.
void Merge(const float *tile, size_t rows, size_t columns, const Result &result) {
  const Bounds bounds(result.clamp);
  for (size_t column = 0; column < columns; column += kLanes) {
    for (size_t row = 0; row < rows; ++row) {
      float *to = result.At(row, column).data;
      const Lanes base = result.add ? Load(to) : result.bias ? Load(result.bias + column) : Lanes{};
      Store(to, bounds.Apply(base + Load(tile + row * kTileColumns + column)),
            std::min<size_t>(kLanes, columns - column));
    }
  }
}

#if defined(__x86_64__)
size_t ClampCode(Clamp clamp) { return clamp == Clamp::kNone ? 0 : clamp == Clamp::kRelu ? 2 : 3; }

void MultiplyAvx512(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                    const Result &result) {
  static constexpr size_t kMostRows[] = {12, 12, 8, 6};
  static constexpr Avx512Tile *kTiles[2][4][12] = {
      {{WHEEL_TILES_12(16, _)}, {WHEEL_TILES_12(32, _)}, {WHEEL_TILES_8(48, _)}, {WHEEL_TILES_6(64, _)}},
      {{WHEEL_TILES_12(16, _mask_)},
       {WHEEL_TILES_12(32, _mask_)},
       {WHEEL_TILES_8(48, _mask_)},
       {WHEEL_TILES_6(64, _mask_)}}};
  const size_t clamp = ClampCode(result.clamp), flags = 2 | result.add;
  for (size_t left = 0; left < b.columns; left += 64) {
    const size_t columns = std::min<size_t>(64, b.columns - left), vectors = CeilDiv(columns, 16),
                 most = kMostRows[vectors - 1];
    const uint16_t mask = 0xffff >> (16 * vectors - columns);
    const auto &tiles = kTiles[columns % 16 != 0][vectors - 1];
    const float *panel = b.data + left * b.depth + first_row * 16 * vectors;
    const Result first = result.At(0, left);
    for (size_t row = 0; row < rows;) {
      // Two middling tiles are faster than a full one and a sliver.
      const size_t left_over = rows - row, height = left_over >= 2 * most ? most
                                                    : left_over > most    ? (left_over + 1) / 2
                                                                          : left_over;
      tiles[height - 1](first.data + row * first.stride, a + row * a_stride, panel, first.bias, clamp, height, vectors,
                        depth, a_stride, first.stride, flags, &mask);
      row += height;
    }
  }
}

// One whole tile, of 6 rows or of 1.
inline __attribute__((always_inline)) void TileAvx2(const float *a, size_t a_stride, size_t rows, const float *panel,
                                                    size_t depth, const Result &result) {
  const size_t clamp = ClampCode(result.clamp);
  if (depth % 8 == 0) {
    return (rows == 1 ? Conv1x1SW1x16AVXKernel : Conv1x1SW6x16AVXKernel)(
        result.data, a, panel, result.bias, clamp, rows, 2, result.stride * sizeof(float), depth / 8,
        a_stride * sizeof(float), 2 | result.add);
  }
  Avx2Window *const kernel = rows == 1 ? SWConv1x16AVXKernel : SWConv6x16AVXKernel;
  if (!result.add)
    return kernel(result.data, a, panel, result.bias, 1, 1, clamp, rows, 2, result.stride, depth, 0, 0, a_stride, 0, 0);
  float tile[kTileRows * kTileColumns];
  kernel(tile, a, panel, nullptr, 1, 1, 0, rows, 2, kTileColumns, depth, 0, 0, a_stride, 0, 0);
  Merge(tile, rows, kTileColumns, result);
}

// Every row's sum is formed in the same order, so its bits do not depend on its place in the batch.
void MultiplyAvx2(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                  const Result &result) {
  for (size_t left = 0; left < b.columns; left += kTileColumns) {
    const float *panel = b.data + left * b.depth + first_row * kTileColumns;
    const size_t columns = std::min(kTileColumns, b.columns - left);
    for (size_t row = 0; row < rows;) {
      // One row takes two thirds of the time of six. So the last tile overlaps the one before.
      const size_t height = rows < kTileRows || row + 1 == rows ? 1 : kTileRows, kept = std::min(height, rows - row);
      const size_t dropped = height - kept;
      const float *top = a + (row - dropped) * a_stride;
      const Result to = result.At(row, left), whole = result.At(row - dropped, left);
      row += kept;
      if (columns == kTileColumns && !(dropped && to.add)) {
        TileAvx2(top, a_stride, height, panel, depth, whole);
        continue;
      }
      alignas(kCacheLine) float tile[kTileRows * kTileColumns];
      for (size_t i = 0; to.add && i < height; ++i) {
        const float *from = whole.At(i, 0).data;
        for (size_t column : {0, kLanes}) Store(tile + i * kTileColumns + column, Load(from + column));
      }
      TileAvx2(top, a_stride, height, panel, depth, {tile, kTileColumns, to.bias, to.clamp, to.add});
      for (size_t column = 0; column < columns; column += kLanes) {
        for (size_t i = 0; i < kept; ++i)
          Store(to.At(i, column).data, Load(tile + (dropped + i) * kTileColumns + column),
                std::min<size_t>(kLanes, columns - column));
      }
    }
  }
}

void MultiplyPiece(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                   const Result &result, Scratch &) {
  (avx512 ? MultiplyAvx512 : MultiplyAvx2)(a, a_stride, rows, b, first_row, depth, result);
}
#else
// The NEON kernel wants A packed too, and cannot add to C.
void MultiplyPiece(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                   const Result &result, Scratch &scratch) {
  constexpr size_t kBand = 48;
  float *plain = scratch.Floats(Scratch::kTile, kBand * (2 * depth + kTileColumns));
  float *packed = plain + kBand * depth, *tile = packed + kBand * depth;
  for (size_t top = 0; top < rows; top += kBand) {
    const size_t height = std::min(kBand, rows - top), padded = RoundUp(height, kTileRows);
    for (size_t row = 0; row < padded; ++row)
      memcpy(plain + row * depth, a + (top + std::min(row, height - 1)) * a_stride, depth * sizeof(float));
    RowMajor2Col12Major(plain, packed, padded, depth);
    for (size_t left = 0; left < b.columns; left += kTileColumns) {
      MatMulOpt(packed, b.data + left * b.depth + first_row * kTileColumns, tile, nullptr, 0, depth, padded,
                kTileColumns, kTileColumns, 1);
      Merge(tile, height, std::min(kTileColumns, b.columns - left), result.At(top, left));
    }
  }
}
#endif

}  // namespace

void Codes::Decode(size_t top, size_t left, size_t height, size_t width, float *to, size_t stride) const {
  const auto decode = BRIDGE_WIDEST(Decode);
  decode({data + top * columns + left, scales + (by_row ? top : left), by_row, height, width, columns, stride, to});
}

size_t Panels::Floats(size_t depth, size_t columns) { return depth * RoundUp(columns, kTileColumns); }

bool Panels::IsOnePanel(size_t columns, size_t stride) {
  return columns <= panel_columns && stride == PanelWidth(columns);
}

void Panels::Pack(Matrix from, size_t first_row, size_t rows) const {
  // Plain rows go a few at a time, so that memory is read in its order.
  const size_t band = from.column_stride == 1 ? 4 : rows;
  for (size_t top = 0; top < rows; top += band) {
    const size_t height = std::min(band, rows - top);
    for (size_t left = 0; left < columns; left += panel_columns) {
      const size_t width = PanelWidth(columns - left), used = std::min(width, columns - left);
      float *to = data + left * depth + (first_row + top) * width;
      const Matrix source = from.At(top, left);
      if (source.column_stride != 1) {
        Transpose(source.data, source.column_stride, used, height, to, width);
        continue;
      }
      // What the spare lanes hold is never stored, so they may take whatever follows a row.
      for (size_t row = 0; row < height; ++row) {
        const float *numbers = source.data + row * source.row_stride;
        for (size_t column = 0; column < used; column += kLanes) {
          if (column % 16 == 0) __builtin_prefetch(numbers + band * source.row_stride + column);
          Store(to + row * width + column, Load(numbers + column));
        }
      }
    }
  }
}

void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const Result &result, Scratch &scratch) {
  // A piece of a panel stays in the nearest cache while the rows go by.
  constexpr size_t kPiece = 256;
  for (size_t done = 0; done < depth;) {
    const size_t piece = depth - done < 3 * kPiece / 2 ? depth - done : kPiece;
    MultiplyPiece(a + done, a_stride, rows, b, first_row + done, piece, result.Term(done == 0, done + piece == depth),
                  scratch);
    done += piece;
  }
}

void MultiplyNothing(size_t rows, size_t columns, const Result &result) {
  const Bounds bounds(result.clamp);
  for (size_t row = 0; row < rows; ++row) {
    float *to = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      to[column] = result.bias ? bounds.Apply(result.bias[column]) : 0;
  }
}

}  // namespace bridge

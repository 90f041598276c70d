#include "tuned/tiles.h"

#include "tuned/copying.h"
#include "wheel_abi.h"

namespace bridge {
namespace {

#if defined(__x86_64__)
constexpr size_t kTileRows = 6, kTileColumns = 16;
constexpr auto PackRows = RowMajor2Col6Major;

bool HasAvx512() {
  const char *limit = getenv("MSLITE_AVX512");
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         !(limit && limit == std::string_view("0"));
}
const bool avx512 = HasAvx512();
#else
constexpr size_t kTileRows = 12, kTileColumns = 8;
constexpr auto PackRows = RowMajor2Col12Major;
constexpr bool avx512 = false;
#endif

const size_t panel_columns = avx512 ? 64 : kTileColumns;

// The last panel is only as wide as it has to be.
size_t PanelWidth(size_t columns_left) { return std::min(panel_columns, RoundUp(columns_left, kTileColumns)); }

// For any shape on any CPU, at the price of copying A twice and C once.
void MultiplyPacked(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                    const Result &result, Scratch &scratch) {
  constexpr size_t kBand = 48;
  float *plain = scratch.Floats(Scratch::kTile, kBand * (2 * depth + kTileColumns));
  float *packed = plain + kBand * depth, *tile = packed + kBand * depth;
  const Bounds bounds(result.clamp);
  for (size_t top = 0; top < rows; top += kBand) {
    const size_t height = std::min(kBand, rows - top), padded = RoundUp(height, kTileRows);
    for (size_t row = 0; row < padded; ++row)
      memcpy(plain + row * depth, a + (top + std::min(row, height - 1)) * a_stride, depth * sizeof(float));
    PackRows(plain, packed, padded, depth);
    for (size_t left = 0; left < b.columns; left += kTileColumns) {
      MatMulOpt(packed, b.data + left * b.depth + first_row * kTileColumns, tile, nullptr, 0, depth, padded,
                kTileColumns, kTileColumns, 1);
      for (size_t column = left; column < std::min(left + kTileColumns, b.columns); column += kLanes) {
        for (size_t row = 0; row < height; ++row) {
          float *to = result.At(top + row, column).data;
          const Lanes base = result.add ? Load(to) : result.bias ? Load(result.bias + column) : Lanes{};
          Store(to, bounds.Apply(base + Load(tile + row * kTileColumns + column - left)),
                std::min<size_t>(kLanes, b.columns - column));
        }
      }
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

// Returns how many columns it has done.
size_t MultiplyAvx2(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                    const Result &result) {
  if (depth % 8) return 0;
  const size_t columns = b.columns / 16 * 16, clamp = ClampCode(result.clamp), flags = 2 | result.add;
  for (size_t left = 0; left < columns; left += 16) {
    const float *panel = b.data + left * b.depth + first_row * 16;
    for (size_t row = 0; row < rows;) {
      const size_t height = rows - row >= 6 ? 6 : 1;
      const Result tile = result.At(row, left);
      (height == 6 ? Conv1x1SW6x16AVXKernel : Conv1x1SW1x16AVXKernel)(tile.data, a + row * a_stride, panel, tile.bias,
                                                                      clamp, height, 2, tile.stride * sizeof(float),
                                                                      depth / 8, a_stride * sizeof(float), flags);
      row += height;
    }
  }
  return columns;
}
#endif

}  // namespace

size_t Panels::Floats(size_t depth, size_t columns) { return depth * RoundUp(columns, kTileColumns); }

bool Panels::IsOnePanel(size_t columns, size_t stride) {
  return columns <= panel_columns && stride == PanelWidth(columns);
}

void Panels::Pack(Matrix from, size_t first_row, size_t rows) const {
  for (size_t left = 0; left < columns; left += panel_columns) {
    const size_t width = PanelWidth(columns - left), used = std::min(width, columns - left);
    float *to = data + left * depth + first_row * width;
    const Matrix source = from.At(0, left);
    // What the spare lanes hold is never stored, so they may take whatever follows a row.
    if (source.column_stride == 1) {
      for (size_t row = 0; row < rows; ++row) {
        for (size_t column = 0; column < used; column += kLanes)
          Store(to + row * width + column, Load(source.data + row * source.row_stride + column));
      }
    } else {
      Transpose(source.data, source.column_stride, used, rows, to, width);
    }
  }
}

void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const Result &result, Scratch &scratch) {
  // A piece of a panel stays in the nearest cache while the rows go by.
  constexpr size_t kPiece = 256;
  for (size_t done = 0; done < depth;) {
    const size_t piece = depth - done < 3 * kPiece / 2 ? depth - done : kPiece;
    const Result term = result.Term(done == 0, done + piece == depth);
    size_t left = 0;
#if defined(__x86_64__)
    if (avx512) {
      MultiplyAvx512(a + done, a_stride, rows, b, first_row + done, piece, term);
      left = b.columns;
    } else {
      left = MultiplyAvx2(a + done, a_stride, rows, b, first_row + done, piece, term);
    }
#endif
    if (left < b.columns)
      MultiplyPacked(a + done, a_stride, rows, b.Columns(left, b.columns), first_row + done, piece, term.At(0, left),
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

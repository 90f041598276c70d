// Calls the library's matmul kernels, whose arguments wheel_abi.h describes. Each computes a tile of a few rows and one
// panel of columns. This file deals with the edges, and with what the kernels of each instruction set cannot do.
#include "tuned/kernels/tiles.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"
#include "wheel_abi.h"

namespace bridge {
namespace {

// The tile of the AVX2 or the NEON kernel. AVX-512 has tiles of many sizes. If no more than kMaxFewRows
// rows are left over, they are faster without a tile.
#if defined(__x86_64__)
constexpr size_t kTileRows = 6, kTileColumns = 16, kMaxFewRows = 2;
#else
constexpr size_t kTileRows = 12, kTileColumns = 8, kMaxFewRows = 6;
#endif
constexpr size_t kAvx512PanelColumns = 64;

size_t PanelColumns() { return kCpu.avx512 ? kAvx512PanelColumns : kTileColumns; }

// The last panel is only as wide as it has to be.
size_t PanelWidth(size_t columns_left) { return std::min(PanelColumns(), RoundUp(columns_left, kTileColumns)); }

// Finishes a tile that a kernel has left in a buffer: adds the bias or the earlier result, clamps and stores it.
void FinishTile(const float *tile, size_t rows, size_t columns, const MatmulOutput &result) {
  const ClampBounds bounds(result.clamp);
  for (size_t column = 0; column < columns; column += kLanes) {
    for (size_t row = 0; row < rows; ++row) {
      float *to = result.At(row, column).data;
      Vector base = {};
      if (result.accumulate) {
        base = Load(to);
      } else if (result.bias) {
        base = Load(result.bias + column);
      }
      StoreFirst(to, bounds.Apply(base + Load(tile + row * kTileColumns + column)), std::min(kLanes, columns - column));
    }
  }
}

// Computes the last rows with our own loop, if they are too few for a tile, and returns how many rows remain. Every
// row's sum is formed in the same order, so the caller says when its kernel adds the bias or the earlier result.
size_t MultiplyLastRows(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                        const MatmulOutput &result, bool adds_base_last) {
  constexpr size_t kMinTileRows = 6;
  const size_t last_rows = rows % kTileRows, top = rows - last_rows;
  if (last_rows == 0 || (last_rows > kMaxFewRows && rows >= kMinTileRows)) return rows;
  const ClampBounds bounds(result.clamp);
  baseline::MultiplyFewRows({a + top * a_stride, b.data + first_row * kTileColumns, result.bias, result.accumulate,
                             adds_base_last, last_rows, depth, b.columns, a_stride, b.depth, result.stride, bounds.low,
                             bounds.high, result.At(top, 0).data});
  return top;
}

#if defined(__x86_64__)
// These two translate an output's options into the kernels' arguments.
size_t KernelClamp(Clamp clamp) {
  constexpr size_t kKernelRelu = 2, kKernelRelu6 = 3;
  if (clamp == Clamp::kNone) return 0;
  return clamp == Clamp::kRelu ? kKernelRelu : kKernelRelu6;
}

size_t KernelFlags(const MatmulOutput &result) {
  constexpr size_t kAccumulate = 1, kApplyClamp = 2;
  return result.accumulate ? kApplyClamp | kAccumulate : kApplyClamp;
}

// Two middling tiles are faster than a full one and a sliver.
size_t NextTileHeight(size_t rows_left, size_t max_height) {
  if (rows_left >= 2 * max_height) return max_height;
  return rows_left > max_height ? (rows_left + 1) / 2 : rows_left;
}

void MultiplyAvx512(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                    const MatmulOutput &result) {
  // There is a kernel for each width in vectors and each height, and each has a version that masks its last vector.
  static constexpr size_t kMaxHeights[] = {12, 12, 8, 6};
  static constexpr Avx512Tile *kFullTiles[4][12] = {
      {WHEEL_TILES_12(16, _)}, {WHEEL_TILES_12(32, _)}, {WHEEL_TILES_8(48, _)}, {WHEEL_TILES_6(64, _)}};
  static constexpr Avx512Tile *kMaskedTiles[4][12] = {{WHEEL_TILES_12(16, _mask_)},
                                                      {WHEEL_TILES_12(32, _mask_)},
                                                      {WHEEL_TILES_8(48, _mask_)},
                                                      {WHEEL_TILES_6(64, _mask_)}};
  const size_t clamp = KernelClamp(result.clamp), flags = KernelFlags(result);
  for (size_t left = 0; left < b.columns; left += kAvx512PanelColumns) {
    const size_t columns = std::min(kAvx512PanelColumns, b.columns - left);
    const size_t vectors = CeilDiv(columns, kMaxLanes);
    const uint16_t mask = 0xffff >> (kMaxLanes * vectors - columns);
    const auto &tiles = columns % kMaxLanes == 0 ? kFullTiles[vectors - 1] : kMaskedTiles[vectors - 1];
    const float *panel = b.data + left * b.depth + first_row * kMaxLanes * vectors;
    const MatmulOutput to = result.At(0, left);
    for (size_t row = 0; row < rows;) {
      const size_t height = NextTileHeight(rows - row, kMaxHeights[vectors - 1]);
      tiles[height - 1](to.data + row * to.stride, a + row * a_stride, panel, to.bias, clamp, height, vectors, depth,
                        a_stride, to.stride, flags, &mask);
      row += height;
    }
  }
}

// Computes one whole tile.
BRIDGE_INLINE void TileAvx2(const float *a, size_t a_stride, const float *panel, size_t depth,
                            const MatmulOutput &result) {
  constexpr size_t kVectors = kTileColumns / kLanes;
  const size_t clamp = KernelClamp(result.clamp);
  if (depth % kLanes == 0) {
    return Conv1x1SW6x16AVXKernel(result.data, a, panel, result.bias, clamp, kTileRows, kVectors,
                                  result.stride * sizeof(float), depth / kLanes, a_stride * sizeof(float),
                                  KernelFlags(result));
  }
  // Any other depth runs as a convolution with a window of 1×1, whose kernel cannot accumulate.
  if (!result.accumulate) {
    return SWConv6x16AVXKernel(result.data, a, panel, result.bias, 1, 1, clamp, kTileRows, kVectors, result.stride,
                               depth, 0, 0, a_stride, 0, 0);
  }
  float tile[kTileRows * kTileColumns];
  SWConv6x16AVXKernel(tile, a, panel, nullptr, 1, 1, 0, kTileRows, kVectors, kTileColumns, depth, 0, 0, a_stride, 0, 0);
  FinishTile(tile, kTileRows, kTileColumns, result);
}

// Every row's sum is formed in the same order, so its bits do not depend on its position in the batch.
void MultiplyAvx2(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                  const MatmulOutput &result) {
  const bool adds_base_last = result.accumulate && depth % kLanes != 0;
  rows = MultiplyLastRows(a, a_stride, rows, b, first_row, depth, result, adds_base_last);
  for (size_t left = 0; left < b.columns; left += kTileColumns) {
    const float *panel = b.data + left * b.depth + first_row * kTileColumns;
    const size_t columns = std::min(kTileColumns, b.columns - left);
    for (size_t row = 0; row < rows;) {
      // The last tile is a full one too, and overlaps the one before.
      const size_t new_rows = std::min(kTileRows, rows - row);
      const size_t overlap = kTileRows - new_rows;
      const float *a_rows = a + (row - overlap) * a_stride;
      const MatmulOutput to = result.At(row, left), whole_tile = result.At(row - overlap, left);
      row += new_rows;
      if (columns == kTileColumns && !(overlap && to.accumulate)) {
        TileAvx2(a_rows, a_stride, panel, depth, whole_tile);
        continue;
      }
      // A narrow tile, or one that would add to some rows twice, goes through a buffer.
      alignas(kCacheLine) float tile[kTileRows * kTileColumns];
      for (size_t i = 0; to.accumulate && i < kTileRows; ++i) {
        const float *from = whole_tile.At(i, 0).data;
        for (size_t column : {size_t{0}, kLanes}) Store(tile + i * kTileColumns + column, Load(from + column));
      }
      TileAvx2(a_rows, a_stride, panel, depth, {tile, kTileColumns, to.bias, to.clamp, to.accumulate});
      for (size_t column = 0; column < columns; column += kLanes) {
        for (size_t i = 0; i < new_rows; ++i)
          StoreFirst(to.At(i, column).data, Load(tile + (overlap + i) * kTileColumns + column),
                     std::min(kLanes, columns - column));
      }
    }
  }
}

void MultiplyBlock(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                   const MatmulOutput &result, Scratch &) {
  const auto multiply = kCpu.avx512 ? MultiplyAvx512 : MultiplyAvx2;
  multiply(a, a_stride, rows, b, first_row, depth, result);
}
#else
// The NEON kernel needs A packed too, in whole tiles, and cannot accumulate.
void MultiplyBlock(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                   const MatmulOutput &result, Scratch &scratch) {
  constexpr size_t kBand = 48;
  constexpr int kRowMajorOutput = 1;
  rows = MultiplyLastRows(a, a_stride, rows, b, first_row, depth, result, /*adds_base_last=*/true);
  float *plain = scratch.Floats(Scratch::kTile, kBand * (2 * depth + kTileColumns));
  float *packed = plain + kBand * depth;
  float *tile = packed + kBand * depth;
  for (size_t top = 0; top < rows; top += kBand) {
    const size_t height = std::min(kBand, rows - top), padded = RoundUp(height, kTileRows);
    for (size_t row = 0; row < padded; ++row)
      memcpy(plain + row * depth, a + (top + std::min(row, height - 1)) * a_stride, depth * sizeof(float));
    RowMajor2Col12Major(plain, packed, padded, depth);
    for (size_t left = 0; left < b.columns; left += kTileColumns) {
      MatMulOpt(packed, b.data + left * b.depth + first_row * kTileColumns, tile, nullptr, 0, depth, padded,
                kTileColumns, kTileColumns, kRowMajorOutput);
      FinishTile(tile, height, std::min(kTileColumns, b.columns - left), result.At(top, left));
    }
  }
}
#endif

}  // namespace

size_t Panels::Floats(size_t depth, size_t columns) { return depth * RoundUp(columns, kTileColumns); }

bool Panels::IsOnePanel(size_t columns, size_t stride) {
  return columns <= PanelColumns() && stride == PanelWidth(columns);
}

void Panels::Pack(Matrix from, size_t first_row, size_t rows) const {
  // A row-major source goes a few rows at a time, so that it is read nearly in the order of memory.
  constexpr size_t kRowMajorBand = 4;
  const size_t band = from.column_stride == 1 ? kRowMajorBand : rows;
  for (size_t top = 0; top < rows; top += band) {
    const size_t height = std::min(band, rows - top);
    for (size_t left = 0; left < columns; left += PanelColumns()) {
      const size_t width = PanelWidth(columns - left), used = std::min(width, columns - left);
      float *to = data + left * depth + (first_row + top) * width;
      const Matrix source = from.At(top, left);
      if (source.column_stride != 1) {
        Transpose(source.data, source.column_stride, used, height, to, width);
        continue;
      }
      // The results of the spare lanes are never stored, so those may hold whatever follows a row.
      for (size_t row = 0; row < height; ++row) {
        const float *numbers = source.data + row * source.row_stride;
        for (size_t column = 0; column < used; column += kLanes) {
          if (column % kLineFloats == 0) __builtin_prefetch(numbers + band * source.row_stride + column);
          Store(to + row * width + column, Load(numbers + column));
        }
      }
    }
  }
}

void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const MatmulOutput &result, Scratch &scratch) {
  for (size_t done = 0; done < depth;) {
    const size_t block = NextDepthBlock(depth - done);
    MultiplyBlock(a + done, a_stride, rows, b, first_row + done, block, result.Term(done == 0, done + block == depth),
                  scratch);
    done += block;
  }
}

void FillWithBias(size_t rows, size_t columns, const MatmulOutput &result) {
  const ClampBounds bounds(result.clamp);
  for (size_t row = 0; row < rows; ++row) {
    float *to = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      to[column] = result.bias ? bounds.Apply(result.bias[column]) : 0;
  }
}

}  // namespace bridge

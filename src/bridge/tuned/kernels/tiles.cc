// Packs panels, and hands each block of a matmul to the register tiles: our own in wide/float_matmul.cc, or with
// AVX-512 the library's, whose arguments wheel_abi.h describes.
#include "tuned/kernels/tiles.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

constexpr size_t kAvx512PanelColumns = 64;

size_t PanelColumns() { return kCpu.avx512 ? kAvx512PanelColumns : kPanelColumns; }

// The last panel is only as wide as it has to be.
size_t PanelWidth(size_t columns_left) { return std::min(PanelColumns(), RoundUp(columns_left, kPanelColumns)); }

#if defined(__x86_64__)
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
  constexpr size_t kKernelRelu = 2, kKernelRelu6 = 3, kAccumulate = 1, kApplyClamp = 2;
  const size_t relu = result.clamp == kRelu ? kKernelRelu : kKernelRelu6;
  const size_t clamp = result.clamp == kNoClamp ? 0 : relu;
  const size_t flags = result.accumulate ? kApplyClamp | kAccumulate : kApplyClamp;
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
#endif

void MultiplyBlock(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
                   const MatmulOutput &result) {
#if defined(__x86_64__)
  if (kCpu.avx512) return MultiplyAvx512(a, a_stride, rows, b, first_row, depth, result);
#endif
  baseline::MultiplyFloats({a, b.data + first_row * kPanelColumns, rows, depth, b.columns, a_stride, b.depth, result});
}

}  // namespace

size_t Panels::Floats(size_t depth, size_t columns) { return depth * RoundUp(columns, kPanelColumns); }

bool Panels::IsOnePanel(size_t columns, size_t stride) {
  return columns <= PanelColumns() && stride == PanelWidth(columns);
}

void Panels::Pack(Matrix from, size_t first_row, size_t rows) const {
  if (from.column_stride != 1) {
    for (size_t left = 0; left < columns; left += PanelColumns()) {
      const size_t width = PanelWidth(columns - left);
      Transpose(from.At(0, left).data, from.column_stride, std::min(width, columns - left), rows,
                data + left * depth + first_row * width, width);
    }
    return;
  }
  // A row-major source goes a few rows at a time, so that it is read nearly in the order of memory.
  constexpr size_t kBand = kLanes == 4 ? 16 : 4;
  for (size_t top = 0; top < rows; top += kBand) {
    for (size_t column = 0; column < columns; column += kPanelColumns) {
      const size_t left = column & -PanelColumns(), width = PanelWidth(columns - left);
      float *to = data + left * depth + (first_row + top) * width + column - left;
      const float *numbers = from.At(top, column).data;
      // The results of the spare lanes are never stored, so those may hold whatever follows a row.
      for (size_t count = std::min(kBand, rows - top); count > 0; --count, numbers += from.row_stride, to += width) {
        __builtin_prefetch(numbers + kBand * from.row_stride);
        Vector line[kPanelColumns / kLanes];
        for (size_t v = 0; v < std::size(line); ++v) line[v] = Load(numbers + v * kLanes);
        for (size_t v = 0; v < std::size(line); ++v) Store(to + v * kLanes, line[v]);
      }
    }
  }
}

void Multiply(const float *a, size_t a_stride, size_t rows, const Panels &b, size_t first_row, size_t depth,
              const MatmulOutput &result) {
  for (size_t done = 0; done < depth;) {
    const size_t block = NextDepthBlock(depth - done);
    MultiplyBlock(a + done, a_stride, rows, b, first_row + done, block, result.Term(done == 0, done + block == depth));
    done += block;
  }
}

void FillWithBias(size_t rows, size_t columns, const MatmulOutput &result) {
  for (size_t row = 0; row < rows; ++row) {
    float *to = result.At(row, 0).data;
    for (size_t column = 0; column < columns; ++column)
      to[column] = result.bias ? result.clamp.Apply(result.bias[column]) : 0;
  }
}

}  // namespace bridge

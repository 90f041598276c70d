#include "tuned/kernels/int8_matmul.h"

#if !defined(__x86_64__)
#include <sys/auxv.h>
#endif

#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

constexpr size_t kWidth = Panels::kBlock;

// Whether this CPU multiplies whole numbers faster than floats.
bool HasDots() {
#if defined(__x86_64__)
  return !avx512 || __builtin_cpu_supports("avx512vnni");
#else
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}

void MultiplyDecoded(ThreadPool &pool, const Product &product, const Codes &b, bool turned) {
  constexpr size_t kDepthBlock = 256;
  const size_t depth = product.depth;
  pool.Split(product.columns, kWidth, product.cost(), [&](size_t first, size_t end, Scratch &scratch) {
    for (size_t done = 0; done < depth;) {
      const size_t piece = depth - done < 3 * kDepthBlock / 2 ? depth - done : kDepthBlock, stride = piece + 16;
      float *plain = scratch.Floats(Scratch::kImage, kWidth * stride);
      float *packed = scratch.Floats(Scratch::kRight, Panels::Floats(piece, kWidth));
      for (size_t left = first; left < end; left += kWidth) {
        const size_t width = std::min(kWidth, end - left);
        const Panels panels{packed, piece, width};
        if (turned) {
          b.Decode(left, done, width, piece, plain, stride);
          panels.Pack({plain, 1, stride}, 0, piece);
        } else if (Panels::IsOnePanel(width, width)) {
          b.Decode(done, left, piece, width, packed, width);
        } else {
          b.Decode(done, left, piece, width, plain, kWidth);
          panels.Pack({plain, kWidth, 1}, 0, piece);
        }
        Product{product.a.At(0, done),
                {},
                product.rows,
                piece,
                width,
                product.result.At(0, left).Term(done == 0, done + piece == depth),
                packed}
            .Compute(scratch);
      }
      done += piece;
    }
  });
}

struct Range {
  size_t first, end;
  size_t size() const { return end - first; }
  Range Part(size_t from, size_t most) const { return {from, std::min(end, from + most)}; }
};

// The codes that one pass over the rows reads.
struct Block {
  Block(const Codes &b, bool turned, Range depth, Range columns)
      : data(b.data + (turned ? columns.first * b.columns + depth.first : depth.first * b.columns + columns.first)),
        lines((turned ? columns : depth).size()),
        length((turned ? depth : columns).size()) {}

  const int8_t *data;
  size_t lines, length;
};

// Rounds each piece of a row of `a` to 16 bits, far finer than the codes. Sums of those are exact.
// It stops, and gives false, at a number that cannot be rounded.
bool MultiplyRounded(const Product &product, const Codes &b, bool turned, Range rows, Range columns, Scratch &scratch) {
  const auto round = BRIDGE_WIDEST(Round);
  const auto multiply = BRIDGE_WIDEST(MultiplyWords);
  const Range depth{0, product.depth};
  const size_t longest = RoundUp(CeilDiv(depth.end, CeilDiv(depth.end, kMostWordDepth)), 16);
  auto *words = reinterpret_cast<int32_t *>(scratch.Floats(Scratch::kLeft, rows.size() * longest / 2));
  auto *panel = reinterpret_cast<int32_t *>(scratch.Floats(Scratch::kRight, (longest + 32) * kWidth / 2));
  auto *rounded = reinterpret_cast<Rounded *>(scratch.Floats(Scratch::kTile, 2 * rows.size()));
  const bool scales_depth = b.by_row != turned;
  for (Range piece = depth.Part(0, longest); piece.size(); piece = depth.Part(piece.end, longest)) {
    const float *scales = scales_depth ? b.scales + piece.first : nullptr;
    for (size_t row = 0; row < rows.size(); ++row) {
      const float *x = product.a.At(rows.first + row, piece.first).data;
      rounded[row] =
          round({x, scales, piece.size(), x + 3 * product.a.row_stride, words + row * RoundUp(piece.size(), 16) / 2});
      if (!rounded[row].unit) return false;
    }
    for (Range part = columns.Part(columns.first, kWidth); part.size(); part = columns.Part(part.end, kWidth)) {
      const Block next = part.end < columns.end
                             ? Block(b, turned, piece, columns.Part(part.end, kWidth))
                             : Block(b, turned, depth.Part(piece.end, longest), columns.Part(columns.first, kWidth));
      Lookahead ahead(next.data, next.lines, next.length, b.columns, rows.size() * kWidth);
      const Result y = product.result.At(rows.first, part.first).Term(piece.first == 0, piece.end == depth.end);
      const Bounds bounds(y.clamp);
      multiply({words, rounded, Block(b, turned, piece, part).data, scales_depth ? nullptr : b.scales + part.first,
                y.bias, turned, y.add, rows.size(), piece.size(), part.size(), b.columns, y.stride, bounds.low,
                bounds.high, panel, y.data},
               ahead);
    }
  }
  return true;
}

}  // namespace

void MultiplyCodes(ThreadPool &pool, const Product &product, const Codes &b, bool turned) {
  constexpr size_t kNarrow = 32, kFewRows = 48, kMostRows = 384;
  const bool pays = HasDots() && product.a.column_stride == 1 && std::min(product.depth, product.columns) >= kNarrow;
  if (!pays || !b.dense) return MultiplyDecoded(pool, product, b, turned);
  // Each part rounds its rows and packs its columns. The result does not depend on the cut.
  const size_t threads = pool.Threads(product.cost() / 2), rows = product.rows, columns = product.columns;
  const size_t down = rows < threads * kFewRows ? 1 : RoundUp(CeilDiv(rows, kMostRows), threads);
  const size_t height = RoundUp(CeilDiv(rows, down), 2),
               width = RoundUp(CeilDiv(columns, CeilDiv(threads, down)), kWidth);
  const size_t across = CeilDiv(columns, width);
  std::atomic<bool> rounded = true;
  pool.Run(CeilDiv(rows, height) * across, product.cost() / 2, [&](size_t part, Scratch &scratch) {
    if (!MultiplyRounded(product, b, turned, Range{0, rows}.Part(part / across * height, height),
                         Range{0, columns}.Part(part % across * width, width), scratch))
      rounded = false;
  });
  if (!rounded) MultiplyDecoded(pool, product, b, turned);
}

}  // namespace bridge

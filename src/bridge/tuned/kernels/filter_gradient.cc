// The gradient of a convolution's filters. Unless they are depthwise, it is a matmul of dy and x whose depth is every
// pixel of the batch.
#include "tuned/kernels/convolution.h"
#include "tuned/kernels/copying.h"
#include "tuned/kernels/matmul.h"

namespace bridge {
namespace {

// With few channels or images, one tap is too little work for a matmul. So the windows are copied out as the rows of a
// matrix (im2col), which is multiplied by the transposed dy.
void GradientByWindows(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  constexpr size_t kBandPixels = 256;
  const size_t filter_size = window.taps() * window.group_inputs(), filter_count = window.group_outputs();
  const size_t width = window.x.output, height = window.y.output, band = std::min(height, CeilDiv(kBandPixels, width));
  // Each part sums over some of the images into its own copy of the filters, so large filters get few parts.
  const size_t parts = std::min<size_t>(window.batch, filter_count * filter_size > kLargeFilters ? 2 : 8);
  const double cost =
      MatmulCost(window.multiplications()) + MemoryCost(window.batch * window.output_pixels() * filter_size);
  const auto compute_part = [&](size_t part, float *sum, Scratch &scratch) {
    WindowCopier copier(window, x, band, scratch);
    std::fill_n(sum, window.out_channels * filter_size, 0.f);
    for (size_t image = window.batch * part / parts; image < window.batch * (part + 1) / parts; ++image) {
      for (size_t group = 0; group < window.groups; ++group) {
        MatmulOutput result{sum + group * filter_count * filter_size, filter_size};
        result.accumulate = true;
        for (size_t top = image * height; top < (image + 1) * height; top += band) {
          const size_t rows = std::min(band, (image + 1) * height - top);
          const Matrix gradient{dy + top * width * window.out_channels + group * filter_count, 1, window.out_channels};
          const Matrix windows{copier.Copy(group, top, rows), copier.stride, 1};
          Matmul{gradient, windows, filter_count, rows * width, filter_size, result}.Compute(scratch);
        }
      }
    }
  };
  SumOfParts(pool, parts, window.out_channels * filter_size, cost, filters, compute_part);
}

// Lays out dy and x once with the batch innermost. The pixels that a tap connects in one row are then contiguous in
// both, so each tap is one matmul for each row, and padding costs nothing.
void GradientByTaps(ThreadPool &pool, const Window &window, size_t group, const float *dy, const float *x,
                    float *filters) {
  const WindowAxis &down = window.y, &across = window.x;
  const size_t batch = window.batch, channels = window.group_inputs(), filter_count = window.group_outputs();
  // The columns of x are sorted by their remainder modulo the stride, so that those of one tap stay contiguous.
  const size_t phase_width = CeilDiv(across.input, across.stride);
  const size_t width = phase_width * across.stride;
  const auto packed_row = [&](size_t row, size_t column) {
    return (row * width + column % across.stride * phase_width + column / across.stride) * batch;
  };
  const size_t depth = down.input * width * batch;
  const size_t dy_stride = RoundUp(window.output_pixels() * batch, kLineFloats) + kLineFloats;
  float *dy_transposed = pool.Workspace(filter_count * dy_stride + Panels::Floats(depth, channels));
  const Panels x_panels{dy_transposed + filter_count * dy_stride, depth, channels};

  const auto transpose_dy = [&](size_t first, size_t end, Scratch &) {
    for (size_t pixel = first; pixel < end; ++pixel) {
      Transpose(dy + pixel * window.out_channels + group * filter_count, window.output_pixels() * window.out_channels,
                batch, filter_count, dy_transposed + pixel * batch, dy_stride);
    }
  };
  pool.ForRanges(window.output_pixels(), 1, MemoryCost(2.0 * filter_count * dy_stride), transpose_dy);
  const auto pack_x = [&](size_t first, size_t end, Scratch &) {
    for (size_t pixel = first; pixel < end; ++pixel) {
      const Matrix images{x + pixel * window.in_channels + group * channels, window.input_pixels() * window.in_channels,
                          1};
      x_panels.Pack(images, packed_row(pixel / across.input, pixel % across.input), batch);
    }
  };
  pool.ForRanges(window.input_pixels(), 1, MemoryCost(1.0 * depth * channels), pack_x);

  // A task computes one row of taps, for a band of the filters and a block of the channels. There are two bands if
  // possible. It goes through the images' rows once, so that each is in the cache for all those taps.
  constexpr size_t kMaxBand = 48, kBandGrain = 6;
  const size_t band = filter_count < 2 * kMaxBand ? RoundUp(CeilDiv(filter_count, 2), kBandGrain) : kMaxBand;
  const size_t bands = CeilDiv(filter_count, band);
  const size_t blocks = CeilDiv(channels, Panels::kBlock);
  const size_t filter_size = window.taps() * channels;
  const MatmulOutput group_filters{filters + group * filter_count * filter_size, filter_size};
  const auto multiply = [&](size_t task, Scratch &) {
    const int tap_y = task % down.filter;
    const size_t left = task / down.filter % blocks * Panels::kBlock;
    const size_t top = task / down.filter / blocks * band, height = std::min(band, filter_count - top);
    const Panels block = x_panels.ColumnBlock(left, Panels::kBlock);
    const WindowAxis::Range rows = down.ValidOutputs(tap_y);
    for (int row = rows.first; row < std::max(rows.end, rows.first + 1); ++row) {
      for (int tap_x = 0; tap_x < across.filter; ++tap_x) {
        const WindowAxis::Range columns = across.ValidOutputs(tap_x);
        const MatmulOutput result = group_filters.At(top, (tap_y * across.filter + tap_x) * channels + left);
        if (rows.first == rows.end || columns.first == columns.end) {  // The tap meets only padding.
          FillWithBias(height, block.columns, result);
          continue;
        }
        const float *gradient = dy_transposed + top * dy_stride + (row * across.output + columns.first) * batch;
        const size_t first_row = packed_row(down.InputAt(row, tap_y), across.InputAt(columns.first, tap_x));
        Multiply(gradient, dy_stride, height, block, first_row, (columns.end - columns.first) * batch,
                 result.Term(row == rows.first, /*is_last=*/false));
      }
    }
  };
  pool.ForEach(bands * blocks * down.filter, MatmulCost(window.multiplications() / window.groups), multiply);
}

// Each tap sums over the rectangle of pixels that it connects, a band of rows at a time.
void DepthwiseGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  constexpr size_t kMaxParts = 8, kBandFloats = 2048;
  const WindowAxis &down = window.y, &across = window.x;
  const size_t channels = window.in_channels, stride = RoundUp(channels, kMaxLanes);
  const size_t dy_row = across.output * channels, x_row = across.input * channels;
  const int band = std::max<size_t>(kBandFloats / x_row, 1);  // It stays in the L1 cache while all taps read it.
  std::vector<WindowAxis::Range> rows, columns;
  for (int tap = 0; tap < down.filter; ++tap) rows.push_back(down.ValidOutputs(tap));
  for (int tap = 0; tap < across.filter; ++tap) columns.push_back(across.ValidOutputs(tap));
  // Adds what one band of one image contributes to `by_tap`, which has a row of channels for each tap.
  const auto add_band = [&](size_t image, int top, float *by_tap) {
    for (int tap_y = 0; tap_y < down.filter; ++tap_y) {
      const int first = std::max(top, rows[tap_y].first), end = std::min(top + band, rows[tap_y].end);
      for (int tap_x = 0; first < end && tap_x < across.filter; ++tap_x) {
        const auto [left, right] = columns[tap_x];
        if (left == right) continue;
        const float *gradient = dy + (image * down.output + first) * dy_row + left * channels;
        const float *input =
            x + (image * down.input + down.InputAt(first, tap_y)) * x_row + across.InputAt(left, tap_x) * channels;
        const size_t height = end - first, width = right - left;
        float *total = by_tap + (tap_y * across.filter + tap_x) * stride;
        const TapGradientArgs args{
            gradient, input, height, width, channels, dy_row, down.stride * x_row, across.stride * channels, total};
        BRIDGE_WIDEST(AddTapGradient)(args);
      }
    }
  };
  const size_t parts = std::min(window.batch, kMaxParts);  // Each part sums over some of the images.
  const double cost = MatmulCost(window.matmul_equivalents()) + MemoryCost(window.floats());
  SumOfParts(pool, parts, channels * window.taps(), cost, filters, [&](size_t part, float *result, Scratch &scratch) {
    float *by_tap = scratch.Floats(Scratch::kColumns, window.taps() * stride);
    std::fill_n(by_tap, window.taps() * stride, 0.f);
    for (size_t image = window.batch * part / parts; image < window.batch * (part + 1) / parts; ++image) {
      for (int top = 0; top < down.output; top += band) add_band(image, top, by_tap);
    }
    Transpose(by_tap, stride, window.taps(), channels, result, window.taps());
  });
}

}  // namespace

bool SumsByTaps(const Window &window) {
  constexpr size_t kMinChannelsForTaps = 16, kMinImagesForTaps = 4;
  return window.group_inputs() >= kMinChannelsForTaps && window.batch >= kMinImagesForTaps;
}

void FilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  if (window.depthwise()) return DepthwiseGradient(pool, window, dy, x, filters);
  if (window.pointwise() && window.groups == 1) {
    const Matrix dy_transposed{dy, 1, window.out_channels}, pixels{x, window.in_channels, 1};
    const size_t depth = window.batch * window.input_pixels();
    const Matmul matmul{
        dy_transposed, pixels, window.out_channels, depth, window.in_channels, {filters, window.in_channels}};
    matmul.Compute(pool);
  } else if (!SumsByTaps(window)) {
    GradientByWindows(pool, window, dy, x, filters);
  } else {
    for (size_t group = 0; group < window.groups; ++group) GradientByTaps(pool, window, group, dy, x, filters);
  }
}

}  // namespace bridge

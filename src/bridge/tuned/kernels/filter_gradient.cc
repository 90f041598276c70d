// The gradient of a convolution's filters: a product whose depth is every pixel of the batch.
#include "tuned/kernels/convolution.h"
#include "tuned/kernels/copying.h"
#include "tuned/kernels/matmul.h"

namespace bridge {
namespace {

// With few channels a tap is too narrow for a product, so the windows are copied out side by side.
void ByWindows(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  const WindowCopier copier(window);
  const size_t size = copier.size, count = window.group_outputs();
  const size_t parts = std::min<size_t>(window.batch, count * size > 1 << 16 ? 2 : 8);
  const double cost = ProductCost(window.multiplications()) + MovingCost(window.batch * window.output_pixels() * size);
  SumOfParts(pool, parts, window.outputs * size, cost, filters, [&](size_t part, float *sum, Scratch &scratch) {
    float *padded = scratch.Floats(Scratch::kImage, window.y.padded() * window.x.padded() * window.group_inputs());
    float *windows = scratch.Floats(Scratch::kColumns, copier.band * window.x.output * copier.stride);
    std::fill_n(sum, window.outputs * size, 0.f);
    for (size_t item = window.batch * part / parts * window.groups;
         item < window.batch * (part + 1) / parts * window.groups; ++item) {
      const size_t image = item / window.groups, group = item % window.groups;
      PadImage(window, x + image * window.input_pixels() * window.inputs, group, padded);
      for (size_t top = 0; top < static_cast<size_t>(window.y.output); top += copier.band) {
        const size_t rows = std::min(copier.band, window.y.output - top);
        copier.Copy(padded, top, rows, windows);
        const float *gradient =
            dy + (image * window.output_pixels() + top * window.x.output) * window.outputs + group * count;
        const Result result{sum + group * count * size, size, nullptr, Clamp::kNone, true};
        Product{{gradient, 1, window.outputs}, {windows, copier.stride, 1}, count, rows * window.x.output, size, result}
            .Compute(scratch);
      }
    }
  });
}

// Both images are laid out once with the batch innermost. The pixels that a tap pairs in one row are then a run of
// memory in each, and padding costs nothing.
void ByTaps(ThreadPool &pool, const Window &window, size_t group, const float *dy, const float *x, float *filters) {
  const Axis &down = window.y, &across = window.x;
  const size_t batch = window.batch, channels = window.group_inputs(), count = window.group_outputs();
  // The columns that a stride skips are stored apart.
  const size_t phase_width = CeilDiv(across.input, across.stride), width = phase_width * across.stride;
  const auto place = [&](size_t row, size_t column) {
    return (row * width + column % across.stride * phase_width + column / across.stride) * batch;
  };
  const size_t depth = down.input * width * batch, turned_stride = RoundUp(window.output_pixels() * batch, 16) + 16;
  float *turned = pool.Shared(count * turned_stride + Panels::Floats(depth, channels));
  const Panels panels{turned + count * turned_stride, depth, channels};
  pool.Split(window.output_pixels(), 1, MovingCost(2.0 * count * turned_stride),
             [&](size_t first, size_t end, Scratch &) {
               for (size_t pixel = first; pixel < end; ++pixel) {
                 Transpose(dy + pixel * window.outputs + group * count, window.output_pixels() * window.outputs, batch,
                           count, turned + pixel * batch, turned_stride);
               }
             });
  pool.Split(window.input_pixels(), 1, MovingCost(1.0 * depth * channels), [&](size_t first, size_t end, Scratch &) {
    for (size_t pixel = first; pixel < end; ++pixel) {
      panels.Pack({x + pixel * window.inputs + group * channels, window.input_pixels() * window.inputs, 1},
                  place(pixel / across.input, pixel % across.input), batch);
    }
  });

  const size_t blocks = CeilDiv(channels, Panels::kBlock), band = count < 96 ? RoundUp(CeilDiv(count, 2), 6) : 48,
               bands = CeilDiv(count, band);
  const size_t size = window.taps() * channels;
  pool.Run(bands * blocks * window.taps(), ProductCost(window.multiplications() / window.groups),
           [&](size_t task, Scratch &scratch) {
             const size_t tap = task % window.taps(), left = task / window.taps() % blocks * Panels::kBlock,
                          top = task / window.taps() / blocks * band;
             const int tap_y = tap / across.filter, tap_x = tap % across.filter;
             const Axis::Range rows = down.Reach(tap_y), columns = across.Reach(tap_x);
             const Panels block = panels.Columns(left, Panels::kBlock);
             const Result result = Result{filters + group * count * size, size}.At(top, tap * channels + left);
             const size_t height = std::min(band, count - top);
             if (rows.first == rows.end || columns.first == columns.end)
               return MultiplyNothing(height, block.columns, result);
             for (int row = rows.first; row < rows.end; ++row) {
               const float *gradient = turned + top * turned_stride + (row * across.output + columns.first) * batch;
               Multiply(gradient, turned_stride, height, block,
                        place(down.InputAt(row, tap_y), across.InputAt(columns.first, tap_x)),
                        (columns.end - columns.first) * batch, result.Term(row == rows.first, false), scratch);
             }
           });
}

}  // namespace

void FilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters) {
  if (window.pointwise() && window.groups == 1) {
    const size_t pixels = window.batch * window.input_pixels();
    return Product{{dy, 1, window.outputs}, {x, window.inputs, 1},   window.outputs, pixels,
                   window.inputs,           {filters, window.inputs}}
        .Compute(pool);
  }
  if (window.group_inputs() < 32 || window.batch < 8) return ByWindows(pool, window, dy, x, filters);
  for (size_t group = 0; group < window.groups; ++group) ByTaps(pool, window, group, dy, x, filters);
}

}  // namespace bridge

// Max pooling with channels along the lanes of a vector. The library's is scalar below 8 channels, and its gradient
// always is.
#include "tuned/kernels/kernels.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

bool CoversExactly(const WindowAxis &axis) {
  return axis.filter == axis.stride && axis.pad == 0 && axis.input == axis.output * axis.stride;
}

// Calls body(maximum, for_inputs, the output's offset, lanes to store) for each window and vector of channels in those
// rows of the batch's output. for_inputs(visit) calls visit(offset) for each of the window's pixels inside the image.
template <class Body>
__attribute__((flatten)) void ForWindows(const Window window, const float *x, size_t first_row, size_t end_row,
                                         Body body) {
  const size_t channels = window.in_channels, input_row = window.x.input * channels;
  // A whole store is faster. It may spill into the row's next pixels, if those are written later.
  const bool may_spill = channels < kLanes && CoversExactly(window.x) && CoversExactly(window.y);
  const int spilling_columns = may_spill ? window.x.output - CeilDiv(kLanes, channels) : 0;
  size_t output = first_row * window.x.output * channels;
  for (size_t row = first_row; row < end_row; ++row) {
    const auto [top, bottom] = window.y.InputsOf(row % window.y.output);
    const size_t row_start = (row / window.y.output * window.y.input + top) * input_row;
    for (int column = 0; column < window.x.output; ++column, output += channels) {
      const auto [left, right] = window.x.InputsOf(column);
      const size_t corner = row_start + left * channels;
      const auto run = [&](int height, int width) {
        for (size_t channel = 0; channel < channels; channel += kLanes) {
          const auto for_inputs = [&](auto visit) {
            for (int i = 0; i < height; ++i) {
              for (int j = 0; j < width; ++j) visit(corner + i * input_row + j * channels + channel);
            }
          };
          Vector maximum = Splat(-kInfinity);  // The comparison skips NaN.
          for_inputs([&](size_t input) { maximum = Load(x + input) > maximum ? Load(x + input) : maximum; });
          body(maximum, for_inputs, output + channel,
               column < spilling_columns ? kLanes : std::min(kLanes, channels - channel));
        }
      };
      // The usual sizes get unrolled loops.
      if (bottom - top == 2 && right - left == 2) {
        run(2, 2);
      } else if (bottom - top == 3 && right - left == 3) {
        run(3, 3);
      } else {
        run(bottom - top, right - left);
      }
    }
  }
}

template <bool kOverlaps>
void RouteGradient(const Window &window, size_t first_row, size_t end_row, const float *x, const float *dy, float *dx) {
  ForWindows(window, x, first_row, end_row, [=](Vector maximum, auto for_inputs, size_t output, size_t lanes) {
    Vector unclaimed = Load(dy + output);  // It holds dy in the lanes whose maximum has not been met yet.
    for_inputs([&](size_t input) {
      const IntVector is_maximum = Load(x + input) == maximum;
      const Vector gradient = is_maximum ? unclaimed : Vector{};
      StoreFirst(dx + input, kOverlaps ? Load(dx + input) + gradient : gradient, lanes);
      unclaimed = is_maximum ? Vector{} : unclaimed;
    });
  });
}

}  // namespace

void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y) {
  const auto store = [y](Vector maximum, auto, size_t output, size_t lanes) { StoreFirst(y + output, maximum, lanes); };
  pool.ForRanges(window.batch * window.y.output, 1, MemoryCost(window.floats()),
                 [&](size_t first, size_t end, Scratch &) { ForWindows(window, x, first, end, store); });
}

void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx) {
  const size_t height = window.y.output, image_floats = window.input_pixels() * window.in_channels;
  const bool overlaps = window.y.filter > window.y.stride || window.x.filter > window.x.stride;
  const bool is_exact = CoversExactly(window.y) && CoversExactly(window.x);
  const auto route_rows = [&](size_t first, size_t end, Scratch &) {
    for (size_t row = first; row < end; row += height) {
      if (!is_exact) std::fill_n(dx + row / height * image_floats, image_floats, 0.f);
      (overlaps ? RouteGradient<true> : RouteGradient<false>)(window, row, std::min(row + height, end), x, dy, dx);
    }
  };
  pool.ForRanges(window.batch * height, is_exact ? 1 : height, MemoryCost(2.0 * window.floats()), route_rows);
}

}  // namespace bridge

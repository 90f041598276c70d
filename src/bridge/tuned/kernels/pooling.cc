// Max pooling with channels along the lanes of a vector. The usual 2×2 pool has a faster path of its own.
#include "tuned/kernels/pooling.h"

#include "tuned/kernels/clamp.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// Returns the maximum of a vector of channels over `count` pixels, each `stride` floats long.
inline Vector WindowMaximum(const float *x, size_t stride, const size_t *pixels, size_t count) {
  Vector maximum = Splat(-ClampBounds::kInfinity);
  for (size_t tap = 0; tap < count; ++tap) {
    const Vector value = Load(x + pixels[tap] * stride);
    maximum = value > maximum ? value : maximum;  // NaN is skipped.
  }
  return maximum;
}

// Whether the windows are 2×2 and tile the image exactly.
bool IsTwoByTwo(const Window &window) {
  const auto halves = [](const WindowAxis &axis) {
    return axis.filter == 2 && axis.stride == 2 && axis.InputAt(0, 0) == 0 && axis.InputAt(0, 1) == 1 &&
           axis.input == 2 * axis.output;
  };
  return halves(window.y) && halves(window.x);
}

// Calls body(the four inputs' offsets, the output's offset, lanes to store) for each window and vector of channels.
template <class Body>
void ForTwoByTwoWindows(ThreadPool &pool, const Window &window, Body body) {
  const size_t channels = window.in_channels, width = window.x.output;
  const size_t input_row = 2 * width * channels;
  pool.ForRanges(
      window.batch * window.y.output, 1, MemoryCost(window.floats()), [=](size_t first, size_t end, Scratch &) {
        for (size_t row = first; row < end; ++row) {
          for (size_t column = 0; column < width; ++column) {
            for (size_t channel = 0; channel < channels; channel += kLanes) {
              const size_t corner = 2 * (row * input_row + column * channels) + channel;
              const size_t offsets[] = {corner, corner + channels, corner + input_row, corner + input_row + channels};
              // A whole store is faster. It may spill into the row's next pixels, which are written later.
              const bool may_spill = (width - column - 1) * channels >= kLanes && channels < kLanes;
              body(offsets, (row * width + column) * channels + channel,
                   may_spill ? kLanes : std::min(kLanes, channels - channel));
            }
          }
        }
      });
}

// Lists the input pixels of each window, without those in the padding.
class WindowWalker {
 public:
  explicit WindowWalker(const Window &window)
      : window_(window), rows_(window.y.TapsOfOutputs()), columns_(window.x.TapsOfOutputs()) {}

  // Calls body(offset of the output, count) for each window of that image, with its pixels' indices in `pixels`.
  template <class Body>
  void ForEach(size_t image, size_t *pixels, Body body) const {
    size_t output = image * window_.output_pixels() * window_.in_channels;
    for (const std::vector<Tap> &down : rows_) {
      for (const std::vector<Tap> &across : columns_) {
        size_t count = 0;
        for (const Tap &row : down) {
          for (const Tap &column : across)
            pixels[count++] = static_cast<size_t>(row.image) * window_.x.input + column.image;
        }
        body(output, count);
        output += window_.in_channels;
      }
    }
  }

 private:
  const Window &window_;
  const Taps rows_, columns_;
};

}  // namespace

void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y) {
  if (IsTwoByTwo(window)) {
    return ForTwoByTwoWindows(pool, window, [=](const size_t *offsets, size_t output, size_t lanes) {
      StoreFirst(y + output, WindowMaximum(x, 1, offsets, 4), lanes);
    });
  }
  const WindowWalker walker(window);
  pool.ForRanges(window.batch, 1, MemoryCost(2.0 * window.floats()), [&](size_t first, size_t end, Scratch &) {
    const size_t channels = window.in_channels;
    std::vector<size_t> storage(window.taps());
    size_t *pixels = storage.data();
    for (size_t image = first; image < end; ++image) {
      const float *input = x + image * window.input_pixels() * channels;
      walker.ForEach(image, pixels, [=](size_t output, size_t count) {
        for (size_t channel = 0; channel < channels; channel += kLanes) {
          const Vector maximum = WindowMaximum(input + channel, channels, pixels, count);
          StoreFirst(y + output + channel, maximum, std::min(kLanes, channels - channel));
        }
      });
    }
  });
}

// In both paths, `unclaimed` holds dy in the lanes whose maximum has not been met yet.
void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx) {
  if (IsTwoByTwo(window)) {
    return ForTwoByTwoWindows(pool, window, [=](const size_t *offsets, size_t output, size_t lanes) {
      const Vector maximum = WindowMaximum(x, 1, offsets, 4);
      Vector unclaimed = Load(dy + output);
      for (size_t tap = 0; tap < 4; ++tap) {
        const IntVector is_maximum = Load(x + offsets[tap]) == maximum;
        StoreFirst(dx + offsets[tap], is_maximum ? unclaimed : Vector{}, lanes);
        unclaimed = is_maximum ? Vector{} : unclaimed;
      }
    });
  }
  const WindowWalker walker(window);
  pool.ForRanges(window.batch, 1, MemoryCost(2.0 * window.floats()), [&](size_t first, size_t end, Scratch &scratch) {
    const size_t channels = window.in_channels, image_pixels = window.input_pixels();
    const size_t stride = RoundUp(channels, kLanes);
    std::vector<size_t> storage(window.taps());
    size_t *pixels = storage.data();
    for (size_t image = first; image < end; ++image) {
      const float *input = x + image * image_pixels * channels;
      float *result = dx + image * image_pixels * channels;
      // Windows may overlap, so gradients are summed. That takes whole vectors, in a padded copy if need be.
      float *sums = stride == channels ? result : scratch.Floats(Scratch::kImage, image_pixels * stride);
      std::fill_n(sums, image_pixels * stride, 0.f);
      walker.ForEach(image, pixels, [=](size_t output, size_t count) {
        for (size_t channel = 0; channel < channels; channel += kLanes) {
          const Vector maximum = WindowMaximum(input + channel, channels, pixels, count);
          Vector unclaimed = Load(dy + output + channel);
          for (size_t tap = 0; tap < count; ++tap) {
            const IntVector is_maximum = Load(input + pixels[tap] * channels + channel) == maximum;
            float *sum = sums + pixels[tap] * stride + channel;
            Store(sum, Load(sum) + (is_maximum ? unclaimed : Vector{}));
            unclaimed = is_maximum ? Vector{} : unclaimed;
          }
        }
      });
      if (sums == result) continue;
      for (size_t pixel = 0; pixel < image_pixels; ++pixel) {
        for (size_t channel = 0; channel < channels; channel += kLanes)
          StoreFirst(result + pixel * channels + channel, Load(sums + pixel * stride + channel),
                     std::min(kLanes, channels - channel));
      }
    }
  });
}

}  // namespace bridge

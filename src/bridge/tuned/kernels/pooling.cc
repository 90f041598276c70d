#include "tuned/kernels/pooling.h"

#include "tuned/simd/lanes.h"

namespace bridge {
namespace {

// Calls body(image, output pixel, offsets of the window's pixels, their count) for every output.
template <class Begin, class Body>
void ForWindows(ThreadPool &pool, const Window &window, Begin begin_image, Body body) {
  const Taps rows = window.y.OfOutputs(), columns = window.x.OfOutputs();
  pool.Split(window.batch, 1, MovingCost(2.0 * window.floats()), [&](size_t first, size_t end, Scratch &scratch) {
    std::vector<size_t> offsets(window.taps());
    for (size_t image = first; image < end; ++image) {
      const auto state = begin_image(image, scratch);
      size_t output = image * window.output_pixels() * window.inputs;
      for (const std::vector<Tap> &down : rows) {
        for (const std::vector<Tap> &across : columns) {
          size_t count = 0;
          for (const Tap &row : down) {
            for (const Tap &column : across)
              offsets[count++] = static_cast<size_t>(row.image) * window.x.input + column.image;
          }
          body(state, output, offsets.data(), count);
          output += window.inputs;
        }
      }
      state.Finish();
    }
  });
}

struct Image {
  const float *x;
  float *sums = nullptr, *dx = nullptr;
  size_t pixels = 0, channels = 0, stride = 0;

  void Finish() const {
    if (sums == dx) return;
    for (size_t pixel = 0; pixel < pixels; ++pixel) {
      ForChannels(channels, [&](auto vectors, int channel, int count) {
        for (int v = 0; v < vectors; ++v)
          Store(dx + pixel * channels + channel + v * kLanes, Load(sums + pixel * stride + channel + v * kLanes),
                count);
      });
    }
  }
};

inline Lanes Largest(const float *x, size_t channels, const size_t *offsets, size_t count) {
  Lanes best = Lanes{} - Bounds::kInfinity;
  for (size_t tap = 0; tap < count; ++tap) {
    const Lanes value = Load(x + offsets[tap] * channels);
    best = value > best ? value : best;
  }
  return best;
}

// The usual pool. Each pixel is in just one window of two by two.
bool Halves(const Window &window) {
  const auto halves = [](const Axis &axis) {
    return axis.filter == 2 && axis.stride == 2 && axis.InputAt(0, 0) == 0 && axis.InputAt(0, 1) == 1 &&
           axis.input == 2 * axis.output;
  };
  return halves(window.y) && halves(window.x);
}

// Calls body(offsets of the four inputs, offset of the output, lanes in use).
template <class Body>
void ForQuarters(ThreadPool &pool, const Window &window, Body body) {
  const size_t channels = window.inputs, width = window.x.output, line = 2 * width * channels;
  pool.Split(window.batch * window.y.output, 1, MovingCost(window.floats()), [=](size_t first, size_t end, Scratch &) {
    for (size_t row = first; row < end; ++row) {
      for (size_t column = 0; column < width; ++column) {
        for (size_t channel = 0; channel < channels; channel += kLanes) {
          const size_t corner = 2 * (row * line + column * channels) + channel;
          const size_t offsets[] = {corner, corner + channels, corner + line, corner + line + channels};
          // Spare lanes may spill into the next pixels of the row, which are written later.
          const bool spills = (width - column - 1) * channels >= kLanes && channels < kLanes;
          body(offsets, (row * width + column) * channels + channel,
               spills ? kLanes : std::min<size_t>(kLanes, channels - channel));
        }
      }
    }
  });
}

}  // namespace

void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y) {
  if (Halves(window)) {
    return ForQuarters(pool, window, [=](const size_t *offsets, size_t output, int count) {
      Store(y + output, Largest(x, 1, offsets, 4), count);
    });
  }
  const size_t channels = window.inputs;
  const auto begin = [&](size_t image, Scratch &) { return Image{x + image * window.input_pixels() * channels}; };
  ForWindows(pool, window, begin, [=](const Image &image, size_t output, const size_t *offsets, size_t taps) {
    for (size_t channel = 0; channel < channels; channel += kLanes) {
      Store(y + output + channel, Largest(image.x + channel, channels, offsets, taps),
            std::min<size_t>(kLanes, channels - channel));
    }
  });
}

void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx) {
  if (Halves(window)) {
    return ForQuarters(pool, window, [=](const size_t *offsets, size_t output, int count) {
      const Lanes best = Largest(x, 1, offsets, 4);
      Lanes left = Load(dy + output);
      for (size_t tap = 0; tap < 4; ++tap) {
        const auto wins = Load(x + offsets[tap]) == best;
        Store(dx + offsets[tap], wins ? left : Lanes{}, count);
        left = wins ? Lanes{} : left;
      }
    });
  }
  const size_t channels = window.inputs, stride = RoundUp(channels, kLanes), pixels = window.input_pixels();
  // Sums are kept in whole vectors, apart from the result if its pixels are not.
  const auto begin = [&](size_t image, Scratch &scratch) {
    float *result = dx + image * pixels * channels;
    float *sums = stride == channels ? result : scratch.Floats(Scratch::kImage, pixels * stride);
    std::fill_n(sums, pixels * stride, 0.f);
    return Image{x + image * pixels * channels, sums, result, pixels, channels, stride};
  };
  ForWindows(pool, window, begin, [=](const Image &image, size_t output, const size_t *offsets, size_t taps) {
    for (size_t channel = 0; channel < channels; channel += kLanes) {
      const Lanes best = Largest(image.x + channel, channels, offsets, taps);
      Lanes left = Load(dy + output + channel);
      for (size_t tap = 0; tap < taps; ++tap) {
        const auto wins = Load(image.x + offsets[tap] * channels + channel) == best;
        float *sum = image.sums + offsets[tap] * stride + channel;
        Store(sum, Load(sum) + (wins ? left : Lanes{}));
        left = wins ? Lanes{} : left;
      }
    }
  });
}

}  // namespace bridge

// The geometry of a convolution or a pooling. Images are NHWC and filters OHWI.
#pragma once

#include <cstddef>
#include <vector>

namespace bridge {

// A position in the filter, and the position in the other image that it pairs with.
struct Tap {
  int filter, image;
};
using Taps = std::vector<std::vector<Tap>>;

// The height or the width.
struct Axis {
  int input, output, filter, stride, dilation, pad;

  int InputAt(int position, int tap) const { return position * stride + tap * dilation - pad; }
  // The input with as much padding as the windows reach.
  int padded() const { return (output - 1) * stride + (filter - 1) * dilation + 1; }

  // Padding is left out, and image positions ascend.
  Taps OfOutputs() const {
    Taps taps(output);
    for (int position = 0; position < output; ++position) {
      for (int tap = 0; tap < filter; ++tap) {
        if (const int at = InputAt(position, tap); at >= 0 && at < input) taps[position].push_back({tap, at});
      }
    }
    return taps;
  }
  Taps OfInputs() const {
    Taps taps(input);
    const Taps forward = OfOutputs();
    for (int position = 0; position < output; ++position) {
      for (const Tap &tap : forward[position]) taps[tap.image].push_back({tap.filter, position});
    }
    return taps;
  }

  // The outputs, from `first` up to `end`, for which a tap falls inside the input.
  struct Range {
    int first, end;
  };
  Range Reach(int tap) const {
    Range range{0, output};
    while (range.first < output && InputAt(range.first, tap) < 0) ++range.first;
    while (range.end > range.first && InputAt(range.end - 1, tap) >= input) --range.end;
    return range;
  }
};

struct Window {
  size_t batch, inputs, outputs, groups;  // The last three count channels.
  Axis y, x;

  size_t taps() const { return static_cast<size_t>(y.filter) * x.filter; }
  size_t input_pixels() const { return static_cast<size_t>(y.input) * x.input; }
  size_t output_pixels() const { return static_cast<size_t>(y.output) * x.output; }
  size_t group_inputs() const { return inputs / groups; }
  size_t group_outputs() const { return outputs / groups; }
  double multiplications() const { return 1.0 * batch * output_pixels() * taps() * group_inputs() * outputs; }
  size_t floats() const { return batch * (input_pixels() * inputs + output_pixels() * outputs); }

  bool depthwise() const { return groups > 1 && groups == inputs && groups == outputs; }
  bool pointwise() const {
    return taps() == 1 && y.stride == 1 && x.stride == 1 && y.pad == 0 && x.pad == 0 && y.input == y.output &&
           x.input == x.output;
  }
};

// One image's channels of one group, with the padding written out: [y.padded()][x.padded()][group_inputs()].
void PadImage(const Window &window, const float *image, size_t group, float *padded);

// Copies the windows of a padded image out, one to a row. Only for channels too few to fill a vector.
class WindowCopier {
 public:
  explicit WindowCopier(const Window &window);
  void Copy(const float *padded, size_t top, size_t rows, float *windows) const;

  const size_t size, stride;  // Of one window.
  const size_t band;          // How many rows of the output make a good portion.

 private:
  struct Piece {
    size_t from, to;
  };
  const Window &window_;
  std::vector<Piece> pieces_;  // The vectors that make up a window. Each overwrites the excess of the one before.
};

}  // namespace bridge

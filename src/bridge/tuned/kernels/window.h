// The geometry of a convolution or a pool. Images are NHWC and filters OHWI. A *tap* is one position in a filter.
#pragma once

#include <cstddef>
#include <vector>

namespace bridge {

// Whether a kernel computes a convolution, or the gradient of its input.
enum class Direction { kForward, kBackward };

// Along one axis: a position in the filter, and the position in the source image that is multiplied by it.
struct Tap {
  int filter, image;
};
using Taps = std::vector<std::vector<Tap>>;  // It lists the taps for each position of the result.

// The geometry along the height or the width.
struct WindowAxis {
  int input, output, filter;  // The three lengths.
  int stride, dilation;
  int pad;  // The padding before the input.

  int InputAt(int position, int tap) const { return position * stride + tap * dilation - pad; }
  // The input's length with as much padding as the windows reach.
  int padded() const { return (output - 1) * stride + (filter - 1) * dilation + 1; }

  // Returns the taps of the forward pass. Those in the padding are left out, and image positions ascend.
  Taps TapsOfOutputs() const {
    Taps taps(output);
    for (int position = 0; position < output; ++position) {
      for (int tap = 0; tap < filter; ++tap) {
        const int source = InputAt(position, tap);
        if (source >= 0 && source < input) taps[position].push_back({tap, source});
      }
    }
    return taps;
  }
  // Returns the taps of the backward pass, whose source image is the output's gradient.
  Taps TapsOfInputs() const {
    Taps taps(input);
    const Taps forward = TapsOfOutputs();
    for (int position = 0; position < output; ++position) {
      for (const Tap &tap : forward[position]) taps[tap.image].push_back({tap.filter, position});
    }
    return taps;
  }

  struct Range {
    int first, end;
  };
  // Returns the output positions for which that tap falls inside the input.
  Range ValidOutputs(int tap) const {
    Range range{0, output};
    while (range.first < output && InputAt(range.first, tap) < 0) ++range.first;
    while (range.end > range.first && InputAt(range.end - 1, tap) >= input) --range.end;
    return range;
  }
};

struct Window {
  size_t batch, in_channels, out_channels, groups;
  WindowAxis y, x;
  size_t full_batch;  // The batch size that the file was built for. A choice made by it holds at every batch size.

  size_t taps() const { return static_cast<size_t>(y.filter) * x.filter; }
  size_t input_pixels() const { return static_cast<size_t>(y.input) * x.input; }
  size_t output_pixels() const { return static_cast<size_t>(y.output) * x.output; }
  size_t group_inputs() const { return in_channels / groups; }
  size_t group_outputs() const { return out_channels / groups; }
  double multiplications() const { return 1.0 * batch * output_pixels() * taps() * group_inputs() * out_channels; }
  size_t floats() const { return batch * (input_pixels() * in_channels + output_pixels() * out_channels); }

  bool depthwise() const { return groups > 1 && groups == in_channels && groups == out_channels; }
  bool pointwise() const {
    return taps() == 1 && y.stride == 1 && x.stride == 1 && y.pad == 0 && x.pad == 0 && y.input == y.output &&
           x.input == x.output;
  }
};

// Copies one group's channels of one image, with zeros around them, as [y.padded()][x.padded()][group_inputs()].
void PadImage(const Window &window, const float *image, size_t group, float *padded);

// Copies each window of a padded image into one row of a matrix (im2col). It is meant for few channels or few images.
class WindowCopier {
 public:
  explicit WindowCopier(const Window &window);
  // Copies the windows of `rows` rows of the output, from the row `top` on.
  void Copy(const float *padded, size_t top, size_t rows, float *windows) const;

  const size_t size, stride;  // The floats of one window, and the stride of the matrix's rows.
  const size_t band;          // A good number of output rows to copy at once.

 private:
  // The offsets of eight floats in the image and in a window.
  struct Move {
    size_t from, to;
  };
  const Window &window_;
  std::vector<Move> moves_;  // The moves that make up a window. Each overwrites the excess of the one before.
};

}  // namespace bridge

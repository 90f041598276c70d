// Convolution and its gradients as matmuls, by the method that suits the shapes.
//
// The usual method copies no windows and does no work on padding. The rows of each matmul are a *strip*: evenly spaced
// pixels of the result that have the same taps. They lie along a row, along a column, or across the batch's images.
// A depthwise convolution is no matmul, but has the same strips, for the loops in wide/depthwise_loops.cc.
#pragma once

#include "tuned/kernels/tiles.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/kernels/window.h"

namespace bridge {

constexpr size_t kLargeFilters = 1 << 16;  // More weights than this do not stay in the cache.

class Convolution {
 public:
  // The gradient of the input is a convolution too: of the output's gradient, with the filters mirrored.
  // With `batch_invariant`, the method is the one for the full batch, since each adds in an order of its own.
  Convolution(const Window &window, Direction direction, bool batch_invariant);

  size_t PackedFloats() const { return depthwise_ ? depth_ : window_.groups * Panels::Floats(depth_, columns_); }
  // Brings the filters into the layout that Run reads. If `scales` is given, each forward filter is multiplied by one.
  void Pack(ThreadPool &pool, const float *filters, const float *scales, float *packed) const;
  void Run(ThreadPool &pool, const float *from, float *packed, const float *bias, Clamp clamp, float *to) const;

 private:
  // Taps of one filter row that follow each other both in the image and in the packed filters.
  struct TapRun {
    int filter, image, count;  // The first tap's column in each, and the number of taps.
  };

  struct Strip {
    size_t row, column, pixels;       // Where it starts in the result, and its length.
    size_t source_step, result_step;  // They count pixels.
  };

  std::vector<Strip> StripsOfImage(const Taps &column_taps) const;
  Panels PanelsOf(float *packed, size_t group) const {
    return {packed + group * Panels::Floats(depth_, columns_), depth_, columns_};
  }
  void RunStrip(const Strip &strip, const float *image, const Panels &panels, const MatmulOutput &result) const;
  void RunDepthwiseStrip(const Strip &strip, const float *image, const float *packed, const MatmulOutput &result,
                         TapPointers *taps) const;
  void RunByStrips(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &result) const;
  void RunByWindows(ThreadPool &pool, const float *from, float *packed, const MatmulOutput &result) const;

  Window window_;
  bool forward_, depthwise_, batch_invariant_;
  double cost_;
  size_t merged_;  // So many of the layer's groups make one group of `window_`.
  // These are the sizes of one group's matmul: the channels read at each tap, those written, and all that is read.
  size_t channels_, columns_, depth_;
  size_t source_width_;
  Taps row_taps_;                                 // The taps for each row of the result.
  std::vector<std::vector<TapRun>> column_runs_;  // The taps for each column of the result.
  std::vector<Strip> strips_;  // Those of one image. It is empty if strips across the batch serve better.
};

// Copies each window of a batch into one row of a matrix (im2col). It is meant for few channels or few images.
class WindowCopier {
 public:
  WindowCopier(const Window &window, const float *images, size_t max_rows, Scratch &scratch);
  // Returns the matrix for one group and some rows of the output, which are counted through all images.
  const float *Copy(size_t group, size_t first_row, size_t rows);

  const size_t stride;  // The floats from one window to the next.

 private:
  void Pad(const float *image);

  const Window window_;
  const float *images_, *padded_image_ = nullptr;
  const size_t row_floats_;
  float *padded_, *windows_;  // The first has one group's channels of `padded_image_`, with zeros around them.
};

// Returns how many columns a task computes. Each task has to prepare its band of rows, so the columns are cut only if
// there are too few bands for the threads.
inline size_t ColumnsPerTask(size_t columns, size_t bands, size_t threads) {
  return RoundUp(CeilDiv(columns, CeilDiv(threads, bands)), Panels::kBlock);
}

void FilterGradient(ThreadPool &pool, const Window &window, const float *dy, const float *x, float *filters);
// Whether that takes a copy of dy and of x, unless the window is pointwise. The other method copies one image at a
// time.
bool SumsByTaps(const Window &window);

}  // namespace bridge

// For each row: loss = log(sum(exp(logits - max))) + max - logits[label], and its gradient is softmax - one_hot(label).
// Both are weighted, and divided by the number of labels that count.
#include "tuned/kernels/masked_loss.h"

#include <cmath>
#include <numeric>

#include "api/failure.h"
#include "tuned/simd/vector.h"

namespace bridge {
namespace {

float RowMaximum(const float *row, size_t count) {
  size_t i = 0;
  float maximum = row[0];
  if (count >= kLanes) {
    Vector maxima = Load(row);
    for (i = kLanes; i + kLanes <= count; i += kLanes) maxima = AtLeast(maxima, Load(row + i));
    for (size_t lane = 0; lane < kLanes; ++lane) maximum = std::max(maximum, maxima[lane]);
  }
  for (; i < count; ++i) maximum = std::max(maximum, row[i]);
  return maximum;
}

// It adds blocks as floats and their sums as doubles, or a large vocabulary would lose its small terms.
float RowSum(const float *row, size_t count) {
  constexpr size_t kBlock = 512;
  size_t i = 0;
  double total = 0;
  while (i + kLanes <= count) {
    Vector sums = {};
    for (const size_t end = std::min(count, i + kBlock); i + kLanes <= end; i += kLanes) sums += Load(row + i);
    for (size_t lane = 0; lane < kLanes; ++lane) total += sums[lane];
  }
  return std::accumulate(row + i, row + count, total);
}

// Writes exp(logits - the row's maximum) to `result`, which may be `logits`, and each row's maximum to `maxima`.
void ShiftedExponentials(const float *logits, float *result, float *maxima, size_t rows, size_t classes) {
  for (size_t row = 0; row < rows; ++row) {
    const float maximum = RowMaximum(logits + row * classes, classes);
    maxima[row] = maximum;
    for (size_t i = row * classes; i < (row + 1) * classes; ++i) result[i] = logits[i] - maximum;
  }
  // The library's exponential turns NaN into a number, so NaN and huge values take the slow path.
  constexpr float kLowest = -1e30f;
  const size_t size = rows * classes;
  int unusual = 0;
  for (size_t i = 0; i < size; ++i) unusual |= !(result[i] > kLowest);
  if (unusual) {
    for (size_t i = 0; i < size; ++i) result[i] = std::exp(result[i]);
  } else {
    ExpFp32(result, result, size);
  }
}

}  // namespace

void MaskedLoss(ThreadPool &pool, const Tensors &inputs, const Tensors &outputs) {
  using Input = MaskedLossInput;
  const size_t rows = inputs[Input::kLabels]->ElementsNum();
  const size_t classes = inputs[Input::kLogits]->ElementsNum() / rows;
  const float *logits = Floats(*inputs[Input::kLogits]), *weights = Floats(*inputs[Input::kWeights]);
  const int *labels = static_cast<const int *>(inputs[Input::kLabels]->data);
  const int ignored = *static_cast<const int *>(inputs[Input::kIgnored]->data);
  const float zero = *Floats(*inputs[Input::kZero]);
  size_t counted = 0;
  for (size_t row = 0; row < rows; ++row) {
    if (labels[row] == ignored) continue;
    Require(static_cast<size_t>(labels[row]) < classes, kMSStatusLiteInputParamInvalid,
            "a label is none of the classes");
    ++counted;
  }
  const bool wants_gradient = outputs.size() > 1;
  const float divisor = std::max<float>(counted, *Floats(*inputs[Input::kMinCount]));
  const float gradient_scale = wants_gradient ? *Floats(*inputs[Input::kRowCount]) / rows : 0;

  float *losses = pool.Workspace(2 * rows + (wants_gradient ? 0 : rows * classes));
  float *label_logits = losses + rows;  // They are saved first, because the exponentials may overwrite the logits.
  float *exponentials = wants_gradient ? Floats(*outputs[1]) : label_logits + rows;
  const auto label_of = [&](size_t row) -> size_t { return labels[row] == ignored ? 0 : labels[row]; };
  for (size_t row = 0; row < rows; ++row) label_logits[row] = logits[row * classes + label_of(row)];

  // Short rows take their exponentials a block at a time. Until a row's loss is known, `losses` holds its maximum.
  constexpr size_t kBlockFloats = 2048;
  const size_t block = std::max<size_t>(1, kBlockFloats / classes);
  pool.ForRanges(rows, block, 8 * MemoryCost(rows * classes), [&](size_t first, size_t end, Scratch &) {
    for (size_t row = first; row < end; ++row) {
      float *values = exponentials + row * classes;
      if ((row - first) % block == 0)
        ShiftedExponentials(logits + row * classes, values, losses + row, std::min(block, end - row), classes);
      const bool counts = labels[row] != ignored;
      const float total = RowSum(values, classes);
      const float weight = weights[row] / divisor;
      losses[row] = (counts ? losses[row] - label_logits[row] + std::log(total) : zero) * weight;
      if (!wants_gradient) continue;
      const size_t label = label_of(row);
      const float factor = (counts ? weight : zero) * gradient_scale;
      const float normalizer = factor / total;
      const float label_gradient = values[label] / total - 1;
      for (size_t i = 0; i < classes; ++i) values[i] *= normalizer;
      values[label] = label_gradient * factor;
    }
  });
  *Floats(*outputs[0]) = RowSum(losses, rows);
}

}  // namespace bridge

// For each row: loss = log(sum(exp(logits - max))) + max - logits[label], and its gradient is softmax - one_hot(label).
#include "tuned/kernels/sample_losses.h"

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

void SampleLosses(ThreadPool &pool, const lite::Tensor &logits, const int *labels, float *losses, float *gradients) {
  const size_t rows = logits.dims[0], classes = logits.dims[1];
  const float *scores = Floats(logits);
  float *label_scores = pool.Workspace(rows);  // They are saved first, because the gradients may overwrite the logits.
  for (size_t row = 0; row < rows; ++row) {
    Require(static_cast<size_t>(labels[row]) < classes, kMSStatusLiteInputParamInvalid,
            "a label is none of the classes");
    label_scores[row] = scores[row * classes + labels[row]];
  }

  // Short rows take their exponentials a block at a time. Until a row's loss is known, `losses` holds its maximum.
  constexpr size_t kBlockFloats = 2048;
  const size_t block = std::max<size_t>(1, kBlockFloats / classes);
  pool.ForRanges(rows, block, 8 * MemoryCost(rows * classes), [&](size_t first, size_t end, Scratch &scratch) {
    for (size_t top = first; top < end; top += block) {
      const size_t bottom = std::min(top + block, end);
      float *values = gradients ? gradients + top * classes : scratch.Floats(Scratch::kImage, block * classes);
      ShiftedExponentials(scores + top * classes, values, losses + top, bottom - top, classes);
      for (size_t row = top; row < bottom; ++row, values += classes) {
        const float total = RowSum(values, classes);
        losses[row] = losses[row] - label_scores[row] + std::log(total);
        if (!gradients) continue;
        const float label_gradient = values[labels[row]] / total - 1;
        const float normalizer = 1 / total;
        for (size_t i = 0; i < classes; ++i) values[i] *= normalizer;
        values[labels[row]] = label_gradient;
      }
    }
  });
}

void ScaleSamples(ThreadPool &pool, const lite::Tensor &gradients, const lite::Tensor &factors) {
  const size_t rows = factors.ElementsNum(), classes = gradients.ElementsNum() / rows;
  pool.ForRanges(rows, 1, MemoryCost(rows * classes), [&](size_t first, size_t end, Scratch &) {
    for (size_t row = first; row < end; ++row) {
      float *values = Floats(gradients) + row * classes;
      const float factor = Floats(factors)[row];
      for (size_t i = 0; i < classes; ++i) values[i] *= factor;
    }
  });
}

}  // namespace bridge

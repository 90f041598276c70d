// For each row: loss = log(sum(exp(logits - max))) + max - logits[label], and its gradient is softmax - one_hot(label).
#include <cmath>

#include "tuned/kernels/kernels.h"
#include "tuned/kernels/wide/loops.h"

namespace bridge {

static bool AreClasses(const int *labels, const lite::Tensor &logits) {
  return std::all_of(labels, labels + logits.dims[0], [&](int label) { return label >= 0 && label < logits.dims[1]; });
}

void SampleLosses(ThreadPool &pool, const lite::Tensor &logits, const int *labels, float *losses, float *gradients) {
  Require(AreClasses(labels, logits), kMSStatusLiteInputParamInvalid, "a label is none of the classes");
  const size_t rows = logits.dims[0], classes = logits.dims[1];
  pool.ForRanges(rows, 1, 4 * MemoryCost(rows * classes), [&](size_t first, size_t end, Scratch &scratch) {
    for (size_t row = first; row < end; ++row) {
      const float *scores = Floats(logits) + row * classes;
      const float label_score = scores[labels[row]];  // The softmax may overwrite it.
      float *probabilities = gradients ? gradients + row * classes : scratch.Floats(Scratch::kImage, classes);
      const auto [largest, total] = BRIDGE_WIDEST(SoftmaxRow)(scores, probabilities, classes);
      losses[row] = largest - label_score + std::log(total);
      probabilities[labels[row]] -= 1;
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

bool TryCrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &logits, const lite::Tensor &targets,
                     const lite::Tensor &output) {
  const int rows = logits.dims[0], size = logits.ElementsNum();
  const int *labels = static_cast<const int *>(targets.data);
  if (!AreClasses(labels, logits)) return false;
  const bool is_gradient = node.attributes[attr::SparseSoftmaxCrossEntropyWithLogits::is_grad];
  float *losses = pool.Workspace(rows), *result = Floats(output);
  SampleLosses(pool, logits, labels, losses, is_gradient ? result : nullptr);
  // NaN is left to the library's kernel. So is a loss whose probability underflows there, which makes it infinite.
  const float limit = is_gradient ? INFINITY : -std::log(1e-30f);
  if (!std::all_of(losses, losses + rows, [&](float loss) { return loss < limit; })) return false;
  if (is_gradient) {
    for (int i = 0; i < size; ++i) result[i] /= rows;
  } else {
    *result = std::accumulate(losses, losses + rows, 0.f) / rows;
  }
  return true;
}

}  // namespace bridge

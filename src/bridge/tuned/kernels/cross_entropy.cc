// Computes the softmax with the library's vectorised routines, and the loss or its gradient from that.
#include "tuned/kernels/cross_entropy.h"

#include <cmath>
#include <numeric>

#include "tuned/simd/vector.h"

namespace bridge {
namespace {

// Logits beyond this, and NaN, are left to the library's kernel. So are probabilities below the second, where its
// exponential underflows differently.
constexpr float kMaxLogit = 1e30f, kMinProbability = 1e-30f;

// The library's softmax works row by row, which leaves much of a short row to scalar code. So for short rows this takes
// the exponentials of the whole matrix in one call.
void Softmax(const float *logits, float *probabilities, int rows, int classes) {
  constexpr int kStep = kLanes, kLongRow = 16;
  if (classes >= kLongRow) return SoftmaxLastAxis(logits, probabilities, rows, classes);
  const int size = rows * classes;
  for (int first = 0; first < size; first += classes) {
    const float largest = *std::max_element(logits + first, logits + first + classes);
    // The last store runs into the next row, which is written after it, or into the buffer's slack.
    for (int i = first; i < first + classes; i += kStep) Store(probabilities + i, Load(logits + i) - largest);
  }
  ExpFp32(probabilities, probabilities, size);
  for (float *row = probabilities; row < probabilities + size; row += classes) {
    const float total = std::accumulate(row, row + classes, 0.f);
    for (int i = 0; i < classes; i += kStep) StoreFirst(row + i, Load(row + i) / total, std::min(kStep, classes - i));
  }
}

}  // namespace

bool TryCrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &scores, const lite::Tensor &targets,
                     const lite::Tensor &output) {
  const int rows = scores.dims[0], classes = scores.dims[1], size = rows * classes;
  const float *logits = Floats(scores);
  const int *labels = static_cast<const int *>(targets.data);
  int unusual = 0;  // The loops do not stop early, so that the compiler can vectorise them.
  for (int i = 0; i < size; ++i) unusual |= !(std::abs(logits[i]) < kMaxLogit);
  for (int row = 0; row < rows; ++row) unusual |= labels[row] < 0 || labels[row] >= classes;
  if (unusual) return false;

  float *probabilities = pool.Workspace(size);
  float *result = Floats(output);
  Softmax(logits, probabilities, rows, classes);
  if (node.attributes[attr::SparseSoftmaxCrossEntropyWithLogits::is_grad]) {
    for (int row = 0; row < rows; ++row) probabilities[row * classes + labels[row]] -= 1;
    for (int i = 0; i < size; ++i) result[i] = probabilities[i] / rows;
    return true;
  }
  float total = 0;
  for (int row = 0; row < rows; ++row) {
    const float probability = probabilities[row * classes + labels[row]];
    if (probability < kMinProbability) return false;
    total -= std::log(probability);
  }
  *result = total / rows;
  return true;
}

}  // namespace bridge

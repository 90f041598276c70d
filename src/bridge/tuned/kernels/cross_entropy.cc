#include "tuned/kernels/cross_entropy.h"

#include <cmath>
#include <numeric>

#include "tuned/simd/lanes.h"

namespace bridge {
namespace {

// The library's softmax takes exponentials row by row, which leaves much of a short row to scalar code.
void Softmax(const float *logits, float *chances, int rows, int classes) {
  if (classes >= 2 * kLanes) return SoftmaxLastAxis(logits, chances, rows, classes);
  const int size = rows * classes;
  for (int first = 0; first < size; first += classes) {
    const float largest = *std::max_element(logits + first, logits + first + classes);
    // The last store runs into the next row, which is written after it, or into the buffer's slack.
    for (int i = first; i < first + classes; i += kLanes) Store(chances + i, Load(logits + i) - largest);
  }
  ExpFp32(chances, chances, size);
  for (float *row = chances; row < chances + size; row += classes) {
    const float total = std::accumulate(row, row + classes, 0.f);
    for (int i = 0; i < classes; i += kLanes) Store(row + i, Load(row + i) / total, std::min(kLanes, classes - i));
  }
}

}  // namespace

bool CrossEntropy(ThreadPool &pool, const Node &node, const lite::Tensor &scores, const lite::Tensor &targets,
                  const lite::Tensor &output) {
  const int rows = scores.dims[0], classes = scores.dims[1], size = rows * classes;
  const float *logits = Floats(scores);
  const int *labels = static_cast<const int *>(targets.data);
  int unusual = 0;
  for (int i = 0; i < size; ++i) unusual |= !(std::abs(logits[i]) < 1e30f);
  for (int row = 0; row < rows; ++row) unusual |= labels[row] < 0 || labels[row] >= classes;
  if (unusual) return false;

  float *chances = pool.Shared(size), *result = Floats(output);
  Softmax(logits, chances, rows, classes);
  if (node.attributes[attr::SparseSoftmaxCrossEntropyWithLogits::is_grad]) {
    for (int row = 0; row < rows; ++row) chances[row * classes + labels[row]] -= 1;
    for (int i = 0; i < size; ++i) result[i] = chances[i] / rows;
    return true;
  }
  float total = 0;
  for (int row = 0; row < rows; ++row) {
    const float chance = chances[row * classes + labels[row]];
    if (chance < 1e-30f) return false;  // The two exponentials underflow differently.
    total -= std::log(chance);
  }
  *result = total / rows;
  return true;
}

}  // namespace bridge

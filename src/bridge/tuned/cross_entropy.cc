#include "tuned/cross_entropy.h"

#include <cmath>

namespace bridge {

bool CrossEntropy(Pool &pool, const Node &node, const lite::Tensor &scores, const lite::Tensor &targets,
                  const lite::Tensor &output) {
  const int rows = scores.dims[0], classes = scores.dims[1], size = rows * classes;
  const float *logits = Floats(scores);
  const int *labels = static_cast<const int *>(targets.data);
  int unusual = 0;
  for (int i = 0; i < size; ++i) unusual |= !(std::abs(logits[i]) < 1e30f);
  for (int row = 0; row < rows; ++row) unusual |= labels[row] < 0 || labels[row] >= classes;
  if (unusual) return false;

  float *chances = pool.Shared(size), *result = Floats(output);
  SoftmaxLastAxis(logits, chances, rows, classes);
  if (node.attributes.Scalar<uint8_t>(0)) {  // The gradient.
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

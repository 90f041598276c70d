// SGD, momentum and Adam as vectorised loops that threads can share. The library's Adam is scalar. They skip blocks
// that they would not change, such as an embedding's rows for unseen tokens.
#include <cmath>

#include "tuned/kernels/kernels.h"

namespace bridge {
namespace {

using In = const float *__restrict;
using State = float *__restrict;

// A weight of at least kMinFloatsForBlocks is updated, or skipped, in blocks of kBlockFloats.
constexpr size_t kBlockFloats = 256, kMinFloatsForBlocks = 1 << 17;

bool IsAllZero(const float *x, size_t count) {
  if (*x != 0) return false;
  int any_nonzero = 0;
  for (size_t i = 0; i < count; ++i) any_nonzero |= x[i] != 0;
  return !any_nonzero;
}

// Calls body(offset, count) for the blocks of a weight. `passes` is its cost, relative to one pass over memory.
template <class Body>
void ForBlocks(ThreadPool &pool, size_t size, double passes, Body body) {
  const size_t block = size < kMinFloatsForBlocks ? size : kBlockFloats;
  pool.ForRanges(size, kBlockFloats, MemoryCost(size) * passes, [&](size_t first, size_t end, Scratch &) {
    for (size_t offset = first; offset < end; offset += block) body(offset, std::min(block, end - offset));
  });
}

struct SgdOptions {
  float learning_rate, momentum;
  float dampening = 0, weight_decay = 0;
  bool nesterov = false, has_velocity = true;
};

void SgdBlock(SgdOptions options, size_t count, State weight, State velocity, In gradient) {
  if (!options.weight_decay && IsAllZero(gradient, count) && (!options.has_velocity || IsAllZero(velocity, count)))
    return;
  if (!options.has_velocity) {
    for (size_t i = 0; i < count; ++i)
      weight[i] -= options.learning_rate * (gradient[i] + options.weight_decay * weight[i]);
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const float decayed = gradient[i] + options.weight_decay * weight[i];
    velocity[i] = velocity[i] * options.momentum + decayed * (1 - options.dampening);
    weight[i] -= options.learning_rate * (options.nesterov ? velocity[i] * options.momentum + decayed : velocity[i]);
  }
}

// `m` and `v` are the first and second moments. `step_size` is the learning rate with the bias correction applied.
void AdamBlock(size_t count, State weight, State m, State v, In gradient, float step_size, float beta1, float beta2,
               float epsilon) {
  if (epsilon > 0 && IsAllZero(v, count) && IsAllZero(gradient, count) && IsAllZero(m, count)) return;
  for (size_t i = 0; i < count; ++i) {
    m[i] += (gradient[i] - m[i]) * (1 - beta1);
    v[i] += (gradient[i] * gradient[i] - v[i]) * (1 - beta2);
    weight[i] -= step_size * m[i] / (std::sqrt(v[i]) + epsilon);
  }
}

// In these two, an enumeration lists the node's inputs.
bool TryAdam(ThreadPool &pool, const Node &node, const Tensors &inputs, float learning_rate) {
  enum { kWeight, kM, kV, kBeta1Power, kBeta2Power, kLearningRate, kBeta1, kBeta2, kEpsilon, kGradient };
  const auto input = [&](size_t position) { return Floats(*inputs[position]); };
  const float beta1_power = *input(kBeta1Power), beta2_power = *input(kBeta2Power);
  if (node.attributes[attr::Adam::use_nesterov] || !(beta1_power < 1 && beta2_power <= 1)) return false;
  const float step_size = learning_rate * std::sqrt(1 - beta2_power) / (1 - beta1_power);
  if (step_size == 0 && *input(kBeta1) == 1 && *input(kBeta2) == 1) return true;  // A virtual batch is not at its end.
  ForBlocks(pool, inputs[kWeight]->ElementsNum(), 2, [&](size_t offset, size_t count) {
    AdamBlock(count, input(kWeight) + offset, input(kM) + offset, input(kV) + offset, input(kGradient) + offset,
              step_size, *input(kBeta1), *input(kBeta2), *input(kEpsilon));
  });
  return true;
}

// It serves ApplyMomentum too, whose gradient and velocity have changed places, and which has no last input.
bool TrySgd(ThreadPool &pool, const Node &node, const Tensors &inputs, float learning_rate) {
  enum { kWeight, kGradient, kLearningRate, kVelocity, kMomentum, kIsFirstStep };
  float *weight = Floats(*inputs[kWeight]), *gradient = Floats(*inputs[kGradient]);
  float *velocity = Floats(*inputs[kVelocity]);
  SgdOptions options{learning_rate, *Floats(*inputs[kMomentum])};
  if (node.op == "SGD") {
    if (*Floats(*inputs[kIsFirstStep]) > 0 || options.momentum < 0) return false;
    options.dampening = node.attributes[attr::SGD::dampening];
    options.weight_decay = std::max(node.attributes[attr::SGD::weight_decay], 0.f);
    options.nesterov = node.attributes[attr::SGD::nesterov];
    options.has_velocity = options.momentum > 0;
  } else {
    std::swap(gradient, velocity);
    options.nesterov = node.attributes[attr::ApplyMomentum::use_nesterov];
  }
  ForBlocks(pool, inputs[kWeight]->ElementsNum(), 1, [&](size_t offset, size_t count) {
    SgdBlock(options, count, weight + offset, velocity + offset, gradient + offset);
  });
  return true;
}

}  // namespace

bool TryUpdate(ThreadPool &pool, const Node &node, const Tensors &inputs, float learning_rate) {
  return (node.op == "Adam" ? TryAdam : TrySgd)(pool, node, inputs, learning_rate);
}

}  // namespace bridge

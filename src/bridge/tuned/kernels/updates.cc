#include "tuned/kernels/updates.h"

#include <cmath>

namespace bridge {
namespace {

using In = const float *__restrict;
using State = float *__restrict;

// An update passes over a stretch that it would not change, such as the rows of an embedding that no token has used.
constexpr size_t kStretch = 256, kLeastInStretches = 1 << 17;

bool IsZero(const float *x, size_t count) {
  if (*x != 0) return false;
  int others = 0;
  for (size_t i = 0; i < count; ++i) others |= x[i] != 0;
  return !others;
}

struct Descent {
  float rate, momentum, dampening, decay;
  bool nesterov, has_velocity;

  void Apply(size_t count, State weight, State velocity, In gradient) const {
    const Descent with = *this;
    if (!decay && IsZero(gradient, count) && (!has_velocity || IsZero(velocity, count))) return;
    if (!with.has_velocity) {
      for (size_t i = 0; i < count; ++i) weight[i] -= with.rate * (gradient[i] + with.decay * weight[i]);
      return;
    }
    for (size_t i = 0; i < count; ++i) {
      const float slope = gradient[i] + with.decay * weight[i];
      velocity[i] = velocity[i] * with.momentum + slope * (1 - with.dampening);
      weight[i] -= with.rate * (with.nesterov ? velocity[i] * with.momentum + slope : velocity[i]);
    }
  }
};

void Adam(size_t count, State weight, State first, State second, In gradient, float rate, float beta1, float beta2,
          float epsilon) {
  if (epsilon > 0 && IsZero(second, count) && IsZero(gradient, count) && IsZero(first, count)) return;
  for (size_t i = 0; i < count; ++i) {
    first[i] += (gradient[i] - first[i]) * (1 - beta1);
    second[i] += (gradient[i] * gradient[i] - second[i]) * (1 - beta2);
    weight[i] -= rate * first[i] / (std::sqrt(second[i]) + epsilon);
  }
}

}  // namespace

bool Update(ThreadPool &pool, const Node &node, const Tensors &inputs, float rate) {
  const size_t size = inputs[0]->ElementsNum();
  const auto at = [&](size_t position) { return Floats(*inputs[position]); };
  const auto in_parts = [&](double passes, auto body) {
    pool.Split(size, kStretch, MovingCost(size) * passes, [&](size_t first, size_t end, Scratch &) {
      const size_t stretch = size < kLeastInStretches ? size : kStretch;
      for (size_t i = first; i < end; i += stretch) body(i, std::min(stretch, end - i));
    });
    return true;
  };
  if (node.op == "Adam") {
    const bool nesterov = node.attributes[attr::Adam::use_nesterov];
    if (nesterov || !(*at(3) < 1 && *at(4) <= 1)) return false;
    const float corrected = rate * std::sqrt(1 - *at(4)) / (1 - *at(3));
    return in_parts(2, [&](size_t i, size_t count) {
      Adam(count, at(0) + i, at(1) + i, at(2) + i, at(9) + i, corrected, *at(6), *at(7), *at(8));
    });
  }
  const bool sgd = node.op == "SGD";
  const bool nesterov = node.attributes[sgd ? attr::SGD::nesterov : attr::ApplyMomentum::use_nesterov];
  if (sgd && *at(5) > 0) return false;  // SGD's first step.
  const Descent descent = sgd ? Descent{rate,
                                        *at(4),
                                        node.attributes[attr::SGD::dampening],
                                        std::max(node.attributes[attr::SGD::weight_decay], 0.f),
                                        nesterov,
                                        *at(4) > 0}
                              : Descent{rate, *at(4), 0, 0, nesterov, true};
  return in_parts(
      1, [&](size_t i, size_t count) { descent.Apply(count, at(0) + i, at(sgd ? 3 : 1) + i, at(sgd ? 1 : 3) + i); });
}

}  // namespace bridge

// An optimizer node, with a learning rate that can be set and a sum of gradients for virtual batches.
#pragma once

#include "session/kernel.h"
#include "session/roles.h"

namespace bridge {

class Optimizer {
 public:
  Optimizer(Backend &backend, const Node &node, Tensors inputs, Tensors outputs);

  float learning_rate() const { return rate_; }
  void SetRate(float rate);
  // Back to the rate that the graph holds.
  void ResetRate();

  // Follows a rate that the graph computes, and checks the gradient. Call before updating by other means.
  void BeginUpdate();
  const Tensors &inputs() const { return inputs_; }

  void Update();
  void Accumulate();
  // Updates with the sum of the accumulated gradients, if there are any.
  void Flush();
  // Multiplies the sum. 0 drops it.
  void Scale(float factor);
  // Call before `Accumulate`.
  void ReserveSum() { sum_.Reserve(gradient_tensor_->Size()); }
  void ReleaseSum() { sum_ = {}; }

 private:
  void Apply(void *gradient);

  const OptimizerInputs positions_;
  const Tensors inputs_;
  const bool is_sgd_;
  float rate_ = 0;
  bool rate_is_set_ = false, pending_ = false;
  Buffer sum_;
  // The kernel reads these two in place of the graph's.
  std::unique_ptr<lite::Tensor> rate_tensor_, gradient_tensor_;
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace bridge

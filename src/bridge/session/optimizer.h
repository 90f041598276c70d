// Runs one SGD, ApplyMomentum or Adam node, which updates one weight. To the library's kernel it adds a learning rate
// that the caller can override, and gradient accumulation, which upstream calls a virtual batch.
#pragma once

#include "session/kernel.h"
#include "session/roles.h"

namespace bridge {

class Optimizer {
 public:
  Optimizer(KernelContext &context, const Node &node, Tensors inputs, Tensors outputs);

  float learning_rate() const { return learning_rate_; }
  // Overrides the learning rate that the graph holds.
  void SetLearningRate(float learning_rate);
  // Goes back to the learning rate that the graph holds.
  void ResetLearningRate();

  // Checks the gradient's size, and picks up a learning rate that the graph computes. `Run` calls it,
  // and so must a tuned plan that updates the weight with a loop of its own.
  void BeginUpdate();
  const Tensors &inputs() const { return inputs_; }

  // Updates the weight with the current gradient. With `accumulate`, it only adds that gradient to the sum.
  void Run(bool accumulate);
  // Updates the weight with the sum of the accumulated gradients, if there are any.
  void ApplySum();
  // Allocates the sum. Call it before a run that accumulates.
  void ReserveSum() { sum_.Reserve(gradient_tensor_->Size()); }
  void ReleaseSum() { sum_ = {}; }

 private:
  const OptimizerInputs input_indices_;
  const Tensors inputs_;
  const bool is_sgd_;
  float learning_rate_ = 0;
  bool is_learning_rate_overridden_ = false;
  bool has_sum_ = false;  // Whether `sum_` holds gradients that have not been applied.
  Buffer sum_;
  // The kernel reads these two in place of the graph's tensors, so that either can be substituted.
  std::unique_ptr<lite::Tensor> learning_rate_tensor_, gradient_tensor_;
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace bridge

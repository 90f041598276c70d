// Drives the library's optimizer kernel with either the current gradient or a sum of accumulated gradients.
#include "session/optimizer.h"

#include <limits>

namespace bridge {

Optimizer::Optimizer(KernelContext &context, const Node &node, Tensors inputs, Tensors outputs)
    : input_indices_(*AsOptimizer(node)), inputs_(inputs), is_sgd_(node.op == "SGD") {
  if (inputs.size() != input_indices_.count) node.Fail(kMSStatusLiteGraphFileError, "has the wrong number of inputs");
  learning_rate_tensor_ = NewTensor(kFloat32, {}, mindspore::NHWC, lite::kConstScalar);
  Borrow(*learning_rate_tensor_, &learning_rate_);
  gradient_tensor_ = NewTensor(kFloat32, ShapeOf(*inputs[0]), mindspore::NHWC, lite::kGraphInput);
  // Preparing the kernel needs some data here, so the weight's serves until there is a gradient.
  Borrow(*gradient_tensor_, inputs[0]->data);
  inputs[input_indices_.learning_rate] = learning_rate_tensor_.get();
  inputs[input_indices_.gradient] = gradient_tensor_.get();
  kernel_ = std::make_unique<Kernel>(context, node, inputs, outputs);
  kernel_->Build();
  ResetLearningRate();
}

void Optimizer::SetLearningRate(float learning_rate) {
  learning_rate_ = learning_rate;
  is_learning_rate_overridden_ = true;
  kernel_->Prepare();
}

void Optimizer::ResetLearningRate() {
  if (const float *stored = Floats(*inputs_[input_indices_.learning_rate])) SetLearningRate(*stored);
  is_learning_rate_overridden_ = false;
}

void Optimizer::BeginUpdate() {
  Require(inputs_[input_indices_.gradient]->Size() == gradient_tensor_->Size(), kMSStatusLiteGraphFileError,
          "a gradient and its weight differ in size");
  if (!is_learning_rate_overridden_ && *Floats(*inputs_[input_indices_.learning_rate]) != learning_rate_)
    ResetLearningRate();
}

void Optimizer::Run(bool accumulate) {
  // A graph that accumulates gradients gives its SGD nodes this momentum until an update is due.
  constexpr size_t kMomentumInput = 4;
  if (is_sgd_ && !accumulate && *Floats(*inputs_[kMomentumInput]) == -std::numeric_limits<float>::infinity()) return;
  BeginUpdate();
  const lite::Tensor &gradient = *inputs_[input_indices_.gradient];
  if (!accumulate) {
    gradient_tensor_->data = gradient.data;
    kernel_->Run();
  } else if (has_sum_) {
    ElementAdd(sum_.floats(), Floats(gradient), sum_.floats(), gradient.ElementsNum());
  } else {
    memcpy(sum_.data(), gradient.data, gradient.Size());
    has_sum_ = true;
  }
}

void Optimizer::ApplySum() {
  if (!has_sum_) return;
  has_sum_ = false;
  gradient_tensor_->data = sum_.data();
  if (!is_sgd_) return kernel_->Run();
  // For a virtual batch, upstream reads SGD's "first step" flag the wrong way round, and leaves it as it is. Doing
  // the same keeps the two runtimes' numbers equal.
  float &first_step = *Floats(*inputs_[kSgdFirstStepInput]);
  const float stored = first_step;
  first_step = stored > 0 ? 0 : 1;
  kernel_->Run();
  first_step = stored;
}

}  // namespace bridge

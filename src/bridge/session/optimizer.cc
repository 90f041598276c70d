#include "session/optimizer.h"

namespace bridge {

Optimizer::Optimizer(Backend &backend, const Node &node, Tensors inputs, Tensors outputs)
    : positions_(*AsOptimizer(node)), inputs_(inputs), is_sgd_(node.op == "SGD") {
  if (inputs.size() != positions_.count)
    throw Failure(kMSStatusLiteGraphFileError, node.Describe() + " has the wrong number of inputs");
  rate_tensor_ = NewTensor(kFloat32, {}, mindspore::NHWC, lite::kConstScalar);
  Borrow(*rate_tensor_, &rate_);
  gradient_tensor_ = NewTensor(kFloat32, ShapeOf(*inputs[0]), mindspore::NHWC, lite::kGraphInput);
  // Preparing a kernel must find some data here.
  Borrow(*gradient_tensor_, inputs[0]->data);
  inputs[positions_.rate] = rate_tensor_.get();
  inputs[positions_.gradient] = gradient_tensor_.get();
  kernel_ = std::make_unique<Kernel>(backend, node, inputs, outputs);
  kernel_->Build();
  ResetRate();
}

void Optimizer::SetRate(float rate) {
  rate_ = rate;
  rate_is_set_ = true;
  kernel_->Prepare();
}

void Optimizer::ResetRate() {
  if (const float *stored = Floats(*inputs_[positions_.rate])) SetRate(*stored);
  rate_is_set_ = false;
}

void Optimizer::BeginUpdate() {
  Require(inputs_[positions_.gradient]->Size() == gradient_tensor_->Size(), kMSStatusLiteGraphFileError,
          "a gradient and its weight differ in size");
  if (!rate_is_set_ && *Floats(*inputs_[positions_.rate]) != rate_) ResetRate();
}

void Optimizer::Apply(void *gradient) {
  gradient_tensor_->data = gradient;
  kernel_->Run();
}

void Optimizer::Update() {
  BeginUpdate();
  Apply(inputs_[positions_.gradient]->data);
}

void Optimizer::Accumulate() {
  BeginUpdate();
  const lite::Tensor &gradient = *inputs_[positions_.gradient];
  if (pending_) {
    ElementAdd(sum_.floats(), Floats(gradient), sum_.floats(), gradient.ElementsNum());
  } else {
    memcpy(sum_.data(), gradient.data, gradient.Size());
  }
  pending_ = true;
}

void Optimizer::Scale(float factor) {
  if (factor == 0) pending_ = false;
  if (!pending_) return;
  float *sum = sum_.floats();
  for (int i = 0, size = gradient_tensor_->ElementsNum(); i < size; ++i) sum[i] *= factor;
}

void Optimizer::Flush() {
  if (!pending_) return;
  pending_ = false;
  if (!is_sgd_) return Apply(sum_.data());
  // For a virtual batch, upstream reads SGD's "first step" flag the wrong way round, and leaves it as it is. Doing
  // the same keeps the two runtimes' numbers equal, and lets one correction in the binding serve both.
  float &first_step = *Floats(*inputs_[5]);
  const float stored = first_step;
  first_step = stored > 0 ? 0 : 1;
  Apply(sum_.data());
  first_step = stored;
}

}  // namespace bridge

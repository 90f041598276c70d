// The interface through which the C API runs a built model. InferenceSession and TrainSession implement it.
#pragma once

#include "session/tensors.h"

namespace bridge {

// The callbacks that are called before and after each node. Either may be empty.
struct Hooks {
  lite::KernelCallBack before, after;
};

class Session {
 public:
  virtual ~Session() = default;
  virtual Tensors Inputs() const = 0;
  virtual Tensors Outputs() const = 0;
  virtual void Run(const Hooks &hooks) = 0;
  virtual void Resize(const Tensors &inputs, const std::vector<Shape> &shapes) = 0;
};

}  // namespace bridge

// What the C functions need of a built model, whether it trains or only predicts.
#pragma once

#include "session/tensors.h"

namespace bridge {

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

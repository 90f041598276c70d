// The interface through which the C API runs a built model.
#pragma once

#include "api/settings.h"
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

// Returns a session in which the library's own scheduler runs an inference model. train_session.h has the other kind.
std::unique_ptr<Session> NewInferenceSession(Graph graph, const Context &context);

}  // namespace bridge

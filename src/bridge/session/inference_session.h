// A session for an inference model. It is a thin wrapper around the library's own LiteSession, which schedules the
// nodes.
#pragma once

#include "api/settings.h"
#include "session/session.h"

namespace bridge {

class InferenceSession : public Session {
 public:
  InferenceSession(Graph graph, const Context &context);

  Tensors Inputs() const override { return session_->GetInputs(); }
  Tensors Outputs() const override;
  void Run(const Hooks &hooks) override;
  void Resize(const Tensors &inputs, const std::vector<Shape> &shapes) override;

 private:
  struct Deleter {
    void operator()(lite::LiteSession *session) const;
  };
  bool has_grouped_convolution_;
  std::unique_ptr<lite::Model> model_;
  std::unique_ptr<lite::LiteSession, Deleter> session_;
};

}  // namespace bridge

// Runs an inference model by forwarding each call to the library's LiteSession, whose error codes become exceptions.
#include "session/kernel.h"
#include "session/session.h"

namespace bridge {
namespace {

// The library's error codes are also valid values of MSStatus.
void RequireSuccess(int code, const char *reason) { Require(code == 0, static_cast<MSStatus>(code), reason); }

lite::LiteSession *CreateSession(const Context &context) {
  const ScopedLogFlags log_flags;
  return lite::LiteSession::CreateSession(context.ToLibraryContext(context.ThreadCount(), /*allow_float16=*/true));
}

// Only the library knows the object's size, so it cannot go through a delete expression.
void DeleteSession(lite::LiteSession *session) {
  session->~LiteSession();
  operator delete(session);
}

class InferenceSession : public Session {
 public:
  InferenceSession(Graph graph, const Context &context) {
    has_grouped_convolution_ = AnyOf(graph.nodes, [&](const Node &node) {
      return node.inputs.size() >= 2 && IsGroupedConvolution(node, graph.tensors[node.inputs[1]].dims);
    });
    model_.reset(lite::Model::Import(graph.bytes.data(), graph.bytes.size()));
    Require(model_ != nullptr, kMSStatusLiteGraphFileError, "the library could not load the model");
    graph.bytes = {};  // The library has made its own copy.
    session_.reset(CreateSession(context));
    Require(session_ != nullptr, kMSStatusLiteError, "the library could not create a session");
    RequireSuccess(session_->CompileGraph(model_.get()), "the library could not compile the model");
  }

  Tensors Inputs() const override { return session_->GetInputs(); }

  Tensors Outputs() const override {
    Tensors outputs;
    for (const std::string &name : session_->GetOutputTensorNames())
      outputs.push_back(session_->GetOutputByTensorName(name));
    return outputs;
  }

  void Run(const Hooks &hooks) override {
    RequireSuccess(session_->RunGraph(hooks.before, hooks.after), "the model failed to run");
  }

  void Resize(const Tensors &inputs, const std::vector<Shape> &shapes) override {
    // That kernel keeps the shapes that it first gave to the tensors of its groups, and would overrun them.
    for (size_t i = 0; has_grouped_convolution_ && i < inputs.size(); ++i) {
      Require(!HasShape(*inputs[i]) || ShapeOf(*inputs[i]) == shapes[i], kMSStatusLiteNotSupport,
              "the library cannot resize a grouped convolution: use mt.Model, which builds the model again");
    }
    RequireSuccess(session_->Resize(inputs, shapes), "the model does not fit these shapes");
  }

 private:
  bool has_grouped_convolution_;
  std::unique_ptr<lite::Model> model_;
  std::unique_ptr<lite::LiteSession, decltype(&DeleteSession)> session_{nullptr, DeleteSession};
};

}  // namespace

std::unique_ptr<Session> NewInferenceSession(Graph graph, const Context &context) {
  return std::make_unique<InferenceSession>(std::move(graph), context);
}

}  // namespace bridge

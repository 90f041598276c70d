#include "session/inference_session.h"

namespace bridge {
namespace {

void Check(int code, const char *reason) { Require(code == 0, static_cast<MSStatus>(code), reason); }

lite::LiteSession *NewSession(const Context &context) {
  const LogFlagsKept kept;
  return lite::LiteSession::CreateSession(context.ForLibrary(context.ThreadCount(), true));
}

}  // namespace

// Only the library knows the object's size, so it cannot go through a delete expression.
void InferenceSession::Deleter::operator()(lite::LiteSession *session) const {
  session->~LiteSession();
  operator delete(session);
}

InferenceSession::InferenceSession(Graph graph, const Context &context) {
  model_.reset(lite::Model::Import(graph.bytes.data(), graph.bytes.size()));
  Require(model_ != nullptr, kMSStatusLiteGraphFileError, "the library could not load the model");
  graph.bytes = {};
  session_.reset(NewSession(context));
  Require(session_ != nullptr, kMSStatusLiteError, "the library could not create a session");
  Check(session_->CompileGraph(model_.get()), "the library could not compile the model");
}

Tensors InferenceSession::Outputs() const {
  Tensors outputs;
  for (const std::string &name : session_->GetOutputTensorNames())
    outputs.push_back(session_->GetOutputByTensorName(name));
  return outputs;
}

void InferenceSession::Run(const Hooks &hooks) {
  Check(session_->RunGraph(hooks.before, hooks.after), "the model failed to run");
}

void InferenceSession::Resize(const Tensors &inputs, const std::vector<Shape> &shapes) {
  Check(session_->Resize(inputs, shapes), "the model does not fit these shapes");
}

}  // namespace bridge

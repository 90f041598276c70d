// Forwards each call to the library's LiteSession, and turns its error codes into exceptions.
#include "session/inference_session.h"

namespace bridge {
namespace {

// The library's error codes are also valid values of MSStatus.
void RequireSuccess(int code, const char *reason) { Require(code == 0, static_cast<MSStatus>(code), reason); }

lite::LiteSession *NewSession(const Context &context) {
  const ScopedLogFlags log_flags;
  return lite::LiteSession::CreateSession(context.ToLibraryContext(context.ThreadCount(), /*allow_float16=*/true));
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
  graph.bytes = {};  // The library has made its own copy.
  session_.reset(NewSession(context));
  Require(session_ != nullptr, kMSStatusLiteError, "the library could not create a session");
  RequireSuccess(session_->CompileGraph(model_.get()), "the library could not compile the model");
}

Tensors InferenceSession::Outputs() const {
  Tensors outputs;
  for (const std::string &name : session_->GetOutputTensorNames())
    outputs.push_back(session_->GetOutputByTensorName(name));
  return outputs;
}

void InferenceSession::Run(const Hooks &hooks) {
  RequireSuccess(session_->RunGraph(hooks.before, hooks.after), "the model failed to run");
}

void InferenceSession::Resize(const Tensors &inputs, const std::vector<Shape> &shapes) {
  RequireSuccess(session_->Resize(inputs, shapes), "the model does not fit these shapes");
}

}  // namespace bridge

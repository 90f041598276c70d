// Forwards each call to the library's LiteSession, and turns its error codes into exceptions.
#include "session/inference_session.h"

#include "session/kernel.h"

namespace bridge {
namespace {

// The library's error codes are also valid values of MSStatus.
void RequireSuccess(int code, const char *reason) { Require(code == 0, static_cast<MSStatus>(code), reason); }

lite::LiteSession *NewSession(const Context &context) {
  const ScopedLogFlags log_flags;
  return lite::LiteSession::CreateSession(context.ToLibraryContext(context.ThreadCount(), /*allow_float16=*/true));
}

// A depthwise convolution does not count.
bool HasGroupedConvolution(const Graph &graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node &node) {
    if (node.op != "Conv2DFusion" || node.inputs.size() < 2) return false;
    const Shape &filters = graph.tensors[node.inputs[1]].dims;
    return filters.size() == 4 && IsGroupedConvolution(node, filters.data());
  });
}

}  // namespace

// Only the library knows the object's size, so it cannot go through a delete expression.
void InferenceSession::Deleter::operator()(lite::LiteSession *session) const {
  session->~LiteSession();
  operator delete(session);
}

InferenceSession::InferenceSession(Graph graph, const Context &context)
    : has_grouped_convolution_(HasGroupedConvolution(graph)) {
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
  // That kernel keeps the shapes that it first gave to the tensors of its groups, and would overrun them.
  for (size_t i = 0; has_grouped_convolution_ && i < inputs.size(); ++i) {
    Require(!HasShape(*inputs[i]) || ShapeOf(*inputs[i]) == shapes[i], kMSStatusLiteNotSupport,
            "the library cannot resize a grouped convolution: use mt.Model, which builds the model again");
  }
  RequireSuccess(session_->Resize(inputs, shapes), "the model does not fit these shapes");
}

}  // namespace bridge

// The objects behind the C API's opaque tensor and model handles, and checked conversions of its array arguments.
#pragma once

#include <map>

#include "api/settings.h"
#include "session/session.h"

namespace bridge {

class TrainSession;

constexpr MSTensorHandleArray kNoTensors{0, nullptr};

struct TensorHandle {
  explicit TensorHandle(lite::Tensor *borrowed) : tensor(borrowed) {}
  explicit TensorHandle(std::unique_ptr<lite::Tensor> created) : tensor(created.get()), owned(std::move(created)) {}

  lite::Tensor *tensor;
  std::unique_ptr<lite::Tensor> owned;  // Null when the tensor belongs to a model.
  int64_t shape[lite::kMaxRank] = {};   // MSTensorGetShape returns this copy, since the tensor's own dims are int.
};

// Handles for a model's tensors, as the C array that the API passes around.
class HandleList {
 public:
  explicit HandleList(const Tensors &tensors);
  MSTensorHandleArray array() { return {pointers_.size(), pointers_.data()}; }

 private:
  std::vector<TensorHandle> handles_;
  std::vector<MSTensorHandle> pointers_;
};

struct ModelHandle {
  // Throws if the model has not been built.
  Session &session() const;
  // Also throws if the model's session is not a TrainSession.
  TrainSession &training() const;

  // Returns handles that last as long as the model. The same list of tensors always gets the same handles.
  MSTensorHandleArray HandlesFor(const Tensors &tensors);

  std::unique_ptr<Context> context;
  std::unique_ptr<Session> built_session;  // Null until the model is built.
  std::map<Tensors, HandleList> handle_lists;
};

// These convert a caller's arrays. They throw on a null pointer, or on a shape that the library cannot hold.
Tensors TensorsOf(MSTensorHandleArray handles);
Shape CheckedShape(const int64_t *dims, size_t rank);
std::vector<std::string> StringsOf(const char *const *strings, size_t count);

}  // namespace bridge

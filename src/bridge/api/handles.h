// What lies behind the tensor and model handles.
#pragma once

#include <map>

#include "api/settings.h"
#include "session/session.h"

namespace bridge {

class TrainSession;

struct TensorHandle {
  explicit TensorHandle(lite::Tensor *borrowed) : tensor(borrowed) {}
  explicit TensorHandle(std::unique_ptr<lite::Tensor> made) : tensor(made.get()), owned(std::move(made)) {}

  lite::Tensor *tensor;
  std::unique_ptr<lite::Tensor> owned;  // Null when the tensor belongs to a model.
  int64_t shape[lite::kMaxRank] = {};   // What MSTensorGetShape points at.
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
  // Each throws if the model is not built, or not for training.
  Session &session() const;
  TrainSession &training() const;

  // The same tensors always get the same handles, which last as long as the model.
  MSTensorHandleArray HandlesFor(const Tensors &tensors);

  std::unique_ptr<Context> context;
  std::unique_ptr<Session> built;
  std::map<Tensors, HandleList> lists;
};

Tensors TensorsOf(MSTensorHandleArray handles);
Shape CheckedShape(const int64_t *dims, size_t rank);
std::vector<std::string> StringsOf(const char *const *strings, size_t count);

}  // namespace bridge

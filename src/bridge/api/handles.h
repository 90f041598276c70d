// The objects behind the C API's opaque tensor and model handles, and checked conversions of its array arguments.
#pragma once

#include <climits>
#include <map>

#include "session/train_session.h"

namespace bridge {

constexpr MSTensorHandleArray kNoTensors{0, nullptr};

struct TensorHandle {
  lite::Tensor *tensor;
  std::unique_ptr<lite::Tensor> owned = {};  // Null when the tensor belongs to a model.
  int64_t shape[lite::kMaxRank] = {};        // MSTensorGetShape returns this copy, since the tensor's own dims are int.
};

// Handles for a model's tensors, as the C array that the API passes around.
class HandleList {
 public:
  explicit HandleList(const Tensors &tensors) {
    for (lite::Tensor *tensor : tensors) handles_.push_back({tensor});
    for (TensorHandle &handle : handles_) pointers_.push_back(&handle);
  }
  MSTensorHandleArray array() { return {pointers_.size(), pointers_.data()}; }

 private:
  std::vector<TensorHandle> handles_;
  std::vector<MSTensorHandle> pointers_;
};

struct ModelHandle {
  std::unique_ptr<Context> context;
  std::unique_ptr<Session> session;            // Null until the model is built.
  std::map<Tensors, HandleList> handle_lists;  // They last as long as the model.
};

// These throw on a null pointer, on a model that lacks such a session, or on a shape that the library cannot hold.
inline Session &SessionOf(MSModelHandle model) {
  Session *session = Deref<ModelHandle>(model).session.get();
  Require(session, kMSStatusLiteUninitializedObj, "the model has not been built");
  return *session;
}

inline TrainSession &TrainSessionOf(MSModelHandle model) {
  auto *session = dynamic_cast<TrainSession *>(&SessionOf(model));
  Require(session, kMSStatusLiteNotSupport, "the model was built for inference, not for training");
  return *session;
}

inline lite::Tensor &TensorOf(MSTensorHandle handle) { return *Deref<TensorHandle>(handle).tensor; }

inline Tensors TensorsOf(MSTensorHandleArray handles) {
  Require(handles.handle_list || !handles.handle_num, kMSStatusLiteNullptr, "the list of tensors is null");
  Tensors tensors;
  for (size_t i = 0; i < handles.handle_num; ++i) tensors.push_back(&TensorOf(handles.handle_list[i]));
  return tensors;
}

inline Shape CheckedShape(const int64_t *dims, size_t rank) {
  Require(dims, kMSStatusLiteNullptr, "the shape is null");
  Require(rank <= lite::kMaxRank, kMSStatusLiteInputParamInvalid, "a tensor has at most 8 axes");
  double count = 1;  // An integer could overflow.
  for (size_t i = 0; i < rank; ++i) {
    count *= dims[i];
    Require(dims[i] >= 0 && dims[i] <= INT_MAX && count <= INT_MAX, kMSStatusLiteInputParamInvalid,
            "a size is negative, or the tensor has 2^31 elements or more");
  }
  return {dims, dims + rank};
}

inline std::vector<std::string> StringsOf(const char *const *strings, size_t count) {
  if (count == 0) return {};
  Require(strings && std::count(strings, strings + count, nullptr) == 0, kMSStatusLiteNullptr, "a name is null");
  return {strings, strings + count};
}

}  // namespace bridge

// Looks up the session and the tensors behind a handle, and checks the arrays that callers of the C API pass.
#include "api/handles.h"

#include <climits>

#include "session/train_session.h"

namespace bridge {

HandleList::HandleList(const Tensors &tensors) : handles_(tensors.begin(), tensors.end()) {
  for (TensorHandle &handle : handles_) pointers_.push_back(&handle);
}

Session &ModelHandle::session() const {
  Require(built_session != nullptr, kMSStatusLiteUninitializedObj, "the model has not been built");
  return *built_session;
}

TrainSession &ModelHandle::training() const {
  auto *train_session = dynamic_cast<TrainSession *>(&session());
  Require(train_session, kMSStatusLiteNotSupport, "the model was built for inference, not for training");
  return *train_session;
}

MSTensorHandleArray ModelHandle::HandlesFor(const Tensors &tensors) {
  // The tensors are the key, and also the argument from which a missing list is constructed.
  const auto entry = handle_lists.try_emplace(tensors, tensors).first;
  return entry->second.array();
}

Tensors TensorsOf(MSTensorHandleArray handles) {
  Require(handles.handle_list || !handles.handle_num, kMSStatusLiteNullptr, "the list of tensors is null");
  Tensors tensors;
  for (size_t i = 0; i < handles.handle_num; ++i) tensors.push_back(Deref<TensorHandle>(handles.handle_list[i]).tensor);
  return tensors;
}

Shape CheckedShape(const int64_t *dims, size_t rank) {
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

std::vector<std::string> StringsOf(const char *const *strings, size_t count) {
  if (count == 0) return {};
  Require(strings && std::count(strings, strings + count, nullptr) == 0, kMSStatusLiteNullptr, "a name is null");
  return {strings, strings + count};
}

}  // namespace bridge

// The C functions of upstream's tensor_c.h. A handle refers either to a tensor that the caller created, or to one of a
// model's tensors.
#include "api/handles.h"

using namespace bridge;

namespace {

MSTensorHandle NewHandle(std::unique_ptr<lite::Tensor> tensor) {
  return new TensorHandle{tensor.get(), std::move(tensor)};
}

// Applies `change` to the tensor's type, shape or format, and drops its data if that is now too small. Only a tensor
// that the caller created may change, since a model's kernels and memory plans depend on its tensors as they are.
template <class Change>
void ChangeDescription(MSTensorHandle handle, Change change) noexcept {
  StatusOf([&] {
    Require(Deref<TensorHandle>(handle).owned != nullptr, kMSStatusLiteNotSupport, "the tensor belongs to a model");
    lite::Tensor &tensor = TensorOf(handle);
    const size_t old_size = tensor.Size();
    change(tensor);
    if (tensor.Size() > old_size) Borrow(tensor, nullptr);
  });
}

}  // namespace

// The tensor borrows `data`, and does not copy it.
MSTensorHandle MSTensorCreate(const char *name, MSDataType type, const int64_t *shape, size_t rank, const void *data,
                              size_t size) {
  return ValueOr<MSTensorHandle>(nullptr, [&] {
    Require(name, kMSStatusLiteNullptr, "the name is null");
    auto tensor = NewTensor(type, CheckedShape(shape, rank));
    const size_t expected_size = data ? tensor->Size() : 0;
    Require(size == expected_size, kMSStatusLiteParamInvalid, "the data's size does not fit the shape and type");
    tensor->name = name;
    Borrow(*tensor, const_cast<void *>(data));
    return NewHandle(std::move(tensor));
  });
}

void MSTensorDestroy(MSTensorHandle *tensor) { Destroy<TensorHandle>(tensor); }
const char *MSTensorGetName(MSTensorHandle tensor) { return tensor ? TensorOf(tensor).name.c_str() : nullptr; }
const void *MSTensorGetData(MSTensorHandle tensor) { return tensor ? TensorOf(tensor).data : nullptr; }
int64_t MSTensorGetElementNum(MSTensorHandle tensor) { return tensor ? TensorOf(tensor).ElementsNum() : 0; }
size_t MSTensorGetDataSize(MSTensorHandle tensor) { return tensor ? TensorOf(tensor).Size() : 0; }
MSFormat MSTensorGetFormat(MSTensorHandle tensor) { return tensor ? MSFormat(TensorOf(tensor).format) : kMSFormatNHWC; }

MSTensorHandle MSTensorClone(MSTensorHandle tensor) {
  return ValueOr<MSTensorHandle>(nullptr, [&] {
    const lite::Tensor &source = TensorOf(tensor);
    auto copy = NewTensor(source.type, ShapeOf(source), source.format);
    copy->name = source.name + "_duplicate";
    if (source.data) {
      copy->data = MallocCopy(static_cast<const char *>(source.data), source.Size());
      copy->owns_data = true;
    }
    return NewHandle(std::move(copy));
  });
}

void MSTensorSetName(MSTensorHandle tensor, const char *name) {
  if (name) StatusOf([&] { TensorOf(tensor).name = name; });
}

void MSTensorSetDataType(MSTensorHandle tensor, MSDataType type) {
  ChangeDescription(tensor, [&](lite::Tensor &target) { target.type = type; });
}

MSDataType MSTensorGetDataType(MSTensorHandle tensor) {
  return ValueOr(kMSDataTypeUnknown, [&] { return static_cast<MSDataType>(TensorOf(tensor).type); });
}

void MSTensorSetShape(MSTensorHandle tensor, const int64_t *shape, size_t rank) {
  ChangeDescription(tensor, [&](lite::Tensor &target) { SetShape(target, CheckedShape(shape, rank)); });
}

const int64_t *MSTensorGetShape(MSTensorHandle tensor, size_t *rank) {
  return ValueOr<const int64_t *>(nullptr, [&] {
    TensorHandle &handle = Deref<TensorHandle>(tensor);
    Deref<size_t>(rank) = handle.tensor->rank;
    std::copy_n(handle.tensor->dims, handle.tensor->rank, handle.shape);
    return handle.shape;
  });
}

void MSTensorSetFormat(MSTensorHandle tensor, MSFormat format) {
  ChangeDescription(tensor, [&](lite::Tensor &target) { target.format = format; });
}

// The tensor takes ownership of `data`.
void MSTensorSetData(MSTensorHandle tensor, void *data) {
  if (!tensor || !data) return;
  TensorOf(tensor).data = data;
  TensorOf(tensor).owns_data = true;
}

// Allocates the data if there is none yet.
void *MSTensorGetMutableData(MSTensorHandle tensor) {
  return ValueOr<void *>(nullptr,
                         [&] { return HasShape(TensorOf(tensor)) ? TensorOf(tensor).MutableData() : nullptr; });
}

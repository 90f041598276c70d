// The C functions of upstream's tensor_c.h. A handle refers either to a tensor that the caller created, or to one of a
// model's tensors.
#include "api/handles.h"

using namespace bridge;

namespace {

lite::Tensor &TensorOf(MSTensorHandle handle) { return *Deref<TensorHandle>(handle).tensor; }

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
    return new TensorHandle(std::move(tensor));
  });
}

void MSTensorDestroy(MSTensorHandle *tensor) { Destroy<TensorHandle>(tensor); }

MSTensorHandle MSTensorClone(MSTensorHandle tensor) {
  return ValueOr<MSTensorHandle>(nullptr, [&] {
    const lite::Tensor &source = TensorOf(tensor);
    auto copy = NewTensor(source.type, ShapeOf(source), source.format);
    copy->name = source.name + "_duplicate";
    if (source.data) {
      copy->data = MallocCopy(static_cast<const char *>(source.data), source.Size());
      copy->owns_data = true;
    }
    return new TensorHandle(std::move(copy));
  });
}

void MSTensorSetName(MSTensorHandle tensor, const char *name) {
  if (name) StatusOf([&] { TensorOf(tensor).name = name; });
}

const char *MSTensorGetName(MSTensorHandle tensor) {
  return ValueOr<const char *>(nullptr, [&] { return TensorOf(tensor).name.c_str(); });
}

void MSTensorSetDataType(MSTensorHandle tensor, MSDataType type) {
  ChangeDescription(tensor, [&](lite::Tensor &target) { target.type = type; });
}

MSDataType MSTensorGetDataType(MSTensorHandle tensor) {
  return ValueOr(kMSDataTypeUnknown, [&] { return static_cast<MSDataType>(TensorOf(tensor).type); });
}

void MSTensorSetShape(MSTensorHandle tensor, const int64_t *shape, size_t rank) {
  ChangeDescription(tensor, [&](lite::Tensor &target) {
    const Shape dims = CheckedShape(shape, rank);
    std::copy(dims.begin(), dims.end(), target.dims);
    target.rank = rank;
  });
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

MSFormat MSTensorGetFormat(MSTensorHandle tensor) {
  return ValueOr(kMSFormatNHWC, [&] { return static_cast<MSFormat>(TensorOf(tensor).format); });
}

// The tensor takes ownership of `data`.
void MSTensorSetData(MSTensorHandle tensor, void *data) {
  StatusOf([&] {
    lite::Tensor &target = TensorOf(tensor);
    if (!data) return;
    target.data = data;
    target.owns_data = true;
  });
}

const void *MSTensorGetData(MSTensorHandle tensor) {
  return ValueOr<const void *>(nullptr, [&] { return TensorOf(tensor).data; });
}

// Allocates the data if there is none yet.
void *MSTensorGetMutableData(MSTensorHandle tensor) {
  return ValueOr<void *>(nullptr, [&] {
    lite::Tensor &target = TensorOf(tensor);
    return HasShape(target) ? target.MutableData() : nullptr;
  });
}

int64_t MSTensorGetElementNum(MSTensorHandle tensor) {
  return ValueOr<int64_t>(0, [&] { return TensorOf(tensor).ElementsNum(); });
}

size_t MSTensorGetDataSize(MSTensorHandle tensor) {
  return ValueOr<size_t>(0, [&] { return TensorOf(tensor).Size(); });
}

// Helpers to create and inspect `lite::Tensor`, the tensor type that the library's kernels work on.
#pragma once

#include "session/graph.h"
#include "wheel_abi.h"

namespace bridge {

namespace lite = mindspore::lite;
using Tensors = std::vector<lite::Tensor *>;

inline Shape ShapeOf(const lite::Tensor &tensor) { return {tensor.dims, tensor.dims + tensor.rank}; }

// Returns the stride of `axis`, in elements, for a row-major tensor with these dimensions.
inline size_t StrideOf(const int *dims, size_t rank, size_t axis) {
  return std::accumulate(dims + axis + 1, dims + rank, size_t{1}, std::multiplies());
}

// Whether all dimensions are known. A dynamic one is negative until the tensor has been computed.
inline bool HasShape(const lite::Tensor &tensor) {
  return std::all_of(tensor.dims, tensor.dims + tensor.rank, [](int dim) { return dim >= 0; });
}

inline void SetShape(lite::Tensor &tensor, const Shape &shape) {
  tensor.rank = shape.size();
  std::copy(shape.begin(), shape.end(), tensor.dims);
}

inline bool IsConstant(const lite::Tensor &tensor) {
  return tensor.category == lite::kConstTensor || tensor.category == lite::kConstScalar;
}

inline float *Floats(const lite::Tensor &tensor) { return static_cast<float *>(tensor.data); }

// Creates a tensor without data.
inline std::unique_ptr<lite::Tensor> NewTensor(int type, const Shape &shape, int format = mindspore::NHWC,
                                               lite::Category category = lite::kVariable) {
  auto tensor = std::make_unique<lite::Tensor>(static_cast<mindspore::TypeId>(type), shape,
                                               static_cast<mindspore::Format>(format), category);
  // A kernel frees an input whose count of readers drops to 0. That must not happen: the bridge manages the memory.
  constexpr int kEndlessReaders = 1 << 30;
  tensor->readers = kEndlessReaders;
  tensor->readers_left = kEndlessReaders;
  return tensor;
}

// Points the tensor at memory that it does not own, or at none. Any data that it owned is freed.
inline void Borrow(lite::Tensor &tensor, void *data) {
  if (tensor.owns_data) tensor.FreeData();
  tensor.data = data;
  tensor.owns_data = false;
}

}  // namespace bridge

// Small operations on the library's tensors.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "session/graph.h"
#include "wheel_abi.h"

namespace bridge {

namespace lite = mindspore::lite;
using Tensors = std::vector<lite::Tensor *>;

inline Shape ShapeOf(const lite::Tensor &tensor) { return {tensor.dims, tensor.dims + tensor.rank}; }

// How many elements lie between neighbours along `axis`.
inline size_t StrideOf(const int *dims, size_t rank, size_t axis) {
  return std::accumulate(dims + axis + 1, dims + rank, size_t{1}, std::multiplies());
}

inline bool HasShape(const lite::Tensor &tensor) {
  return std::all_of(tensor.dims, tensor.dims + tensor.rank, [](int dim) { return dim >= 0; });
}

inline float *Floats(const lite::Tensor &tensor) { return static_cast<float *>(tensor.data); }

inline std::unique_ptr<lite::Tensor> NewTensor(int type, const Shape &shape, int format = mindspore::NHWC,
                                               lite::Category category = lite::kVariable) {
  auto tensor = std::make_unique<lite::Tensor>(static_cast<mindspore::TypeId>(type), shape,
                                               static_cast<mindspore::Format>(format), category);
  // The bridge decides when memory is reused, so no kernel may find itself the last reader.
  tensor->readers = tensor->readers_left = 1 << 30;
  return tensor;
}

// Points the tensor at memory that stays the caller's.
inline void Borrow(lite::Tensor &tensor, void *data) {
  if (tensor.owns_data) tensor.FreeData();
  tensor.data = data;
  tensor.owns_data = false;
}

}  // namespace bridge

#include "session/values.h"

#include "session/half.h"
#include "session/roles.h"

namespace bridge {
namespace {

[[noreturn]] void Refuse(const TensorSpec &spec, const char *what) {
  throw Failure(kMSStatusLiteGraphFileError, "tensor '" + spec.name + "' " + what);
}

void LoadConstant(const TensorSpec &spec, lite::Tensor &tensor) {
  if (spec.compressed) Refuse(spec, "is compressed, which training does not support");
  if (spec.producer != kNoProducer) Refuse(spec, "is both a constant and the output of a node");
  if (!HasShape(tensor) || tensor.Size() == 0 || tensor.Size() > spec.data.size())
    Refuse(spec, "has less data than its shape needs");
  tensor.category = spec.dims.empty() ? lite::kConstScalar : lite::kConstTensor;
  Borrow(tensor, const_cast<char *>(spec.data.data()));
  if (tensor.type != kMSDataTypeNumberTypeFloat16) return;
  // Training is in float32 throughout.
  const auto *halves = static_cast<const uint16_t *>(tensor.data);
  tensor.type = kFloat32;
  Borrow(tensor, nullptr);
  if (!tensor.MutableData()) throw std::bad_alloc();
  std::transform(halves, halves + tensor.ElementsNum(), Floats(tensor), FromHalf);
}

}  // namespace

Values::Values(const Graph &graph)
    : graph_(graph), temporary_(graph.tensors.size()), written_(graph.tensors.size()), dynamic_(graph.tensors.size()) {
  for (const TensorSpec &spec : graph.tensors) {
    temporary_[tensors_.size()] = spec.producer != kNoProducer;
    lite::Tensor &tensor = *tensors_.emplace_back(NewTensor(spec.type, spec.dims, spec.format));
    tensor.name = spec.name;
    if (spec.constant()) LoadConstant(spec, tensor);
    lite::LiteSession::ConvertTensorsQuantParam(static_cast<const mindspore::schema::Tensor *>(spec.table.address()),
                                                &tensor);
  }
  for (uint32_t id : graph.inputs) {
    if (!HasShape(*tensors_[id])) Refuse(graph.tensors[id], "has an open size, but training needs fixed shapes");
    if (temporary_[id] || tensors_[id]->data) Refuse(graph.tensors[id], "cannot be an input of the model");
    tensors_[id]->category = lite::kGraphInput;
    Keep(id);
  }
  for (const Node &node : graph.nodes) {
    for (uint32_t id : WrittenInputs(node)) written_[id] = true;
    for (uint32_t id : node.inputs) {
      if (!temporary_[id] && !tensors_[id]->data && tensors_[id]->ElementsNum() != 0)
        Refuse(graph.tensors[id], "is read but never computed");
    }
  }
}

Tensors Values::At(const Ids &ids) const {
  Tensors found;
  for (uint32_t id : ids) found.push_back(tensors_[id].get());
  return found;
}

uint32_t Values::Add(const Shape &shape) {
  tensors_.push_back(NewTensor(kFloat32, shape));
  temporary_.push_back(true);
  written_.push_back(false);
  dynamic_.push_back(false);
  return tensors_.size() - 1;
}

void Values::Keep(uint32_t id) {
  lite::Tensor &tensor = *tensors_[id];
  temporary_[id] = false;
  if (dynamic_[id] || (tensor.data && !tensor.owns_data)) return;
  Buffer own(tensor.Size());
  if (tensor.data) memcpy(own.data(), tensor.data, tensor.Size());
  Borrow(tensor, own.data());
  kept_[id] = std::move(own);
}

void Values::Refit(uint32_t id) {
  const auto found = kept_.find(id);
  if (found == kept_.end() || found->second.size() >= tensors_[id]->Size()) return;
  found->second.Reserve(tensors_[id]->Size());
  Borrow(*tensors_[id], found->second.data());
}

void Values::Reset() {
  tensors_.resize(graph_.tensors.size());
  for (std::vector<bool> *flags : {&temporary_, &written_, &dynamic_}) flags->resize(size());
  for (size_t id = 0; id < size(); ++id) {
    if (temporary_[id]) Borrow(*tensors_[id], nullptr);
  }
}

}  // namespace bridge

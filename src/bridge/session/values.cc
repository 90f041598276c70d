// Creates a session's tensors from the file's descriptions, checks that each can be used, and manages their buffers.
#include "session/values.h"

#include "session/half.h"
#include "session/roles.h"

namespace bridge {
namespace {

[[noreturn]] void Refuse(const TensorSpec &spec, const char *what) {
  throw Failure(kMSStatusLiteGraphFileError, "tensor '" + std::string(spec.name) + "' " + what);
}

// Points the tensor at the constant's data, without a copy unless that is float16.
void LoadConstant(const TensorSpec &spec, lite::Tensor &tensor) {
  if (spec.compressed) Refuse(spec, "is compressed, which training does not support");
  if (spec.producer != kNoProducer) Refuse(spec, "is both a constant and the output of a node");
  if (!HasShape(tensor) || tensor.Size() == 0 || tensor.Size() > spec.data.size())
    Refuse(spec, "has less data than its shape needs");
  tensor.category = spec.dims.empty() ? lite::kConstScalar : lite::kConstTensor;
  Borrow(tensor, const_cast<char *>(spec.data.data()));
  if (tensor.type != kMSDataTypeNumberTypeFloat16) return;
  tensor.type = kFloat32;  // Training is in float32 throughout.
  Borrow(tensor, nullptr);
  if (!tensor.MutableData()) throw std::bad_alloc();
  const auto *halves = reinterpret_cast<const uint16_t *>(spec.data.data());
  std::transform(halves, halves + tensor.ElementsNum(), Floats(tensor), FromHalf);
}

}  // namespace

Values::Values(const Graph &graph) : graph_(graph), slots_(graph.tensors.size()) {
  for (uint32_t id = 0; id < size(); ++id) {
    if (graph.tensors[id].producer == kNoProducer) slots_[id].storage = kLasting;
    if (!IsTemporary(id) || graph.tensors[id].constant()) Create({id});
  }
  for (uint32_t id : graph.inputs) {
    lite::Tensor &input = (*this)[id];
    if (IsTemporary(id) || input.data) Refuse(graph.tensors[id], "cannot be an input of the model");
    if (!HasShape(input)) Refuse(graph.tensors[id], "has a dynamic dimension, but training needs fixed shapes");
    input.category = lite::kGraphInput;
    MakePersistent(id);
  }
  for (const Node &node : graph.nodes) {
    for (uint32_t id : WrittenInputs(node)) slots_[id].is_written = true;
    for (uint32_t id : node.inputs) {
      if (!IsTemporary(id) && !(*this)[id].data && (*this)[id].ElementsNum() != 0)
        Refuse(graph.tensors[id], "is read but never computed");
    }
  }
}

void Values::Create(const Ids &ids) {
  for (uint32_t id : ids) {
    std::unique_ptr<lite::Tensor> &tensor = slots_[id].tensor;
    if (tensor) continue;
    const TensorSpec &spec = graph_.tensors[id];
    tensor = NewTensor(spec.type, spec.dims, spec.format);
    tensor->name = spec.name;
    if (spec.constant()) LoadConstant(spec, *tensor);
    const auto *record = static_cast<const mindspore::schema::Tensor *>(spec.table.address());
    lite::LiteSession::ConvertTensorsQuantParam(record, tensor.get());
  }
}

Tensors Values::At(const Ids &ids) const {
  Tensors tensors;
  for (uint32_t id : ids) tensors.push_back(&(*this)[id]);
  return tensors;
}

uint32_t Values::Add(const Shape &shape) {
  slots_.push_back({NewTensor(kFloat32, shape)});
  return size() - 1;
}

void Values::MakePersistent(uint32_t id) {
  Create({id});
  if (IsDynamic(id)) return;
  slots_[id].storage = kLasting;
  lite::Tensor &tensor = (*this)[id];
  if (tensor.data && !tensor.owns_data) return;
  Buffer buffer(tensor.Size());
  if (tensor.data) memcpy(buffer.data(), tensor.data, tensor.Size());
  Borrow(tensor, buffer.data());
  persistent_buffers_[id] = std::move(buffer);
}

void Values::GrowToFit(uint32_t id) {
  const auto entry = persistent_buffers_.find(id);
  lite::Tensor &tensor = (*this)[id];
  if (entry == persistent_buffers_.end() || entry->second.size() >= tensor.Size()) return;
  entry->second.Reserve(tensor.Size());
  Borrow(tensor, entry->second.data());
}

void Values::Reset() {
  slots_.resize(graph_.tensors.size());
  for (size_t id = 0; id < size(); ++id) {
    if (IsTemporary(id)) Borrow((*this)[id], nullptr);
  }
}

Values::Saved Values::Save() {
  Saved saved;
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    const lite::Tensor &tensor = (*this)[id];
    saved.shapes.push_back(tensor.rank);
    saved.shapes.insert(saved.shapes.end(), tensor.dims, tensor.dims + tensor.rank);
  }
  for (size_t id = graph_.tensors.size(); id < size(); ++id) saved.added.push_back(std::move(slots_[id].tensor));
  Reset();
  return saved;
}

void Values::Restore(Saved saved) {
  const int *cursor = saved.shapes.data();
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    lite::Tensor &tensor = (*this)[id];
    tensor.rank = *cursor;
    std::copy_n(cursor + 1, tensor.rank, tensor.dims);
    cursor += 1 + tensor.rank;
  }
  for (auto &tensor : saved.added) slots_.push_back({std::move(tensor)});
}

void Values::RecordFullShapes() {
  for (Slot &slot : slots_) {
    if (!slot.tensor || !HasShape(*slot.tensor)) continue;
    slot.full_length = slot.tensor->rank ? slot.tensor->dims[0] : 1;
    slot.full_size = slot.tensor->ElementsNum();
  }
}

}  // namespace bridge

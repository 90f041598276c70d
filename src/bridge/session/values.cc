// Creates a session's tensors from the file's descriptions, checks that each can be used, and manages their buffers.
#include "session/values.h"

#include "session/half.h"
#include "session/roles.h"

namespace bridge {
namespace {

[[noreturn]] void Refuse(const TensorSpec &spec, const char *what) {
  throw Failure(kMSStatusLiteGraphFileError, "tensor '" + std::string(spec.name) + "' " + what);
}

// Replaces a tensor's borrowed float16 data with a float32 copy that the tensor owns.
void WidenToFloat32(lite::Tensor &tensor) {
  const auto *halves = static_cast<const uint16_t *>(tensor.data);
  tensor.type = kFloat32;
  Borrow(tensor, nullptr);
  if (!tensor.MutableData()) throw std::bad_alloc();
  std::transform(halves, halves + tensor.ElementsNum(), Floats(tensor), FromHalf);
}

// Points the tensor at the constant's data, without a copy unless that is float16.
void LoadConstant(const TensorSpec &spec, lite::Tensor &tensor) {
  if (spec.compressed) Refuse(spec, "is compressed, which training does not support");
  if (spec.producer != kNoProducer) Refuse(spec, "is both a constant and the output of a node");
  if (!HasShape(tensor) || tensor.Size() == 0 || tensor.Size() > spec.data.size())
    Refuse(spec, "has less data than its shape needs");
  tensor.category = spec.dims.empty() ? lite::kConstScalar : lite::kConstTensor;
  Borrow(tensor, const_cast<char *>(spec.data.data()));
  if (tensor.type == kMSDataTypeNumberTypeFloat16) WidenToFloat32(tensor);  // Training is in float32 throughout.
}

}  // namespace

Values::Values(const Graph &graph)
    : graph_(graph), tensors_(graph.tensors.size()), temporary_(size()), written_(size()), dynamic_(size()) {
  for (uint32_t id = 0; id < size(); ++id) {
    const TensorSpec &spec = graph.tensors[id];
    temporary_[id] = spec.producer != kNoProducer;
    if (!temporary_[id] || spec.constant()) Create({id});
  }
  Create(graph.inputs);
  for (uint32_t id : graph.inputs) {
    if (!HasShape(*tensors_[id])) Refuse(graph.tensors[id], "has a dynamic dimension, but training needs fixed shapes");
    if (temporary_[id] || tensors_[id]->data) Refuse(graph.tensors[id], "cannot be an input of the model");
    tensors_[id]->category = lite::kGraphInput;
    MakePersistent(id);
  }
  for (const Node &node : graph.nodes) {
    for (uint32_t id : WrittenInputs(node)) written_[id] = true;
    for (uint32_t id : node.inputs) {
      if (!temporary_[id] && !tensors_[id]->data && tensors_[id]->ElementsNum() != 0)
        Refuse(graph.tensors[id], "is read but never computed");
    }
  }
}

void Values::Create(const Ids &ids) {
  for (uint32_t id : ids) {
    if (tensors_[id]) continue;
    const TensorSpec &spec = graph_.tensors[id];
    tensors_[id] = NewTensor(spec.type, spec.dims, spec.format);
    lite::Tensor &tensor = *tensors_[id];
    tensor.name = spec.name;
    if (spec.constant()) LoadConstant(spec, tensor);
    lite::LiteSession::ConvertTensorsQuantParam(static_cast<const mindspore::schema::Tensor *>(spec.table.address()),
                                                &tensor);
  }
}

void Values::SetFloatShape(uint32_t id, const Shape &shape) {
  Create({id});
  lite::Tensor &tensor = *tensors_[id];
  tensor.type = kFloat32;
  tensor.rank = shape.size();
  std::copy(shape.begin(), shape.end(), tensor.dims);
  GrowToFit(id);
}

Tensors Values::At(const Ids &ids) const {
  Tensors tensors;
  for (uint32_t id : ids) tensors.push_back(&(*this)[id]);
  return tensors;
}

uint32_t Values::Add(const Shape &shape) {
  tensors_.push_back(NewTensor(kFloat32, shape));
  temporary_.push_back(true);
  written_.push_back(false);
  dynamic_.push_back(false);
  return tensors_.size() - 1;
}

void Values::MakePersistent(uint32_t id) {
  Create({id});
  lite::Tensor &tensor = *tensors_[id];
  temporary_[id] = false;
  const bool has_external_data = tensor.data && !tensor.owns_data;
  if (dynamic_[id] || has_external_data) return;
  Buffer buffer(tensor.Size());
  if (tensor.data) memcpy(buffer.data(), tensor.data, tensor.Size());
  Borrow(tensor, buffer.data());
  persistent_buffers_[id] = std::move(buffer);
}

void Values::GrowToFit(uint32_t id) {
  const auto entry = persistent_buffers_.find(id);
  if (entry == persistent_buffers_.end()) return;
  Buffer &buffer = entry->second;
  lite::Tensor &tensor = *tensors_[id];
  if (buffer.size() >= tensor.Size()) return;
  buffer.Reserve(tensor.Size());
  Borrow(tensor, buffer.data());
}

void Values::Reset() {
  tensors_.resize(graph_.tensors.size());
  for (std::vector<bool> *flags : {&temporary_, &written_, &dynamic_}) flags->resize(size());
  for (size_t id = 0; id < size(); ++id) {
    if (temporary_[id]) Borrow((*this)[id], nullptr);
  }
}

Values::OwnedTensors Values::TakeAdded() {
  const auto first_added = tensors_.begin() + graph_.tensors.size();
  OwnedTensors added(std::make_move_iterator(first_added), std::make_move_iterator(tensors_.end()));
  Reset();
  return added;
}

void Values::RestoreAdded(OwnedTensors added) {
  std::move(added.begin(), added.end(), std::back_inserter(tensors_));
  temporary_.resize(size(), true);
  written_.resize(size(), false);
  dynamic_.resize(size(), false);
}

std::vector<int> Values::AllShapes() const {
  std::vector<int> shapes;
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    const lite::Tensor &tensor = (*this)[id];
    shapes.push_back(tensor.rank);
    shapes.insert(shapes.end(), tensor.dims, tensor.dims + tensor.rank);
  }
  return shapes;
}

void Values::RestoreShapes(const std::vector<int> &shapes) {
  const int *cursor = shapes.data();
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    lite::Tensor &tensor = (*this)[id];
    tensor.rank = *cursor;
    std::copy_n(cursor + 1, tensor.rank, tensor.dims);
    cursor += 1 + tensor.rank;
  }
}

void Values::RecordFullShapes() {
  full_sizes_.resize(size());
  for (size_t id = 0; id < size(); ++id) {
    const lite::Tensor &tensor = (*this)[id];
    if (!HasShape(tensor)) continue;
    full_sizes_[id].length = tensor.rank ? tensor.dims[0] : 1;
    full_sizes_[id].elements = tensor.ElementsNum();
  }
}

void Values::Resize(uint32_t id, const lite::Tensor &source) {
  lite::Tensor &target = *tensors_[id];
  if (graph_.tensors[id].constant() && !original_digests_.count(id)) original_digests_[id].AddTensor(target);
  target.rank = source.rank;
  std::copy_n(source.dims, source.rank, target.dims);
  memmove(target.data, source.data, source.Size());
}

void Values::AddIfResized(uint32_t id, Digest &digest) const {
  const auto original = original_digests_.find(id);
  if (original == original_digests_.end()) return;
  Digest present;
  present.AddTensor(*tensors_[id]);
  if (present == original->second) return;
  digest.AddNumber(id);
  digest.AddDigest(present);
}

Digest Values::DigestOfSizes() const {
  Digest digest;
  for (uint32_t id : graph_.inputs) digest.AddShape(ShapeOf(*tensors_[id]));
  for (const auto &[id, original] : original_digests_) AddIfResized(id, digest);
  return digest;
}

}  // namespace bridge

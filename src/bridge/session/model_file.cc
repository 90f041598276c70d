// Unpacks a Graph's bytes into editable structs, edits those, and serializes them again.
#include "session/model_file.h"

#include <numeric>
#include <utility>

namespace bridge {
namespace {

// Returns 0, 1, ..., count - 1.
Ids IdRange(size_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

std::string_view OperatorOf(const schema::CNodeT &node) { return OperatorName(node.primitive->value.type); }

ModelFile::ModelFile(const Graph &graph) {
  const auto *root = static_cast<const schema::MetaGraph *>(FlatTable::Root(graph.bytes.data()).address());
  root->UnPackTo(reinterpret_cast<schema::MetaGraphT *>(static_cast<MetaGraphFields *>(this)), nullptr);
}

void ModelFile::StoreConstant(uint32_t id, const lite::Tensor &source) {
  schema::TensorT &tensor = *tensors[id];
  const auto *data = static_cast<const uint8_t *>(source.data);
  if (tensor.data_type != source.type) tensor.quantization.clear();
  tensor.node_type = kConstantNodeType;
  tensor.data_type = source.type;
  tensor.dims = ShapeOf(source);
  tensor.data.assign(data, data + source.Size());
}

void ModelFile::KeepOnly(const Ids &kept_nodes) {
  constexpr uint32_t kUnused = -1;
  Ids new_ids(tensors.size(), kUnused);
  decltype(tensors) old_tensors = std::exchange(tensors, decltype(tensors)());
  decltype(nodes) old_nodes = std::exchange(nodes, decltype(nodes)());
  const auto renumber = [&](Ids &ids) {
    for (uint32_t &id : ids) {
      if (new_ids[id] == kUnused) {
        new_ids[id] = tensors.size();
        tensors.push_back(std::move(old_tensors[id]));
      }
      id = new_ids[id];
    }
  };
  for (uint32_t id : kept_nodes) {
    nodes.push_back(std::move(old_nodes[id]));
    schema::CNodeT &node = *nodes.back();
    renumber(node.inputs);
    renumber(node.outputs);
  }
  renumber(outputs);
  const auto is_unused = [&](uint32_t id) { return new_ids[id] == kUnused; };
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(), is_unused), inputs.end());
  renumber(inputs);
  subgraphs.clear();
  subgraphs.emplace_back(
      new schema::SubGraphT{"main", inputs, outputs, IdRange(nodes.size()), IdRange(tensors.size())});
}

std::string ModelFile::Pack() const {
  flatbuffers::FlatBufferBuilder builder;
  // Reserve room for the whole file at once, since a builder that grows holds two copies for a moment.
  constexpr size_t kOverheadPerTensor = 256;
  for (const auto &tensor : tensors) builder.initial_size += tensor->data.size() + kOverheadPerTensor;
  size_t size = 0;
  const auto &fields = reinterpret_cast<const schema::MetaGraphT &>(static_cast<const MetaGraphFields &>(*this));
  const uint8_t *packed = lite::MetaGraphSerializer::GetMetaGraphPackedBuff(&builder, fields, &size);
  return {reinterpret_cast<const char *>(packed), size};
}

}  // namespace bridge

#include "session/model_file.h"

#include <numeric>
#include <utility>

namespace bridge {
namespace {

Ids FirstIds(size_t count) {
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

void ModelFile::Store(uint32_t id, const lite::Tensor &source) {
  schema::TensorT &tensor = *tensors[id];
  const auto *data = static_cast<const uint8_t *>(source.data);
  if (tensor.data_type != source.type) tensor.quantization.clear();
  tensor.node_type = kConstantNodeType;
  tensor.data_type = source.type;
  tensor.dims = ShapeOf(source);
  tensor.data.assign(data, data + source.Size());
}

void ModelFile::Keep(const Ids &kept_nodes) {
  constexpr uint32_t kDropped = -1;
  Ids moved_to(tensors.size(), kDropped);
  decltype(tensors) old_tensors = std::exchange(tensors, decltype(tensors)());
  decltype(nodes) old_nodes = std::exchange(nodes, decltype(nodes)());
  const auto renumber = [&](Ids &ids) {
    for (uint32_t &id : ids) {
      if (moved_to[id] == kDropped) {
        moved_to[id] = tensors.size();
        tensors.push_back(std::move(old_tensors[id]));
      }
      id = moved_to[id];
    }
  };
  for (uint32_t id : kept_nodes) {
    schema::CNodeT &node = *nodes.emplace_back(std::move(old_nodes[id]));
    renumber(node.inputs);
    renumber(node.outputs);
  }
  renumber(outputs);
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(), [&](uint32_t id) { return moved_to[id] == kDropped; }),
               inputs.end());
  renumber(inputs);
  subgraphs.clear();
  subgraphs.emplace_back(
      new schema::SubGraphT{"main", inputs, outputs, FirstIds(nodes.size()), FirstIds(tensors.size())});
}

std::string ModelFile::Pack() const {
  flatbuffers::FlatBufferBuilder builder;
  // Room for all of it at once: growing would hold two copies.
  for (const auto &tensor : tensors) builder.initial_size += tensor->data.size() + 256;
  size_t size = 0;
  const auto &fields = reinterpret_cast<const schema::MetaGraphT &>(static_cast<const MetaGraphFields &>(*this));
  const uint8_t *packed = lite::MetaGraphSerializer::GetMetaGraphPackedBuff(&builder, fields, &size);
  return {reinterpret_cast<const char *>(packed), size};
}

}  // namespace bridge

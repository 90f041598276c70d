#include "session/graph.h"

#include <algorithm>

#include "wheel_abi.h"

namespace bridge {
namespace {

enum GraphField { kVersion = 1, kGraphInputs = 3, kGraphOutputs = 4, kNodes = 6, kTensors = 7, kSubgraphs = 8 };
enum TensorField {
  kDataType = 1,
  kDims,
  kFormat,
  kData = 6,
  kGrids,
  kTensorName = 9,
  kHuffman,
  kCompression,
  kExternal
};
enum GridField { kScale, kZeroPoint };
enum NodeField { kNodeName, kPrimitive = 2, kInputs, kOutputs, kQuantization };

void RequireSound(bool condition, const char *reason) { Require(condition, kMSStatusLiteGraphFileError, reason); }

FlatTable VerifiedRoot(const Buffer &bytes) {
  RequireSound(bytes.size() >= 12 && memcmp(bytes.data() + 4, "MSL2", 4) == 0, "this is not a .ms model");
  const FlatTable root = FlatTable::Root(bytes.data());
  flatbuffers::Verifier verifier{reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size()};
  RequireSound(static_cast<const mindspore::schema::MetaGraph *>(root.address())->Verify(verifier),
               "the model is cut short or damaged");
  return root;
}

Ids TensorIds(FlatTable table, int field, size_t count) {
  Ids ids = table.Numbers<uint32_t>(field);
  for (uint32_t id : ids) RequireSound(id < count, "the model refers to a tensor that it does not have");
  return ids;
}

TensorSpec ReadTensor(FlatTable table) {
  TensorSpec tensor{
      table,
      std::string(table.Bytes(kTensorName)),
      table.Scalar<int>(kDataType),
      table.Scalar<int>(kFormat),
      table.Numbers<int>(kDims),
      table.Bytes(kData),
      table.Scalar<uint8_t>(kHuffman) || table.Scalar<int>(kCompression) || !table.Bytes(kExternal).empty()};
  RequireSound(tensor.dims.size() <= mindspore::lite::kMaxRank, "a tensor has more than 8 axes");
  return tensor;
}

Node ReadNode(FlatTable table, size_t tensor_count) {
  const FlatTable primitive = table.Table(kPrimitive);
  const int type = primitive.Scalar<uint8_t>(0);
  Require(!OperatorName(type).empty() && type != 0, kMSStatusLiteNotFindOp,
          "a node has no operator that MindSpore Lite 2.0.0 knows");
  return {std::string(table.Bytes(kNodeName)),
          type,
          OperatorName(type),
          primitive,
          primitive.Table(1),
          TensorIds(table, kInputs, tensor_count),
          TensorIds(table, kOutputs, tensor_count),
          table.Scalar<int>(kQuantization)};
}

}  // namespace

std::string_view OperatorName(int type) {
  return type == mindspore::lite::kAdamWeightDecay ? "AdamWeightDecay"
                                                   : mindspore::lite::PrimitiveCurVersionTypeName(type);
}

bool Contains(const Ids &ids, uint32_t id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

bool TensorSpec::HasUnitScale() const {
  const std::vector<FlatTable> grids = table.Tables(kGrids);
  return grids.size() == 1 && grids[0].Scalar<double>(kScale, 1) == 1 && grids[0].Scalar<int>(kZeroPoint) == 0;
}

bool Node::Is(std::initializer_list<std::string_view> ops) const {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

Graph::Graph(Buffer file) : bytes(std::move(file)) {
  const FlatTable root = VerifiedRoot(bytes);
  version = root.Bytes(kVersion);
  subgraphs = root.Bytes(kSubgraphs).size();
  for (FlatTable table : root.Tables(kTensors)) tensors.push_back(ReadTensor(table));
  for (FlatTable table : root.Tables(kNodes)) {
    nodes.push_back(ReadNode(table, tensors.size()));
    for (uint32_t id : nodes.back().outputs) tensors[id].producer = nodes.size() - 1;
  }
  inputs = TensorIds(root, kGraphInputs, tensors.size());
  outputs = TensorIds(root, kGraphOutputs, tensors.size());
}

Ids Graph::Ancestors(const Ids &wanted, const Ids &order) const {
  std::vector<bool> needed(nodes.size());
  for (Ids open = wanted; !open.empty();) {
    const int producer = tensors[open.back()].producer;
    open.pop_back();
    if (producer == kNoProducer || needed[producer]) continue;
    needed[producer] = true;
    open.insert(open.end(), nodes[producer].inputs.begin(), nodes[producer].inputs.end());
  }
  Ids found;
  std::copy_if(order.begin(), order.end(), std::back_inserter(found), [&](uint32_t id) { return needed[id]; });
  return found;
}

}  // namespace bridge

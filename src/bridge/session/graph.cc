// Parses a .ms file into a Graph. The library's FlatBuffers verifier checks the file's structure first, and this file
// then checks what that cannot, such as the tensor indices.
#include "session/graph.h"

#include <algorithm>

#include "wheel_abi.h"

namespace bridge {
namespace {

// The positions of the fields that are read, in the tables of MindSpore Lite's schema/model.fbs.
enum GraphField { kVersion = 1, kGraphInputs = 3, kGraphOutputs = 4, kNodes = 6, kTensors = 7, kSubgraphs = 8 };
enum TensorField {
  kDataType = 1,
  kDims = 2,
  kFormat = 3,
  kData = 6,
  kTensorName = 9,
  kHuffman = 10,
  kCompression = 11,
  kExternal = 12
};
enum NodeField { kNodeName = 0, kPrimitive = 2, kInputs = 3, kOutputs = 4, kQuantization = 5 };
enum PrimitiveField { kOperatorType = 0, kAttributes = 1 };

constexpr int kNoOperator = 0;

void RequireValid(bool condition, const char *reason) { Require(condition, kMSStatusLiteGraphFileError, reason); }

// A .ms file starts with the offset of its root table and then its identifier. The root table's start comes after
// those.
bool HasMsIdentifier(const Buffer &bytes) {
  constexpr size_t kMinFileSize = 12;
  constexpr std::string_view kIdentifier = "MSL2";
  if (bytes.size() < kMinFileSize) return false;
  return std::string_view(bytes.data() + sizeof(uint32_t), kIdentifier.size()) == kIdentifier;
}

FlatTable VerifiedRoot(const Buffer &bytes) {
  RequireValid(HasMsIdentifier(bytes), "this is not a .ms model");
  const FlatTable root = FlatTable::Root(bytes.data());
  flatbuffers::Verifier verifier{reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size()};
  RequireValid(static_cast<const mindspore::schema::MetaGraph *>(root.address())->Verify(verifier),
               "the model is cut short or damaged");
  return root;
}

Ids ReadTensorIds(FlatTable table, int field, size_t tensor_count) {
  Ids ids = table.Numbers<uint32_t>(field);
  for (uint32_t id : ids) RequireValid(id < tensor_count, "the model refers to a tensor that it does not have");
  return ids;
}

TensorSpec ReadTensor(FlatTable table) {
  const bool compressed =
      table.Scalar<uint8_t>(kHuffman) || table.Scalar<int>(kCompression) || !table.Bytes(kExternal).empty();
  TensorSpec tensor{table,
                    table.Bytes(kTensorName),
                    table.Scalar<int>(kDataType),
                    table.Scalar<int>(kFormat),
                    table.Numbers<int>(kDims),
                    table.Bytes(kData),
                    compressed};
  RequireValid(tensor.dims.size() <= mindspore::lite::kMaxRank, "a tensor has more than 8 axes");
  return tensor;
}

Node ReadNode(FlatTable table, size_t tensor_count) {
  const FlatTable primitive = table.Table(kPrimitive);
  const int type = primitive.Scalar<uint8_t>(kOperatorType);
  Require(!OperatorName(type).empty() && type != kNoOperator, kMSStatusLiteNotFindOp,
          "a node has no operator that MindSpore Lite 2.0.0 knows");
  return {table.Bytes(kNodeName),
          type,
          OperatorName(type),
          primitive,
          primitive.Table(kAttributes),
          ReadTensorIds(table, kInputs, tensor_count),
          ReadTensorIds(table, kOutputs, tensor_count),
          table.Scalar<int>(kQuantization)};
}

}  // namespace

std::string_view OperatorName(int type) {
  if (type == mindspore::lite::kAdamWeightDecay) return "AdamWeightDecay";
  return mindspore::lite::PrimitiveCurVersionTypeName(type);
}

bool Contains(const Ids &ids, uint32_t id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

bool Node::Is(std::initializer_list<std::string_view> ops) const {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

Graph::Graph(Buffer file) : bytes(std::move(file)) {
  const FlatTable root = VerifiedRoot(bytes);
  version = root.Bytes(kVersion);
  subgraph_count = root.Bytes(kSubgraphs).size();
  tensors.reserve(root.Bytes(kTensors).size());
  nodes.reserve(root.Bytes(kNodes).size());
  for (FlatTable table : root.Tables(kTensors)) tensors.push_back(ReadTensor(table));
  for (FlatTable table : root.Tables(kNodes)) {
    nodes.push_back(ReadNode(table, tensors.size()));
    for (uint32_t id : nodes.back().outputs) tensors[id].producer = nodes.size() - 1;
  }
  inputs = ReadTensorIds(root, kGraphInputs, tensors.size());
  outputs = ReadTensorIds(root, kGraphOutputs, tensors.size());
}

Ids Graph::Ancestors(const Ids &wanted, const Ids &order) const {
  std::vector<bool> needed(nodes.size());
  Ids to_visit = wanted;
  while (!to_visit.empty()) {
    const int producer = tensors[to_visit.back()].producer;
    to_visit.pop_back();
    if (producer == kNoProducer || needed[producer]) continue;
    needed[producer] = true;
    to_visit.insert(to_visit.end(), nodes[producer].inputs.begin(), nodes[producer].inputs.end());
  }
  Ids ancestors;
  std::copy_if(order.begin(), order.end(), std::back_inserter(ancestors), [&](uint32_t id) { return needed[id]; });
  return ancestors;
}

}  // namespace bridge

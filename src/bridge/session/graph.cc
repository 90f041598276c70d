// Parses a .ms file into a Graph. The library's FlatBuffers verifier checks the file's structure first, and this file
// then checks what that cannot, such as the tensor indices.
#include "session/graph.h"

#include "wheel_abi.h"

namespace bridge {
namespace {

// The positions of the fields that are read, in the tables of MindSpore Lite's schema/model.fbs.
enum GraphField { kVersion = 1, kGraphInputs = 3, kGraphOutputs, kNodes = 6, kTensors, kSubgraphs };
enum TensorField { kDataType = 1, kDims, kFormat, kData = 6, kTensorName = 9, kHuffman, kCompression, kExternal };
enum NodeField { kNodeName = 0, kPrimitive = 2, kInputs, kOutputs, kQuantization };
enum PrimitiveField { kOperatorType, kAttributes };

void RequireValid(bool condition, const char *reason) { Require(condition, kMSStatusLiteGraphFileError, reason); }

FlatTable VerifiedRoot(const Buffer &bytes) {
  // A .ms file starts with the offset of its root table, and then its identifier. The root table comes after those.
  constexpr size_t kMinFileSize = 12;
  RequireValid(bytes.size() >= kMinFileSize && memcmp(bytes.data() + sizeof(uint32_t), "MSL2", 4) == 0,
               "this is not a .ms model");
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
  TensorSpec tensor{table, table.Bytes(kTensorName), table.Scalar<int>(kDataType), table.Scalar<int>(kFormat)};
  tensor.dims = table.Numbers<int>(kDims);
  tensor.data = table.Bytes(kData);
  tensor.compressed =
      table.Scalar<uint8_t>(kHuffman) || table.Scalar<int>(kCompression) || table.Bytes(kExternal).size();
  RequireValid(tensor.dims.size() <= mindspore::lite::kMaxRank, "a tensor has more than 8 axes");
  return tensor;
}

Node ReadNode(FlatTable table, size_t tensor_count) {
  constexpr int kNoOperator = 0;
  const FlatTable primitive = table.Table(kPrimitive);
  const int type = primitive.Scalar<uint8_t>(kOperatorType);
  Node node{table.Bytes(kNodeName), type, OperatorName(type), primitive, primitive.Table(kAttributes)};
  Require(type != kNoOperator && !node.op.empty(), kMSStatusLiteNotFindOp,
          "a node has no operator that MindSpore Lite 2.0.0 knows");
  node.inputs = ReadTensorIds(table, kInputs, tensor_count);
  node.outputs = ReadTensorIds(table, kOutputs, tensor_count);
  node.quantization = table.Scalar<int>(kQuantization);
  RequireValid(!node.outputs.empty(), "a node has no outputs");
  return node;
}

}  // namespace

std::string_view OperatorName(int type) {
  if (type == mindspore::lite::kAdamWeightDecay) return "AdamWeightDecay";
  return mindspore::lite::PrimitiveCurVersionTypeName(type);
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

}  // namespace bridge

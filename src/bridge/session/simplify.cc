// Simplifies an inference export in one pass over its nodes: removes dropout and the reshapes around an embedding,
// drops batch norm's training outputs, and fuses a bias and a ReLU or ReLU6 into the matmul before them.
#include "session/simplify.h"

namespace bridge {
namespace {

// Values of the schema's ActivationType.
constexpr int8_t kNoActivation = 0;
constexpr int8_t kRelu = 1;
constexpr int8_t kRelu6 = 3;

class Simplifier {
 public:
  explicit Simplifier(ModelFile &file)
      : file_(file), reader_count_(file.tensors.size()), producer_(file.tensors.size()) {
    for (const auto &node : file.nodes) {
      for (uint32_t id : node->inputs) ++reader_count_[id];
    }
    for (uint32_t id : file.outputs) ++reader_count_[id];
  }

  // Simplifies one node, and returns whether it stays in the graph. Call it for each node in run order.
  bool Visit(schema::CNodeT &node) {
    const std::string_view op = OperatorOf(node);
    if (op == "Dropout") {
      BypassDropout(node);
      return false;
    }
    if (op == "BiasAdd" && TryFuseBias(node)) return false;
    if (op == "Activation" && TryFuseActivation(node)) return false;
    if (op == "Reshape" && TryFuseEmbedding(node)) return false;
    if (op == "FusedBatchNorm" && OnlyFirstOutputIsRead(node)) node.outputs.resize(1);
    for (uint32_t id : node.outputs) producer_[id] = &node;
    return true;
  }

 private:
  bool OnlyFirstOutputIsRead(const schema::CNodeT &node) const {
    return std::all_of(node.outputs.begin() + 1, node.outputs.end(),
                       [&](uint32_t id) { return reader_count_[id] == 0; });
  }

  // Makes every reader of the dropout's result read its input instead.
  void BypassDropout(const schema::CNodeT &node) {
    Require(OnlyFirstOutputIsRead(node), kMSStatusLiteParamInvalid,
            "a dropout mask cannot be part of an inference export");
    const uint32_t input = node.inputs[0];
    const uint32_t result = node.outputs[0];
    for (const auto &other : file_.nodes) std::replace(other->inputs.begin(), other->inputs.end(), result, input);
    // An output of the model keeps its name, unless that would rename another output, an input or a constant.
    if (Contains(file_.outputs, result) && !Contains(file_.outputs, input) && producer_[input])
      file_.tensors[input]->name = file_.tensors[result]->name;
    std::replace(file_.outputs.begin(), file_.outputs.end(), result, input);
    reader_count_[input] += reader_count_[result] - 1;  // The dropout itself no longer reads it.
  }

  // Returns the matmul that computes the node's first input, if it has no activation yet and no other reader. Otherwise
  // returns null.
  schema::CNodeT *FusableMatmul(const schema::CNodeT &node) const {
    schema::CNodeT *matmul = producer_[node.inputs[0]];
    const bool is_fusable = matmul && reader_count_[node.inputs[0]] == 1 && OperatorOf(*matmul) == "MatMulFusion" &&
                            matmul->primitive->value.attributes && ActivationOf(*matmul) == kNoActivation;
    return is_fusable ? matmul : nullptr;
  }

  static int8_t &ActivationOf(schema::CNodeT &matmul) {
    return static_cast<schema::MatMulFusionT *>(matmul.primitive->value.attributes)->activation;
  }

  // Makes `writer` write the result of `node`, which has been fused into it.
  void TakeOverOutput(schema::CNodeT &writer, const schema::CNodeT &node) {
    writer.outputs = node.outputs;
    producer_[node.outputs[0]] = &writer;
  }

  // Returns the shape that the gather would give with those indices, or an empty one if its axis is not known.
  Shape GatheredShape(const schema::CNodeT &gather, uint32_t indices) const {
    const schema::TensorT &axis_tensor = *file_.tensors[gather.inputs[2]];
    if (axis_tensor.data_type != kInt32 || axis_tensor.data.size() != sizeof(int)) return {};
    int axis;
    memcpy(&axis, axis_tensor.data.data(), sizeof axis);
    Shape dims = file_.tensors[gather.inputs[0]]->dims;
    const int rank = dims.size();
    if (axis < 0) axis += rank;
    const Shape &index_dims = file_.tensors[indices]->dims;
    if (axis < 0 || axis >= rank || index_dims.empty()) return {};
    dims.insert(dims.erase(dims.begin() + axis), index_dims.begin(), index_dims.end());
    return dims;
  }

  // MindSpore writes an embedding as a gather at flattened indices, and a reshape that holds the batch size. A gather
  // at the original indices gives the same, and lets the export be resized.
  bool TryFuseEmbedding(const schema::CNodeT &reshape) {
    schema::CNodeT *gather = producer_[reshape.inputs[0]];
    if (!gather || OperatorOf(*gather) != "Gather" || gather->inputs.size() != 3) return false;
    const schema::CNodeT *flatten = producer_[gather->inputs[1]];
    if (reader_count_[reshape.inputs[0]] != 1 || !flatten || OperatorOf(*flatten) != "Reshape") return false;
    const uint32_t indices = flatten->inputs[0];
    const Shape dims = GatheredShape(*gather, indices);
    if (dims.empty() || dims != file_.tensors[reshape.outputs[0]]->dims) return false;
    --reader_count_[gather->inputs[1]];
    ++reader_count_[indices];
    gather->inputs[1] = indices;
    TakeOverOutput(*gather, reshape);
    return true;
  }

  bool TryFuseBias(const schema::CNodeT &node) {
    schema::CNodeT *matmul = FusableMatmul(node);
    if (!matmul || matmul->inputs.size() != 2) return false;
    const schema::TensorT &bias = *file_.tensors[node.inputs[1]];
    const Shape &result_dims = file_.tensors[node.inputs[0]]->dims;
    // The bias must be a constant with one value for each column of the result.
    if (bias.data.empty() || result_dims.empty() || bias.dims != Shape{result_dims.back()}) return false;
    matmul->inputs.push_back(node.inputs[1]);
    TakeOverOutput(*matmul, node);
    return true;
  }

  bool TryFuseActivation(const schema::CNodeT &node) {
    schema::CNodeT *matmul = FusableMatmul(node);
    const auto *attributes = static_cast<const schema::ActivationT *>(node.primitive->value.attributes);
    if (!matmul || !attributes) return false;
    if (attributes->activation != kRelu && attributes->activation != kRelu6) return false;
    ActivationOf(*matmul) = attributes->activation;
    TakeOverOutput(*matmul, node);
    return true;
  }

  ModelFile &file_;
  std::vector<int> reader_count_;           // For each tensor. Being an output of the model counts as one reader.
  std::vector<schema::CNodeT *> producer_;  // For each tensor, among the nodes that have been visited and stay.
};

// Returns those of `nodes` that the file's outputs depend on.
Ids NeededNodes(const ModelFile &file, const Ids &nodes) {
  std::vector<bool> is_needed(file.tensors.size());
  for (uint32_t id : file.outputs) is_needed[id] = true;
  Ids reversed;
  for (auto id = nodes.rbegin(); id != nodes.rend(); ++id) {
    const schema::CNodeT &node = *file.nodes[*id];
    if (std::none_of(node.outputs.begin(), node.outputs.end(), [&](uint32_t output) { return is_needed[output]; }))
      continue;
    for (uint32_t input : node.inputs) is_needed[input] = true;
    reversed.push_back(*id);
  }
  return {reversed.rbegin(), reversed.rend()};
}

}  // namespace

void Simplify(ModelFile &file) {
  Simplifier simplifier(file);
  Ids kept;
  for (size_t id = 0; id < file.nodes.size(); ++id) {
    if (simplifier.Visit(*file.nodes[id])) kept.push_back(id);
  }
  Require(!kept.empty(), kMSStatusLiteParamInvalid, "the chosen outputs need no computation");
  file.KeepOnly(NeededNodes(file, kept));
}

}  // namespace bridge

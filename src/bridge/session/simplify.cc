#include "session/simplify.h"

namespace bridge {
namespace {

constexpr int8_t kNoActivation = 0, kRelu = 1, kRelu6 = 3;

class Simplifier {
 public:
  explicit Simplifier(ModelFile &file) : file_(file), readers_(file.tensors.size()), producer_(file.tensors.size()) {
    for (const auto &node : file.nodes) {
      for (uint32_t id : node->inputs) ++readers_[id];
    }
    for (uint32_t id : file.outputs) ++readers_[id];
  }

  // Visit the nodes in order. Returns whether the node stays.
  bool Visit(schema::CNodeT &node) {
    const std::string_view op = OperatorOf(node);
    if (op == "Dropout" && BypassDropout(node)) return false;
    if ((op == "BiasAdd" && FuseBias(node)) || (op == "Activation" && FuseActivation(node))) return false;
    if (op == "FusedBatchNorm" && OnlyFirstOutputIsRead(node)) node.outputs.resize(1);
    for (uint32_t id : node.outputs) producer_[id] = &node;
    return true;
  }

 private:
  bool OnlyFirstOutputIsRead(const schema::CNodeT &node) const {
    return std::all_of(node.outputs.begin() + 1, node.outputs.end(), [&](uint32_t id) { return readers_[id] == 0; });
  }

  bool BypassDropout(const schema::CNodeT &node) {
    Require(OnlyFirstOutputIsRead(node), kMSStatusLiteParamInvalid,
            "a dropout mask cannot be part of an inference export");
    const uint32_t from = node.outputs[0], to = node.inputs[0];
    for (const auto &other : file_.nodes) std::replace(other->inputs.begin(), other->inputs.end(), from, to);
    if (Contains(file_.outputs, from) && !Contains(file_.outputs, to) && producer_[to])
      file_.tensors[to]->name = file_.tensors[from]->name;
    std::replace(file_.outputs.begin(), file_.outputs.end(), from, to);
    readers_[to] += readers_[from] - 1;
    return true;
  }

  // The matrix product with no activation that feeds `node` and nothing else.
  schema::CNodeT *SoleProduct(const schema::CNodeT &node) const {
    schema::CNodeT *product = producer_[node.inputs[0]];
    const bool fits = product && readers_[node.inputs[0]] == 1 && OperatorOf(*product) == "MatMulFusion" &&
                      product->primitive->value.attributes && Activation(*product) == kNoActivation;
    return fits ? product : nullptr;
  }

  static int8_t &Activation(schema::CNodeT &product) {
    return static_cast<schema::MatMulFusionT *>(product.primitive->value.attributes)->activation;
  }

  bool Absorb(schema::CNodeT &product, const schema::CNodeT &node) {
    product.outputs = node.outputs;
    producer_[node.outputs[0]] = &product;
    return true;
  }

  bool FuseBias(const schema::CNodeT &node) {
    schema::CNodeT *product = SoleProduct(node);
    if (!product || product->inputs.size() != 2) return false;
    const schema::TensorT &bias = *file_.tensors[node.inputs[1]];
    const Shape &result = file_.tensors[node.inputs[0]]->dims;
    if (bias.data.empty() || result.empty() || bias.dims != Shape{result.back()}) return false;
    product->inputs.push_back(node.inputs[1]);
    return Absorb(*product, node);
  }

  bool FuseActivation(const schema::CNodeT &node) {
    schema::CNodeT *product = SoleProduct(node);
    // The kind is the first attribute of an Activation.
    const auto *kind = static_cast<const int8_t *>(node.primitive->value.attributes);
    if (!product || !kind || (*kind != kRelu && *kind != kRelu6)) return false;
    Activation(*product) = *kind;
    return Absorb(*product, node);
  }

  ModelFile &file_;
  std::vector<int> readers_;
  std::vector<schema::CNodeT *> producer_;
};

}  // namespace

void Simplify(ModelFile &file) {
  Simplifier simplifier(file);
  Ids kept;
  for (size_t id = 0; id < file.nodes.size(); ++id) {
    if (simplifier.Visit(*file.nodes[id])) kept.push_back(id);
  }
  Require(!kept.empty(), kMSStatusLiteParamInvalid, "the chosen outputs need no computation");
  file.Keep(kept);
}

}  // namespace bridge

#include "tuned/passes/int8_weights.h"

#include <map>

#include "tuned/passes/lower.h"

namespace bridge {
namespace {

struct Coded {
  uint32_t codes, node;
  Scales scales;
};

// The file spells it as a cast with the scale 1, and a product with the scales.
std::optional<Coded> AsCoded(const Graph &graph, const Values &values, const Node &product) {
  if (product.op != "MulFusion" || product.inputs.size() != 2 || product.attributes[attr::MulFusion::activation_type])
    return std::nullopt;
  const int producer = graph.tensors[product.inputs[0]].producer;
  if (producer == kNoProducer || graph.nodes[producer].op != "QuantDTypeCast") return std::nullopt;
  const uint32_t codes = graph.nodes[producer].inputs[0], scales = product.inputs[1];
  const Shape dims = ShapeOf(values[codes]), spread = ShapeOf(values[scales]);
  const bool plain = values.IsFrozen(codes) && values[codes].type == kMSDataTypeNumberTypeInt8 &&
                     graph.tensors[codes].HasUnitScale() && values.IsFrozen(scales) && values[scales].type == kFloat32;
  if (!plain || dims.size() < 2 || dims.size() != spread.size() || dims != ShapeOf(values[product.outputs[0]]))
    return std::nullopt;
  const int count = values[scales].ElementsNum();
  const bool by_row = spread[0] == dims[0] && count == dims[0];
  if (!by_row && !(dims.size() == 2 && spread == Shape{1, dims[1]})) return std::nullopt;
  const bool dense = graph.tensors[scales].name.find("/dense_scales") != std::string::npos;
  return Coded{codes, static_cast<uint32_t>(graph.tensors[product.outputs[0]].producer), {scales, by_row, dense}};
}

bool LooksRowsUp(const Step &step, const Values &values) {
  return step.kind == Kind::kLibrary && step.label == "Gather" && step.inputs.size() == 3 &&
         IntegersOf(values, step.inputs[2]) == Shape{0} && values[step.inputs[1]].type == kInt32 &&
         !values.IsDynamic(step.outputs[0]);
}

}  // namespace

void ReadCodes(const Graph &graph, Values &values, Steps &steps) {
  std::map<uint32_t, Coded> weights;
  for (const Node &node : graph.nodes) {
    if (const auto coded = AsCoded(graph, values, node)) weights.emplace(node.outputs[0], *coded);
  }
  if (weights.empty()) return;
  Steps result;
  for (Step &step : steps) {
    const bool looks_up = LooksRowsUp(step, values);
    const auto found = step.inputs.size() < 2 ? weights.end() : weights.find(step.inputs[!looks_up]);
    if (found != weights.end()) {
      const auto [codes, node, scales] = found->second;
      if (looks_up) {
        step.kind = Kind::kDecode;
        step.inputs = {codes, step.inputs[1]};
        step.scales = scales;
      } else if (step.kind == Kind::kProduct && values[codes].rank == 2) {
        step.inputs[1] = codes;
        step.scales = scales;
      } else if (step.kind == Kind::kConvolution || step.kind == Kind::kInputGradient) {
        step.inputs[1] = values.Add(ShapeOf(values[codes]));
        result.push_back({Kind::kDecode, node, {codes}, {step.inputs[1]}, "Decode"});
        result.back().scales = scales;
      }
    }
    result.push_back(std::move(step));
  }
  steps = std::move(result);
}

Codes CodesOf(const Values &values, uint32_t id, Scales scales) {
  const size_t rows = values[id].dims[0];
  return {static_cast<const int8_t *>(values[id].data),
          rows,
          values[id].ElementsNum() / rows,
          Floats(values[scales.id]),
          scales.by_row,
          scales.dense};
}

void Decode(ThreadPool &pool, const Codes &codes, const lite::Tensor *indices, const lite::Tensor &result) {
  const size_t count = indices ? indices->ElementsNum() : codes.rows;
  const int *rows = indices ? static_cast<const int *>(indices->data) : nullptr;
  const auto outside = [&](int row) { return static_cast<size_t>(row) >= codes.rows; };
  Require(!rows || std::none_of(rows, rows + count, outside), kMSStatusLiteInputParamInvalid,
          "an index is none of the table's rows");
  pool.Split(count, 1, MovingCost(count * codes.columns), [&](size_t first, size_t end, Scratch &) {
    for (size_t at = first; at < end; ++at)
      codes.Decode(rows ? rows[at] : at, 0, 1, codes.columns, Floats(result) + at * codes.columns, 0);
  });
}

}  // namespace bridge

#include "tuned/feature_cache.h"

#include "tuned/lower.h"

namespace bridge {
namespace {

enum class Role { kVaries, kFixed, kRows };

// Whether row i of the result depends on row i of the inputs alone. The batch is the first axis of each of those.
bool KeepsRowsApart(const Step &step, const Node &node, const Values &values, const std::vector<Role> &roles) {
  const auto rank = [&](uint32_t id) { return static_cast<int>(values[id].rank); };
  const auto spares_first = [&](int64_t axis) { return axis != 0 && axis != -rank(step.inputs[0]); };
  const lite::Tensor &output = values[step.outputs[0]];
  const bool only_first =
      std::none_of(step.inputs.begin() + 1, step.inputs.end(), [&](uint32_t id) { return roles[id] == Role::kRows; });
  if (node.Broadcasts()) {
    return std::all_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) {
      return roles[id] == Role::kRows ? values[id].rank == output.rank
                                      : values[id].rank < output.rank || values[id].dims[0] == 1;
    });
  }
  if (node.op == "MatMulFusion") {
    const bool by_batch =
        output.rank > 2 && values[step.inputs[1]].rank == output.rank && roles[step.inputs[1]] == Role::kRows;
    const bool by_row =
        only_first && rank(step.inputs[1]) == 2 && (output.rank > 2 || !node.attributes.Scalar<uint8_t>(0));
    return roles[step.inputs[0]] == Role::kRows && values[step.inputs[0]].rank == output.rank && (by_batch || by_row);
  }
  if (node.op == "Concat") {
    return spares_first(node.attributes.Scalar<int64_t>(0)) &&
           std::all_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) { return roles[id] == Role::kRows; });
  }
  if (node.op == "Gather")
    return step.inputs.size() == 3 && roles[step.inputs[0]] == Role::kFixed &&
           IntegersOf(values, step.inputs[2]) == Shape{0};
  if (!only_first) return false;
  if (step.kind == Kind::kView) return true;
  if (node.Is({"Transpose", "ReduceFusion"})) {
    const Shape axes = node.inputs.size() == 2 ? IntegersOf(values, node.inputs[1]).value_or(Shape{}) : Shape{};
    return !axes.empty() &&
           (node.op == "Transpose" ? axes[0] == 0 : std::all_of(axes.begin(), axes.end(), spares_first));
  }
  if (node.op == "LayerNormFusion")
    return spares_first(node.attributes.Scalar<int64_t>(0)) && spares_first(node.attributes.Scalar<int64_t>(3));
  if (node.op == "Softmax")
    return node.attributes.Numbers<int64_t>(0).size() == 1 && spares_first(node.attributes.Numbers<int64_t>(0)[0]);
  if (node.op == "PadFusion")
    return values[step.inputs[0]].rank > 1 && node.inputs.size() > 1 &&
           IntegersOf(values, node.inputs[1]).value_or(Shape{1})[0] == 0;
  return rank(step.inputs[0]) > 1 &&
         (step.kind == Kind::kScaleAndShift ||
          node.Is({"Conv2DFusion", "MaxPoolFusion", "AvgPoolFusion", "BiasAdd", "ScaleFusion", "FullConnection",
                   "Activation", "Clip", "Cast", "Erf", "Sqrt", "Square", "ExpFusion", "Abs", "Neg", "PReLUFusion"}));
}

// Below this many multiplications, computing a number again costs about as much as keeping it.
constexpr double kLeastWorkPerFeature = 32;

double Multiplications(const Step &step, const Node &node, const Values &values) {
  if (step.kind == Kind::kConvolution) return step.window.multiplications();
  if (!node.Is({"MatMulFusion", "FullConnection"})) return 0;
  const lite::Tensor &output = values[step.outputs[0]];
  return 1.0 * values[step.inputs[0]].ElementsNum() * output.dims[output.rank - 1];
}

uint64_t Mix(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Two independent multiply-and-fold chains. It guards against chance, not against an adversary.
void Hash(const char *bytes, size_t size, std::pair<uint64_t, uint64_t> &key) {
  const auto absorb = [&](const uint64_t (&words)[2]) {
    key = {Mix(words[0] ^ 0x9e3779b97f4a7c15, words[1] ^ key.first) + key.first + 1,
           Mix(words[1] ^ 0xc2b2ae3d27d4eb4f, words[0] ^ key.second) + key.second + 1};
  };
  uint64_t words[2];
  for (; size >= sizeof words; size -= sizeof words, bytes += sizeof words) {
    memcpy(words, bytes, sizeof words);
    absorb(words);
  }
  words[0] = words[1] = 0;
  memcpy(words, bytes, size);
  absorb(words);
}

// Calls body(bytes, size) for that row of each tensor.
template <class Body>
void ForRow(const Front &front, const Ids &tensors, const Values &values, size_t row, Body body) {
  for (uint32_t id : tensors) {
    const size_t size = values[id].Size() / front.rows;
    body(static_cast<char *>(values[id].data) + row * size, size);
  }
}

}  // namespace

Front::Front(const Graph &graph, const Values &values, Steps &all) {
  if (graph.inputs.empty() || !values[graph.inputs[0]].rank) return;
  rows = values[graph.inputs[0]].dims[0];
  const auto has_rows = [&](uint32_t id) {
    return !values.IsDynamic(id) && values[id].rank && static_cast<size_t>(values[id].dims[0]) == rows;
  };
  std::vector<Role> roles(values.size());
  for (size_t id = 0; id < values.size(); ++id) {
    if (values[id].category <= lite::kConstScalar && !values.IsWritten(id)) roles[id] = Role::kFixed;
    if (Contains(graph.inputs, id) && has_rows(id)) roles[id] = Role::kRows;
  }
  Steps front, rest;
  std::vector<bool> computed(values.size());
  for (const Step &step : all) {
    const auto any_input = [&](Role role) {
      return std::any_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) { return roles[id] == role; });
    };
    const bool fixed = step.kind == Kind::kFixedMoments && !any_input(Role::kVaries) && !any_input(Role::kRows);
    const bool by_rows = !any_input(Role::kVaries) && any_input(Role::kRows) &&
                         std::all_of(step.outputs.begin(), step.outputs.end(), has_rows) &&
                         KeepsRowsApart(step, graph.nodes[step.node], values, roles);
    if (fixed) roles[step.outputs[0]] = Role::kFixed;
    for (uint32_t id : by_rows ? step.outputs : Ids{}) {
      roles[id] = Role::kRows;
      computed[id] = true;
    }
    (fixed || by_rows ? front : rest).push_back(step);
  }

  std::vector<bool> needed(values.size());
  for (const Step &step : rest) {
    for (uint32_t id : step.inputs) needed[id] = true;
  }
  for (const Step &step : front) {
    std::copy_if(step.inputs.begin(), step.inputs.end(), std::back_inserter(inputs),
                 [&](uint32_t id) { return Contains(graph.inputs, id); });
    for (uint32_t id : step.outputs) {
      if (computed[id] && (needed[id] || !values.IsTemporary(id))) features.push_back(id);
    }
  }
  double work = 0, kept = 0;
  for (const Step &step : front) work += Multiplications(step, graph.nodes[step.node], values);
  for (uint32_t id : features) kept += values[id].ElementsNum();
  if (work <= kLeastWorkPerFeature * kept) return;
  // Coefficients that a later step reads are no features, so that step gets its own.
  for (const Step &step : front) {
    if (step.kind == Kind::kFixedMoments && needed[step.outputs[0]]) rest.insert(rest.begin(), step);
  }
  steps = front.size();
  all = front;
  all.insert(all.end(), rest.begin(), rest.end());
}

void FeatureCache::Reset(size_t budget) {
  rows_.clear();
  budget_ = budget;
}

bool FeatureCache::Recall(const Front &front, const Values &values) {
  keys_.assign(front.rows, {0x243f6a8885a308d3, 0x13198a2e03707344});
  for (size_t row = 0; row < front.rows; ++row) {
    ForRow(front, front.inputs, values, row, [&](const char *bytes, size_t size) { Hash(bytes, size, keys_[row]); });
  }
  if (!std::all_of(keys_.begin(), keys_.end(), [&](const Key &key) { return rows_.count(key); })) return false;
  for (size_t row = 0; row < front.rows; ++row) {
    const char *stored = rows_[keys_[row]].data();
    ForRow(front, front.features, values, row, [&](char *bytes, size_t size) {
      memcpy(bytes, stored, size);
      stored += size;
    });
  }
  return true;
}

void FeatureCache::Remember(const Front &front, const Values &values) {
  constexpr size_t kEntryBytes = 96;
  size_t row_size = 0;
  for (uint32_t id : front.features) row_size += values[id].Size() / front.rows;
  for (size_t row = 0; row < front.rows && (rows_.size() + 1) * (row_size + kEntryBytes) <= budget_; ++row) {
    std::vector<char> stored;
    stored.reserve(row_size);
    ForRow(front, front.features, values, row,
           [&](const char *bytes, size_t size) { stored.insert(stored.end(), bytes, bytes + size); });
    rows_.emplace(keys_[row], std::move(stored));
  }
}

}  // namespace bridge

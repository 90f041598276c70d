#include "tuned/passes/frozen_prefix.h"

#include "tuned/passes/axes.h"

namespace bridge {
namespace {

// What a tensor depends on. A step has the highest of its inputs'.
enum class Source { kFrozen, kSample, kAnything };

// Follows the samples of a batch from step to step.
class Tracer {
 public:
  Tracer(const Graph &graph, const Values &values, const Ids &samples, size_t rows)
      : graph_(graph), values_(values), rows_(rows), sources_(values.size(), Source::kAnything), runs_(values.size()) {
    for (size_t id = 0; id < values.size(); ++id) {
      if (values.IsFrozen(id)) sources_[id] = Source::kFrozen;
    }
    for (uint32_t id : samples) {
      if (!StartsWithRows(id)) continue;
      sources_[id] = Source::kSample;
      runs_[id] = Size(id) / rows;
    }
  }

  Source Trace(const Step &step) {
    const auto unsized = [&](uint32_t id) { return values_.IsDynamic(id) || !Size(id); };
    if (!IsPure(step, graph_.nodes[step.node]) || std::any_of(step.inputs.begin(), step.inputs.end(), unsized) ||
        std::any_of(step.outputs.begin(), step.outputs.end(), unsized))
      return Source::kAnything;
    Source source = Source::kFrozen;
    for (uint32_t id : step.inputs) source = std::max(source, sources_[id]);
    for (uint32_t id : step.outputs) {
      runs_[id] = source == Source::kAnything ? 0 : RunOf(step, id);
      if (!runs_[id] && source == Source::kSample) source = Source::kAnything;
    }
    for (uint32_t id : step.outputs) sources_[id] = source;
    return source;
  }

  Striped operator[](uint32_t id) const { return {id, runs_[id]}; }

 private:
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  size_t Stride(uint32_t id, size_t axis) const { return StrideOf(values_[id].dims, values_[id].rank, axis); }
  bool StartsWithRows(uint32_t id) const {
    return values_[id].rank && Size(id) && static_cast<size_t>(values_[id].dims[0]) == rows_;
  }

  // The axis along which the samples take turns, unless a reshape has spread them over several.
  int AxisOf(uint32_t id) const {
    for (size_t axis = 0; axis < values_[id].rank; ++axis) {
      const size_t stride = Stride(id, axis);
      if (runs_[id] % stride == 0 && stride * values_[id].dims[axis] % (runs_[id] * rows_) == 0) return axis;
    }
    return kNoAxis;
  }

  // 0 if the step may mix samples, or treat them differently.
  size_t RunOf(const Step &step, uint32_t output) const {
    const Node &node = graph_.nodes[step.node];
    const lite::Tensor &result = values_[output];
    const uint32_t first = step.inputs[0];
    if (rows_ == 1) return Size(output);
    if (step.kind == Kind::kView) return runs_[first];
    // Such as a class token, of which each sample gets a copy.
    if (step.kind == Kind::kBroadcast && !runs_[first] && values_[first].dims[0] == 1 && StartsWithRows(output))
      return Size(output) / rows_;
    size_t run = 0;
    int along = kNoAxis;
    for (size_t position = 0; position < step.inputs.size(); ++position) {
      const uint32_t id = step.inputs[position];
      if (!runs_[id]) continue;
      const int axis = AxisOf(id), to = axis == kNoAxis ? kNoAxis : OutputAxis(step, node, values_, position, axis);
      if (to < 0 || static_cast<size_t>(to) >= result.rank || result.dims[to] != values_[id].dims[axis]) return 0;
      const size_t its_run = runs_[id] / Stride(id, axis) * Stride(output, to);
      if (run && its_run != run) return 0;
      run = its_run;
      along = to;
    }
    for (size_t position = 0; run && position < step.inputs.size(); ++position) {
      const uint32_t id = step.inputs[position];
      for (size_t axis = 0; !runs_[id] && axis < values_[id].rank; ++axis) {
        if (values_[id].dims[axis] > 1 && OutputAxis(step, node, values_, position, axis) == along) return 0;
      }
    }
    return run;
  }

  const Graph &graph_;
  const Values &values_;
  const size_t rows_;
  std::vector<Source> sources_;
  std::vector<size_t> runs_;
};

// The steps of one source, and the frozen ones that they need. Marks what all those read in `needed`.
Steps Part(const Steps &all, const std::vector<Source> &sources, Source wanted, std::vector<bool> &needed) {
  Steps part;
  for (size_t index = all.size(); index-- > 0;) {
    const Step &step = all[index];
    const bool serves = sources[index] == Source::kFrozen &&
                        std::any_of(step.outputs.begin(), step.outputs.end(), [&](uint32_t id) { return needed[id]; });
    if (sources[index] != wanted && !serves) continue;
    for (uint32_t id : step.inputs) needed[id] = true;
    part.push_back(step);
  }
  return {part.rbegin(), part.rend()};
}

// Below this many multiplications, computing a number again costs about as much as keeping it.
constexpr double kLeastWorkPerFeature = 32;

double Multiplications(const Step &step, const Node &node, const Values &values) {
  if (step.kind == Kind::kConvolution) return step.window.multiplications();
  const lite::Tensor &output = values[step.outputs[0]];
  if (!node.Is({"MatMulFusion", "FullConnection"}) || !output.rank) return 0;
  return 1.0 * values[step.inputs[0]].ElementsNum() * output.dims[output.rank - 1];
}

// Those that a frozen layer reads. Labels and sample weights are left out, so that they do not tell samples apart.
Ids InputsOfLayers(const Graph &graph, const Values &values, const Steps &all) {
  std::vector<bool> needed(values.size()), trained(values.size());
  std::vector<const Step *> frozen;
  for (const Step &step : all) {
    const auto changes = [&](uint32_t id) { return trained[id] || values.IsWritten(id); };
    if (std::none_of(step.inputs.begin(), step.inputs.end(), changes)) {
      frozen.push_back(&step);
      continue;
    }
    for (uint32_t id : step.outputs) trained[id] = true;
  }
  for (auto at = frozen.rbegin(); at != frozen.rend(); ++at) {
    const Step &step = **at;
    if (Multiplications(step, graph.nodes[step.node], values) ||
        std::any_of(step.outputs.begin(), step.outputs.end(), [&](uint32_t id) { return needed[id]; })) {
      for (uint32_t id : step.inputs) needed[id] = true;
    }
  }
  Ids inputs;
  std::copy_if(graph.inputs.begin(), graph.inputs.end(), std::back_inserter(inputs),
               [&](uint32_t id) { return needed[id]; });
  return inputs;
}

}  // namespace

FrozenPrefix::FrozenPrefix(const Graph &graph, const Values &values, Steps &all) {
  if (graph.inputs.empty() || !values[graph.inputs[0]].rank) return;
  rows = values[graph.inputs[0]].dims[0];
  Tracer tracer(graph, values, InputsOfLayers(graph, values, all), rows);
  std::vector<Source> sources;
  for (const Step &step : all) sources.push_back(tracer.Trace(step));

  std::vector<bool> front_needs(values.size()), rest_needs(values.size());
  for (size_t id = 0; id < values.size(); ++id) rest_needs[id] = !values.IsTemporary(id);
  const Steps front = Part(all, sources, Source::kSample, front_needs);
  const Steps rest = Part(all, sources, Source::kAnything, rest_needs);
  for (uint32_t id : graph.inputs) {
    if (front_needs[id]) inputs.push_back(tracer[id]);
  }
  double work = 0, kept = 0;
  for (size_t index = 0; index < all.size(); ++index) {
    if (sources[index] != Source::kSample) continue;
    work += Multiplications(all[index], graph.nodes[all[index].node], values);
    for (uint32_t id : all[index].outputs) {
      if (!rest_needs[id]) continue;
      features.push_back(tracer[id]);
      kept += values[id].ElementsNum();
    }
  }
  if (work <= kLeastWorkPerFeature * kept) return;
  steps = front;
  all = rest;
}

}  // namespace bridge

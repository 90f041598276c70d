#include "tuned/passes/packing.h"

#include <map>

#include "tuned/passes/axes.h"
#include "tuned/tasks.h"

namespace bridge {
namespace {

class Constants {
 public:
  Constants(const Graph &graph, const Values &values) : graph_(graph), values_(values), known_(values.size()) {
    for (size_t id = 0; id < values.size(); ++id)
      known_[id] = (values.IsFrozen(id) || values.IsWritten(id)) && !values.IsBorrowed(id);
  }

  bool operator[](uint32_t id) const { return known_[id]; }

  // Whether the step gives some more.
  bool Trace(const Step &step) {
    const auto temporary = [&](uint32_t id) { return values_.IsTemporary(id); };
    const bool constant =
        !step.scales && (step.kind == Kind::kPack || IsPure(step, graph_.nodes[step.node])) &&
        std::all_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) { return known_[id]; }) &&
        std::all_of(step.outputs.begin(), step.outputs.end(), temporary);
    for (uint32_t id : step.outputs) known_[id] = constant;
    return constant;
  }

 private:
  const Graph &graph_;
  const Values &values_;
  std::vector<bool> known_;
};

}  // namespace

void PackOnce(const Graph &graph, Values &values, bool constants, Steps &steps) {
  constexpr size_t kManyReaders = 4, kManyRows = 256, kMostForRows = 1 << 20, kMostFloats = 1 << 28;
  using Key = std::tuple<uint32_t, bool>;
  std::map<Key, size_t> readers;
  std::map<Key, uint32_t> packs;
  const auto key_of = [](const Step &step) { return Key{step.inputs[1], step.factors.b.turned}; };
  for (const Step &step : steps) {
    if (step.kind == Kind::kProduct) ++readers[key_of(step)];
  }
  Constants known(graph, values);
  Steps result;
  for (Step &step : steps) {
    known.Trace(step);
    const bool multiplies = step.kind == Kind::kProduct && step.factors.b.count == 1 && !step.scales;
    const size_t size = multiplies || step.kind == Kind::kConvolution ? PackedFloats(step, values) : 0;
    bool packs_first = constants && size && known[step.inputs[1]] && (!step.has_norm || known[step.inputs.back()]);
    if (multiplies) {
      const bool tall = step.factors.rows * step.factors.count >= kManyRows;
      // A product with a turned left factor may rather turn its right one.
      const bool spares = size <= kMostForRows && !step.factors.a.turned;
      packs_first = readers[key_of(step)] >= kManyReaders || (tall ? spares : packs_first);
    }
    if (packs_first && size <= kMostFloats && (multiplies || !HasFrozenFilters(step, values))) {
      if (!multiplies || !packs.count(key_of(step))) {
        Step &pack = result.emplace_back(step);
        pack.kind = Kind::kPack;
        pack.label += "(packing)";
        pack.inputs = step.has_norm ? Ids{step.inputs[1], step.inputs.back()} : Ids{step.inputs[1]};
        pack.outputs = {packs[key_of(step)] = values.Add({static_cast<int>(size)})};
      }
      step.inputs[1] = packs[key_of(step)];
      step.packed = true;
    }
    result.push_back(std::move(step));
  }
  steps = std::move(result);
}

Steps TakeConstantSteps(const Graph &graph, const Values &values, Steps &steps) {
  Constants known(graph, values);
  Steps constant, rest;
  for (Step &step : steps) (known.Trace(step) ? constant : rest).push_back(std::move(step));
  steps = std::move(rest);
  return constant;
}

}  // namespace bridge

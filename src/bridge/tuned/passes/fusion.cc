#include "tuned/passes/fusion.h"

#include <set>

#include "tuned/kernels/chain.h"
#include "tuned/passes/formulas.h"
#include "tuned/passes/recompute.h"
#include "tuned/passes/rewrite.h"

namespace bridge {
namespace {

// A chain has at most five places for each formula, and room for 256.
constexpr size_t kLongestChain = 48, kMostPassedOver = 12;

bool IsPart(const Step &step, const Values &values) {
  return step.formula && step.formula->code == Code::kCopy &&
         step.formula->size < static_cast<size_t>(values[step.outputs[0]].ElementsNum());
}

// The parts of a long concatenation, such as a sequence's steps, are each copied while they are in the cache.
void CopyPartsEarly(const Values &values, Steps &steps) {
  constexpr size_t kMany = 8;
  std::vector<size_t> writers(values.size()), ready(values.size());
  for (const Step &step : steps) {
    for (uint32_t id : step.outputs) ++writers[id];
  }
  std::vector<Steps> slots(1);
  for (Step &step : steps) {
    const bool early = IsPart(step, values) && writers[step.outputs[0]] > kMany && ready[step.inputs[0]];
    const size_t slot = early ? ready[step.inputs[0]] : slots.size();
    slots.resize(std::max(slots.size(), slot + 1));
    for (uint32_t id : step.outputs) ready[id] = std::max(ready[id], slot);
    slots[slot].push_back(std::move(step));
  }
  steps.clear();
  for (Steps &slot : slots) std::move(slot.begin(), slot.end(), std::back_inserter(steps));
}

class Group {
 public:
  Group(const Values &values, const Step &first) : values_(values), space_(*first.formula) { Admit(first); }

  bool Admit(const Step &step) {
    const Formula &formula = *step.formula;
    Space space = space_;
    if (members_.size() == kLongestChain || !space.Admit(formula)) return false;
    for (const Strided &view : formula.operands) {
      if (Contains(late_, view.id)) return false;
      if (!Contains(results_, view.id)) continue;
      const bool whole = view == Strided::Whole(values_, view.id);
      const size_t size = values_[view.id].ElementsNum();
      if (!(size == formula.size ? whole : size == space.rows() && view == space.Repeated(view.id))) return false;
    }
    space_ = space;
    members_.push_back(&step);
    (formula.segment || IsPart(step, values_) ? late_ : results_).push_back(formula.result.id);
    return true;
  }

  // Whether the step reads what the group gives, or something large that it reads too.
  bool Touches(const Step &step) const {
    return std::any_of(step.inputs.begin(), step.inputs.end(), [&](uint32_t id) {
      const auto reads = [id](const Step *member) { return Contains(member->inputs, id); };
      const bool large = static_cast<size_t>(values_[id].ElementsNum()) >= space_.size;
      return Contains(results_, id) || (large && std::any_of(members_.begin(), members_.end(), reads));
    });
  }

  // `readers` counts those of each tensor.
  Step Joined(const std::vector<size_t> &readers) const {
    Step joined{Kind::kChain, members_[0]->node, {}, {}, ""};
    std::vector<Formula> formulas;
    Ids read;
    std::set<std::string> labels;
    for (const Step *step : members_) {
      formulas.push_back(*step->formula);
      read.insert(read.end(), step->inputs.begin(), step->inputs.end());
      if (labels.insert(step->label).second) joined.label += (labels.size() > 1 ? "+" : "") + step->label;
    }
    std::copy_if(read.begin(), read.end(), std::back_inserter(joined.inputs),
                 [&](uint32_t id) { return !Contains(results_, id); });
    joined.outputs = late_;
    for (uint32_t id : results_) {
      if (static_cast<size_t>(std::count(read.begin(), read.end(), id)) < readers[id]) joined.outputs.push_back(id);
    }
    joined.chain = std::make_shared<Chain>(values_, space_, formulas, joined.outputs);
    return joined;
  }

 private:
  const Values &values_;
  Space space_;
  std::vector<const Step *> members_;
  Ids results_, late_;  // The second are complete only when the chain has ended.
};

// A later step joins a chain if it needs nothing from the steps that it passes.
Steps Chained(const Graph &graph, const Values &values, const std::vector<bool> &wanted, const Steps &steps) {
  std::vector<size_t> readers(values.size());
  for (size_t id = 0; id < values.size(); ++id)
    readers[id] = !values.IsTemporary(id) || (id < wanted.size() && wanted[id]);
  for (const Step &step : steps) {
    for (uint32_t id : step.inputs) ++readers[id];
  }
  Steps chained;
  std::vector<bool> taken(steps.size());
  for (size_t first = 0; first < steps.size(); ++first) {
    if (taken[first]) continue;
    if (!steps[first].formula) {
      chained.push_back(steps[first]);
      continue;
    }
    Group group(values, steps[first]);
    Ids pending;
    for (size_t at = first + 1, passed = 0; at < steps.size() && passed < kMostPassedOver; ++at) {
      const Step &step = steps[at];
      if (taken[at]) continue;
      if (ChangesState(graph, step)) break;
      const auto waits = [&](uint32_t id) { return Contains(pending, id); };
      taken[at] = step.formula && std::none_of(step.inputs.begin(), step.inputs.end(), waits) &&
                  (!passed || group.Touches(step)) && group.Admit(step);
      if (taken[at]) continue;
      pending.insert(pending.end(), step.outputs.begin(), step.outputs.end());
      ++passed;
    }
    chained.push_back(group.Joined(readers));
  }
  return chained;
}

}  // namespace

void Fuse(const Graph &graph, Values &values, const std::vector<bool> &wanted, Steps &steps) {
  AddFormulas(graph, values, steps);
  DropUnused(graph, values, wanted, steps);
  Recompute(graph, values, steps);
  DropUnused(graph, values, wanted, steps);
  CopyPartsEarly(values, steps);
  steps = Chained(graph, values, wanted, steps);
}

}  // namespace bridge

// Groups steps that have formulas into chains, greedily and in run order.
#include <set>

#include "tuned/kernels/chain.h"
#include "tuned/passes/passes.h"

namespace bridge {
namespace {

// The steps that will become one chain.
class Group {
 public:
  Group(const Values &values, const Step &first) : values_(values), space_(*first.formula) { TryAdd(first); }

  // Adds the step if its formula can run in the same pass as the members. Otherwise it changes nothing.
  bool TryAdd(const Step &step) {
    const Formula &formula = *step.formula;
    IterationSpace space = space_;
    if (members_.size() == Chain::kMaxFormulas || !space.TryAdd(formula)) return false;
    for (const StridedView &view : formula.operands) {
      if (Contains(late_results_, view.id)) return false;
      if (!Contains(results_, view.id)) continue;
      // A member's result exists only for the current tile. It can be read in place, or as one number for each row.
      const size_t size = values_[view.id].ElementsNum();
      const StridedView one_per_row{view.id, 0, {{space.rows(), 1}, {space.width, 0}}};
      const bool within_tile = size == formula.size ? view == StridedView::Contiguous(values_, view.id)
                                                    : size == space.rows() && view == one_per_row;
      if (!within_tile) return false;
    }
    space_ = space;
    members_.push_back(&step);
    const size_t result_size = values_[formula.result.id].ElementsNum();
    const bool is_concat_part = formula.opcode == Opcode::kCopy && formula.size < result_size;
    Ids &results = formula.segment || is_concat_part ? late_results_ : results_;
    results.push_back(formula.result.id);
    return true;
  }

  // Whether the step reads a result of the group, or a large tensor that the group reads too.
  bool SharesDataWith(const Step &step) const {
    return AnyOf(step.inputs, [&](uint32_t id) {
      const auto reads_it = [id](const Step *member) { return Contains(member->inputs, id); };
      const bool is_large = static_cast<size_t>(values_[id].ElementsNum()) >= space_.size;
      return Contains(results_, id) || (is_large && AnyOf(members_, reads_it));
    });
  }

  // Returns the kChain step. A result that only members read is not stored.
  Step ToStep(const Ids &read_counts) const {
    Step fused{StepKind::kChain, members_[0]->node, {}, late_results_, ""};
    std::vector<Formula> formulas;
    Ids reads;
    std::set<std::string> labels;
    for (const Step *step : members_) {
      formulas.push_back(*step->formula);
      Append(reads, step->inputs);
      const bool is_new_label = labels.insert(step->label).second;
      if (is_new_label) fused.label += (labels.size() > 1 ? "+" : "") + step->label;
    }
    fused.inputs = Filter(reads, [&](uint32_t id) { return !Contains(results_, id); });
    const auto is_read_outside = [&](uint32_t id) {
      return std::count(reads.begin(), reads.end(), id) < read_counts[id];
    };
    Append(fused.outputs, Filter(results_, is_read_outside));
    fused.chain = std::make_shared<Chain>(values_, space_, formulas, fused.outputs, members_[0]->batch_invariant);
    return fused;
  }

 private:
  const Values &values_;
  IterationSpace space_;
  std::vector<const Step *> members_;
  Ids results_;
  Ids late_results_;  // Column sums and concatenations, which are complete only when the chain has ended.
};

// Starts a group with steps[first], adds later steps to it, and marks those in `taken`. A step can join across skipped
// ones if it needs none of their results and shares data with the group. None moves across a change of state.
Group GrowGroup(const Program &program, size_t first, std::vector<bool> &taken) {
  constexpr size_t kMaxSkippedSteps = 12;
  Group group(program.values, program.steps[first]);
  Ids skipped_outputs;
  for (size_t index = first + 1, skipped = 0; index < program.steps.size() && skipped < kMaxSkippedSteps; ++index) {
    const Step &step = program.steps[index];
    if (taken[index]) continue;
    if (ChangesState(program.graph, step)) break;
    const bool is_ready = !AnyOf(step.inputs, [&](uint32_t id) { return Contains(skipped_outputs, id); });
    taken[index] = step.formula && is_ready && (skipped == 0 || group.SharesDataWith(step)) && group.TryAdd(step);
    if (taken[index]) continue;
    Append(skipped_outputs, step.outputs);
    ++skipped;
  }
  return group;
}

}  // namespace

void FuseChains(Program &program) {
  AddFormulas(program);
  DropUnused(program);
  Recompute(program);
  DropUnused(program);
  const Ids read_counts = Usage(program).read_counts;
  Steps steps;
  std::vector<bool> taken(program.steps.size());
  for (size_t index = 0; index < taken.size(); ++index) {
    Step &step = program.steps[index];
    if (!taken[index])
      steps.push_back(step.formula ? GrowGroup(program, index, taken).ToStep(read_counts) : std::move(step));
  }
  program.steps = std::move(steps);
}

}  // namespace bridge

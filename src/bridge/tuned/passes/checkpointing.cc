// Fits a plan into a memory budget, by dropping results and running their steps again (gradient checkpointing). It
// changes no step, and a step that runs again is the same kernel on the same numbers, so no result changes by a bit.
//
// It simulates a run with a limit on the bytes that are held at once. When a result does not fit, the simulation drops
// the tensor that is cheapest to compute again for its size and for the time until it is needed. This is the rule of
// "Dynamic Tensor Rematerialization" (Kirisame et al., 2021), with the future known. FitArena tries ever lower limits.
#include <cmath>

#include "tuned/kernels/chain.h"
#include "tuned/passes/passes.h"
#include "tuned/tasks.h"

namespace bridge {
namespace {

constexpr size_t kNever = SIZE_MAX, kNoBlock = SIZE_MAX;
constexpr double kMaxRepeatedWork = 4;  // An order may repeat so many times the work of the whole plan.

// What is known of a temporary tensor that owns its memory.
struct TensorFacts {
  size_t bytes = 0;
  Ids aliases;                           // The tensor itself, and its views.
  std::vector<size_t> writers, readers;  // The steps, in order. A concatenation has several writers.
  bool is_large = false, is_repeatable = false;
};

// What is known of a step. Its tensors are the temporary owners, each listed once.
struct StepFacts {
  Ids inputs, outputs;
  double cost = 0;
  size_t deadline = 0;  // It can run again until that step, which changes an input such as a weight. 0 is for never.
  std::vector<std::pair<uint32_t, uint32_t>> overwrites;  // Each input, and an output that may take its memory.
  std::optional<uint32_t> feedable;                       // An input that it can read in slices, as the step names it.
};

// Whether the step does nothing but compute its outputs, with the same bits each time in one run of the plan.
bool IsRepeatable(const Step &step, const Node &node, const Network &network) {
  using Kind = StepKind;
  if (step.kind == Kind::kLibrary) return IsPure(step, node) || network.IsSeededDropout(step.node);
  constexpr Kind kKinds[] = {Kind::kConvolution, Kind::kInputGradient, Kind::kMatmul,     Kind::kMaxPool,
                             Kind::kChain,       Kind::kScaleAndShift, Kind::kBias,       Kind::kBroadcast,
                             Kind::kTranspose,   Kind::kPad,           Kind::kDequantize, Kind::kGather,
                             Kind::kPack};
  return std::count(std::begin(kKinds), std::end(kKinds), step.kind) > 0;
}

double CostOf(const Step &step, const Values &values) {
  double floats = 0, multiplications = 0;
  for (const Ids *ids : {&step.inputs, &step.outputs}) {
    for (uint32_t id : *ids) floats += values.IsDynamic(id) ? 0 : values[id].ElementsNum();
  }
  if (step.kind == StepKind::kMatmul) {
    multiplications = 1.0 * step.matmul.count * step.matmul.rows * step.matmul.depth * step.matmul.columns;
  } else if (step.kind == StepKind::kConvolution || step.kind == StepKind::kInputGradient ||
             step.kind == StepKind::kFilterGradient) {
    multiplications = step.window.matmul_equivalents();
  }
  return MemoryCost(floats) + MatmulCost(multiplications);
}

// The facts that all simulations share.
struct Facts {
  Facts(Program &program, const Network &network, size_t optional_steps, size_t min_large_bytes)
      : plan(program.steps), owners(Usage(program).owners), tensors(owners.size()), steps(plan.size()) {
    const Values &values = program.values;
    for (size_t index = 0; index < plan.size(); ++index) {
      if (plan[index].kind != StepKind::kView) AddStep(values, plan[index], index);
    }
    FindDeadlines(program, network, optional_steps);
    for (uint32_t id = 0; id < values.size(); ++id) {
      tensors[owners[id]].aliases.push_back(id);
      TensorFacts &tensor = tensors[id];
      if (tensor.writers.empty()) continue;
      tensor.bytes = values[id].Size();
      tensor.is_large = tensor.bytes >= min_large_bytes;
      tensor.is_repeatable = AllOf(tensor.writers, [&](size_t writer) { return steps[writer].deadline > 0; });
      if (tensor.is_large) large.push_back(id);
    }
    for (size_t index = 0; index < plan.size(); ++index) FindShortcuts(values, index);
  }

  const Steps &plan;
  Ids owners;  // For each tensor, the one that owns its memory.
  std::vector<TensorFacts> tensors;
  std::vector<StepFacts> steps;
  Ids large;
  double total_cost = 0;

 private:
  void AddStep(const Values &values, const Step &step, size_t index) {
    StepFacts &facts = steps[index];
    for (uint32_t id : step.inputs) {
      const uint32_t owner = owners[id];
      if (tensors[owner].writers.empty() || Contains(facts.inputs, owner)) continue;
      facts.inputs.push_back(owner);
      tensors[owner].readers.push_back(index);
    }
    for (uint32_t id : step.outputs) {
      const uint32_t owner = owners[id];
      if (!values.IsTemporary(owner) || Contains(facts.outputs, owner)) continue;
      facts.outputs.push_back(owner);
      tensors[owner].writers.push_back(index);
    }
    facts.cost = CostOf(step, values);
    total_cost += facts.cost;
  }

  void FindDeadlines(const Program &program, const Network &network, size_t optional_steps) {
    std::vector<size_t> next_change(owners.size(), kNever);
    for (size_t index = plan.size(); index-- > optional_steps;) {
      const Step &step = plan[index];
      if (step.kind == StepKind::kView) continue;
      Ids changed = OverwrittenInputs(program.graph, step);
      for (uint32_t id : step.outputs) {
        const std::vector<size_t> &readers = tensors[owners[id]].readers;
        const bool was_read = !readers.empty() && readers[0] <= index;
        if (was_read || !program.values.IsTemporary(owners[id])) changed.push_back(id);
      }
      for (uint32_t id : changed) next_change[owners[id]] = index;
      const auto is_final = [&](uint32_t id) { return next_change[owners[id]] == kNever; };
      if (!IsRepeatable(step, program.graph.nodes[step.node], network) || !AllOf(step.outputs, is_final)) continue;
      steps[index].deadline = kNever;
      for (uint32_t id : step.inputs) steps[index].deadline = std::min(steps[index].deadline, next_change[owners[id]]);
    }
  }

  // Finds the inputs that the step can overwrite, or read in slices.
  void FindShortcuts(const Values &values, size_t index) {
    const Step &step = plan[index];
    const bool is_norm_gradient = step.kind == StepKind::kNormGradient;
    if (!step.chain && !is_norm_gradient) return;
    for (uint32_t input : step.inputs) {
      const TensorFacts &tensor = tensors[owners[input]];
      const auto is_other_view = [&](uint32_t id) { return id != input && owners[id] == owners[input]; };
      if (!tensor.is_large || AnyOf(step.inputs, is_other_view)) continue;
      for (uint32_t output : step.outputs) {
        const bool fits = is_norm_gradient ? input == step.inputs[0] && output == step.outputs[0]
                                           : step.chain->CanOverwrite(values[input], values[output]);
        if (fits && tensors[output].writers.size() == 1) steps[index].overwrites.emplace_back(owners[input], output);
      }
      if (tensor.is_repeatable && CanFeed(plan[tensor.writers[0]], step, input, values)) steps[index].feedable = input;
    }
  }
};

class Simulation {
 public:
  Simulation(const Facts &facts, size_t limit) : facts_(facts), limit_(limit), states_(facts.tensors.size()) {}

  // Returns nothing if the steps cannot run within the limit.
  std::optional<RunOrder> Run() {
    for (now_ = 0; now_ < facts_.plan.size(); ++now_) {
      if (facts_.plan[now_].kind != StepKind::kView && !TryRun(now_)) return std::nullopt;
    }
    order_.arena_size = PlaceBlocks(order_.blocks);
    return std::move(order_);
  }

 private:
  // What it would take to drop a large tensor now. It includes the dropped tensors from which this one is computed, and
  // those that are computed from it.
  struct Outlook {
    size_t next_need = kNever, last_need = 0;
    size_t deadline = kNever;
    double cost_before = 0, cost_after = 0;
  };
  struct State {
    size_t block = kNoBlock;
    bool is_complete = false;  // The block holds the whole value.
    int pins = 0;              // So many runs under way need it.
    Outlook outlook;
  };

  // Appends a run of the step, after those that bring its inputs back.
  bool TryRun(size_t index) {
    const StepFacts &step = facts_.steps[index];
    if (index < now_) {
      repeated_cost_ += step.cost;
      if (now_ > step.deadline || repeated_cost_ > kMaxRepeatedWork * facts_.total_cost) return false;
    }
    StepRun run{index};
    Ids inputs = step.inputs;
    // Slices are computed anew for each reader, so they are only for a step that reads two huge tensors.
    const uint32_t feedable = facts_.owners[step.feedable.value_or(0)];
    const auto is_other_huge = [&](uint32_t id) { return id != feedable && IsHuge(id); };
    const bool may_feed = step.feedable && IsHuge(feedable) && AnyOf(inputs, is_other_huge);
    if (may_feed) inputs.erase(std::find(inputs.begin(), inputs.end(), feedable));
    if (!TryPin(inputs)) return false;
    size_t slice_bytes = 0;
    if (may_feed) {
      Ids more{feedable};
      if (!states_[feedable].is_complete) {
        run.feeder = facts_.tensors[feedable].writers[0];
        run.fed_input = *step.feedable;
        if (now_ > facts_.steps[*run.feeder].deadline) return false;
        slice_bytes = FeedBytes(facts_.plan[*run.feeder]);
        more = facts_.steps[*run.feeder].inputs;
      }
      if (!TryPin(more)) return false;
      Append(inputs, more);
    }
    std::vector<size_t> used_blocks;
    for (uint32_t id : inputs) used_blocks.push_back(states_[id].block);
    if (!TryPlaceOutputs(run, slice_bytes)) return false;
    if (run.feeder) run.placements.push_back({run.fed_input, AddBlock(slice_bytes)});
    for (uint32_t id : step.outputs) used_blocks.push_back(states_[id].block);
    for (size_t block : used_blocks) order_.blocks[block].last_step = order_.runs.size();
    for (uint32_t id : inputs) --states_[id].pins;
    order_.runs.push_back(std::move(run));
    return true;
  }

  // Makes sure that the tensors are there, and that they stay. The missing ones come first, since computing those may
  // need the room of the others.
  bool TryPin(Ids ids) {
    std::stable_partition(ids.begin(), ids.end(), [&](uint32_t id) { return !states_[id].is_complete; });
    for (uint32_t id : ids) {
      ++states_[id].pins;
      if (states_[id].is_complete) continue;
      const TensorFacts &tensor = facts_.tensors[id];
      if (!tensor.is_repeatable || !AllOf(tensor.writers, [&](size_t writer) { return TryRun(writer); })) return false;
      states_[id].is_complete = true;
    }
    return true;
  }

  bool IsHuge(uint32_t id) const { return facts_.tensors[id].bytes > limit_ / 3; }

  // Gives each output of the run a block, and drops other tensors until those fit, and `extra_bytes` too.
  bool TryPlaceOutputs(StepRun &run, size_t extra_bytes) {
    const StepFacts &step = facts_.steps[run.step];
    Ids unplaced;
    for (uint32_t id : step.outputs) {
      const TensorFacts &tensor = facts_.tensors[id];
      const bool is_last_part = run.step == now_ && (now_ == tensor.writers.back() || !tensor.is_repeatable);
      states_[id].is_complete |= tensor.writers.size() == 1 || is_last_part;
      ++states_[id].pins;
      if (states_[id].block != kNoBlock) continue;
      unplaced.push_back(id);
      if (tensor.is_large) held_bytes_ += tensor.bytes;
    }
    while (held_bytes_ + extra_bytes > limit_) {
      if (!TryDropSome(run)) return false;
    }
    for (uint32_t id : unplaced) {
      if (states_[id].block == kNoBlock) states_[id].block = AddBlock(facts_.tensors[id].bytes);
      for (uint32_t alias : facts_.tensors[id].aliases) run.placements.push_back({alias, states_[id].block});
    }
    for (uint32_t id : step.outputs) --states_[id].pins;
    return true;
  }

  size_t AddBlock(size_t bytes) {
    order_.blocks.push_back({bytes, order_.runs.size(), order_.runs.size()});
    return order_.blocks.size() - 1;
  }

  // Drops all tensors that are no longer needed, or else the one with the best score. An input of the run counts if an
  // output can overwrite it.
  bool TryDropSome(const StepRun &run) {
    UpdateOutlooks(/*first_step=*/run.step == now_ ? now_ + 1 : now_);
    const size_t held_before = held_bytes_;
    std::optional<uint32_t> best;
    double best_score = INFINITY;
    for (uint32_t id : facts_.large) {
      const TensorFacts &tensor = facts_.tensors[id];
      const State &state = states_[id];
      const bool is_being_written = tensor.writers.back() >= now_;
      if (state.block == kNoBlock || is_being_written || (state.pins > 0 && !Overwriter(run, id))) continue;
      const Outlook &outlook = state.outlook;
      if (outlook.next_need == kNever || !state.is_complete) {
        Drop(run, id);
      } else if (tensor.is_repeatable && outlook.last_need <= outlook.deadline) {
        const double score = (outlook.cost_before + outlook.cost_after) / tensor.bytes / (outlook.next_need - now_ + 1);
        if (score < best_score) best = id;
        best_score = std::min(best_score, score);
      }
    }
    if (held_bytes_ == held_before && best) Drop(run, *best);
    return held_bytes_ < held_before;
  }

  // Returns an output of the run that has no block yet and can take that of `input`, which no other run needs.
  std::optional<uint32_t> Overwriter(const StepRun &run, uint32_t input) const {
    if (states_[input].pins != 1) return std::nullopt;
    if (run.feeder && Contains(facts_.steps[*run.feeder].inputs, input)) return std::nullopt;
    if (run.feeder && input == facts_.owners[run.fed_input]) return std::nullopt;
    for (const auto &[operand, output] : facts_.steps[run.step].overwrites) {
      if (operand == input && states_[output].block == kNoBlock) return output;
    }
    return std::nullopt;
  }

  void Drop(const StepRun &run, uint32_t id) {
    State &state = states_[id];
    if (const auto output = Overwriter(run, id)) states_[*output].block = state.block;
    state.block = kNoBlock;
    state.is_complete = false;
    held_bytes_ -= facts_.tensors[id].bytes;
  }

  // `first_step` is the first step whose reads are still to come. Costs follow the longest path, since a sum over all
  // paths would count the steps before a residual block twice for each block.
  void UpdateOutlooks(size_t first_step) {
    for (uint32_t id : facts_.large) {
      const std::vector<size_t> &readers = facts_.tensors[id].readers;
      const auto next = std::lower_bound(readers.begin(), readers.end(), first_step);
      states_[id].outlook = next == readers.end() ? Outlook{} : Outlook{*next, readers.back()};
    }
    for (size_t index = now_; index-- > 0;) {
      const StepFacts &step = facts_.steps[index];
      for (uint32_t output : step.outputs) {
        const Outlook &after = states_[output].outlook;
        if (states_[output].is_complete || after.next_need == kNever || facts_.tensors[output].writers.back() >= now_)
          continue;
        for (uint32_t input : step.inputs) {
          Outlook &outlook = states_[input].outlook;
          outlook.next_need = std::min(outlook.next_need, after.next_need);
          outlook.last_need = std::max(outlook.last_need, after.last_need);
          outlook.cost_after = std::max(outlook.cost_after, after.cost_after + step.cost);
        }
      }
    }
    for (size_t index = 0; index < now_; ++index) {
      const StepFacts &step = facts_.steps[index];
      size_t deadline = step.deadline;
      double cost = 0;
      for (uint32_t input : step.inputs) {
        if (states_[input].is_complete) continue;
        deadline = std::min(deadline, states_[input].outlook.deadline);
        cost = std::max(cost, states_[input].outlook.cost_before);
      }
      for (uint32_t output : step.outputs) {
        Outlook &outlook = states_[output].outlook;
        outlook.deadline = std::min(outlook.deadline, deadline);
        outlook.cost_before = std::max(outlook.cost_before, cost + step.cost);
      }
    }
  }

  const Facts &facts_;
  const size_t limit_;
  std::vector<State> states_;  // For each tensor.
  RunOrder order_;
  size_t now_ = 0;         // The step that is about to run for the first time.
  size_t held_bytes_ = 0;  // Those of the large tensors.
  double repeated_cost_ = 0;
};

}  // namespace

std::optional<RunOrder> FitArena(Program &program, const Network &network, size_t optional_steps, size_t usual_size,
                                 size_t budget) {
  constexpr size_t kSmallTensorsPerArena = 4096;  // A tensor below that share of the usual arena is never dropped.
  constexpr size_t kMaxShrinkage = 64;
  constexpr double kLimitRatio = 0.97;  // Each limit that is tried, over the one before.
  const Facts facts(program, network, optional_steps, usual_size / kSmallTensorsPerArena + 1);
  // Gaps make an arena larger than its limit. The limits do not depend on the budget, so that the smallest arena which
  // one call finds is found again by a call with that budget.
  std::vector<size_t> limits;
  for (size_t limit = usual_size; limit > usual_size / kMaxShrinkage; limit *= kLimitRatio) limits.push_back(limit);
  const auto within_budget = std::find_if(limits.begin(), limits.end(), [&](size_t limit) { return limit <= budget; });
  std::reverse(limits.begin(), within_budget);
  std::rotate(limits.begin(), within_budget, limits.end());

  std::optional<RunOrder> best;
  for (size_t limit : limits) {
    const size_t best_size = best ? best->arena_size : usual_size;
    if (best_size <= budget || limit > 2 * best_size) break;
    std::optional<RunOrder> order = Simulation(facts, limit).Run();
    if (order && order->arena_size < best_size) best = std::move(order);
  }
  return best;
}

}  // namespace bridge

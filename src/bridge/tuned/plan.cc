// Lists the passes that build a training or an evaluation plan, and runs the finished plan.
#include "tuned/plan.h"

#include "session/undo.h"
#include "tuned/kernels/cross_entropy.h"
#include "tuned/kernels/updates.h"
#include "tuned/passes/composites.h"
#include "tuned/passes/fusion.h"
#include "tuned/passes/idle_updates.h"
#include "tuned/passes/in_place.h"
#include "tuned/passes/int8_weights.h"
#include "tuned/passes/lower.h"
#include "tuned/passes/ordering.h"
#include "tuned/passes/packing.h"
#include "tuned/passes/queries.h"
#include "tuned/passes/recompute.h"
#include "tuned/passes/rewrite.h"

namespace bridge {
namespace {

// The passes with which both kinds of plan begin.
Steps LowerAndRewrite(const TaskContext &context, const Network &network, Values &values, Mode mode) {
  Steps steps = Lower(context.graph, network, values, mode);
  UseComposites(context.composites, values, steps);
  UseInt8Weights(context.graph, context.composites, values, steps);
  Rewrite(context.graph, values, mode, steps);
  if (!context.keeps_predictions) OverwriteLogits(values, steps);
  return steps;
}

}  // namespace

std::unique_ptr<Plan> PlanTraining(TaskContext &context, Network &network, Values &values) {
  const Graph &graph = context.graph;
  Schedule schedule;
  schedule.body = LowerAndRewrite(context, network, values, Mode::kTraining);
  schedule.frozen_prefix = TakeFrozenPrefix(graph, values, schedule.body, schedule.prelude);
  AddPackSteps(graph, values, Mode::kTraining, schedule.prelude);
  AddPackSteps(graph, values, Mode::kTraining, schedule.body);
  GuardIdleUpdates(graph, values, schedule.body);
  FuseChains(graph, values, {}, schedule.body);
  AssignInPlace(graph, values, schedule.body);
  MoveUpdatesEarly(graph, values, schedule.body);

  std::vector<bool> is_feature(values.size());
  for (const BatchedTensor &feature : schedule.frozen_prefix->features) is_feature[feature.id] = true;
  FuseChains(graph, values, is_feature, schedule.prelude);
  return std::make_unique<Plan>(context, network, values, std::move(schedule));
}

std::unique_ptr<Plan> PlanEvaluation(TaskContext &context, Network &network, Values &values) {
  const Graph &graph = context.graph;
  Schedule schedule;
  schedule.body = LowerAndRewrite(context, network, values, Mode::kEvaluation);
  AddPackSteps(graph, values, Mode::kEvaluation, schedule.body);
  schedule.prelude = TakeConstantSteps(graph, values, schedule.body);
  FuseChains(graph, values, {}, schedule.body);
  MoveUpdatesEarly(graph, values, schedule.body);

  std::vector<bool> body_reads(values.size());
  for (const Step &step : schedule.body) {
    for (uint32_t id : step.inputs) body_reads[id] = true;
  }
  FuseChains(graph, values, body_reads, schedule.prelude);
  for (const Step &step : schedule.prelude) {
    for (uint32_t id : step.outputs) {
      if (id < body_reads.size() && body_reads[id]) schedule.precomputed.push_back(id);
    }
  }
  return std::make_unique<Plan>(context, network, values, std::move(schedule));
}

Plan::Plan(TaskContext &context, Network &network, const Values &values, Schedule schedule)
    : graph_(context.graph),
      pool_(context.pool),
      network_(network),
      values_(values),
      frozen_prefix_(std::move(schedule.frozen_prefix)),
      budget_(context.memory_budget) {
  Steps steps = schedule.prelude;
  std::move(schedule.body.begin(), schedule.body.end(), std::back_inserter(steps));
  size_t first_new_step = 0;
  for (const StepRun &run : PlanMemory(steps, schedule, context)) {
    const Step &step = steps[run.step];
    Task task = run.feeder ? MakeFedTask(steps[*run.feeder], step, run.fed_input, context) : CompileStep(step, context);
    const bool assigns = step.chain && AnyOf(step.outputs, [&](uint32_t id) { return values_.IsWritten(id); });
    if (assigns) {
      task = [this, run_chain = std::move(task)] {
        network_.NoteUpdate();
        run_chain();
      };
    }
    std::string label = step.label;
    if (step.kind == StepKind::kLibrary && !network_.optimizer(step.node)) label += "(library)";
    if (run.step < first_new_step) label += "(again)";
    if (run.feeder) label += "(sliced)";
    first_new_step = std::max(first_new_step, run.step + 1);
    const bool is_update = assigns || IsUpdate(graph_.nodes[step.node], values_);
    steps_.push_back({WithPlacements(std::move(task), run.placements, context.arena), step.node, label, is_update});
    if (first_new_step <= schedule.prelude.size()) prelude_size_ = steps_.size();
  }
  if (is_constrained_ && !frozen_prefix_) prelude_size_ = 0;
}

// Lays out the temporary tensors, and returns the order in which the steps have to run for that. It may change them.
std::vector<StepRun> Plan::PlanMemory(Steps &steps, const Schedule &schedule, const TaskContext &context) {
  std::vector<StepRun> runs;
  for (size_t index = 0; index < steps.size(); ++index) {
    const Step &step = steps[index];
    if (step.kind == StepKind::kView) {
      layout_.AddView(values_, step.inputs[0], step.outputs[0]);
    } else {
      layout_.Add(values_, step.inputs, step.outputs);
      runs.push_back({index});
    }
  }
  layout_.Finish(schedule.precomputed);
  memory_ = EstimateOutsideArena(steps, context);
  size_t arena_budget = budget_ - std::min(budget_, TotalOf(memory_));
  is_constrained_ = layout_.arena_size() > arena_budget;
  if (is_constrained_) {
    // If it can, the plan leaves room for two copies of the batch, which a loop that feeds it is likely to make.
    for (uint32_t id : graph_.inputs) {
      if (!values_.IsWritten(id)) arena_budget -= std::min(arena_budget, 2 * values_[id].Size());
    }
    // Precomputed results are not kept then, so only a frozen prefix is ever skipped.
    const size_t optional_steps = frozen_prefix_ ? schedule.prelude.size() : 0;
    const size_t usual_size = layout_.arena_size();
    auto order = FitArena(graph_, network_, values_, steps, optional_steps, usual_size, arena_budget);
    if (!order || order->arena_size > arena_budget) {
      Steps leaner = WithoutStoredCopies(values_, optional_steps, steps);
      auto other = FitArena(graph_, network_, values_, leaner, optional_steps, usual_size, arena_budget);
      if (other && (!order || other->arena_size < order->arena_size)) {
        order = std::move(other);
        steps = std::move(leaner);
      }
    }
    if (order) {
      runs = std::move(order->runs);
      layout_.Replace(std::move(order->blocks), order->arena_size);
      for (const StepRun &run : runs) {
        for (const auto &[tensor, block] : run.placements) layout_.Assign(tensor, block);
      }
    }
  }
  memory_.arena = layout_.arena_size();
  return runs;
}

Task Plan::CompileStep(const Step &step, TaskContext &context) {
  if (Task task = MakeTask(step, context)) return task;
  return [this, step] { RunNode(step); };
}

// Returns a task that first points those tensors at their blocks.
Task Plan::WithPlacements(Task task, const std::vector<Placement> &placements, const Buffer &arena) const {
  if (placements.empty()) return task;
  return [this, task = std::move(task), placements, &arena] {
    for (const auto &[tensor, block] : placements) Borrow(values_[tensor], arena.data() + layout_.OffsetOf(block));
    task();
  };
}

// Runs the library's kernel for the node. For cross-entropy and optimizers it first tries ours, which may decline.
void Plan::RunNode(const Step &step) {
  const Node &node = graph_.nodes[step.node];
  if (IsIdle(step, node, values_)) return;
  if (step.kind == StepKind::kCrossEntropy &&
      TryCrossEntropy(pool_, node, values_[step.inputs[0]], values_[step.inputs[1]], values_[step.outputs[0]]))
    return;
  if (Optimizer *optimizer = accumulate_ ? nullptr : network_.optimizer(step.node)) {
    optimizer->BeginUpdate();
    network_.NoteUpdate();
    if (TryUpdate(pool_, node, optimizer->inputs(), optimizer->learning_rate())) return;
  }
  network_.Run(step.node, accumulate_, {});
}

void Plan::RunSteps(size_t first, size_t end, Profile &profile) {
  for (size_t index = first; index < end; ++index) {
    const CompiledStep &step = steps_[index];
    std::optional<Profile::Timer> timer;
    if (profile.enabled) timer.emplace(profile, step.label, graph_.nodes[step.node].name);
    step.task();
  }
}

void Plan::RunPrelude(FeatureCache &cache, Profile &profile) {
  if (!frozen_prefix_) {
    if (!has_precomputed_) RunSteps(0, prelude_size_, profile);
    has_precomputed_ = true;
    return;
  }
  const bool uses_cache = prelude_size_ > 0 && cache.budget() > 0;
  if (uses_cache && cache.Lookup(*frozen_prefix_, values_)) return;
  RunSteps(0, prelude_size_, profile);
  if (uses_cache) cache.Insert(*frozen_prefix_, values_);
}

void Plan::Run(bool accumulate, FeatureCache &cache, Profile &profile) {
  using Clock = std::chrono::steady_clock;
  const FlushToZero flush;
  accumulate_ = accumulate;
  pool_.set_parallel_threshold(threshold_tuner_.threshold());
  const auto start = pool_.has_workers() ? Clock::now() : Clock::time_point();
  RunPrelude(cache, profile);
  RunSteps(prelude_size_, steps_.size(), profile);
  if (pool_.has_workers()) threshold_tuner_.Record(Clock::now() - start);
}

void Plan::DryRun() {
  const FlushToZero flush;
  pool_.set_parallel_threshold(threshold_tuner_.threshold());
  for (const CompiledStep &step : steps_) {
    if (!step.is_update) step.task();
  }
}

}  // namespace bridge

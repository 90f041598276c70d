// Lists the passes that build a training or an evaluation plan, lays out its memory, and runs it.
#include "tuned/plan.h"

#include "tuned/kernels/kernels.h"

namespace bridge {

Plan::Plan(TaskContext &context, Network &network, Values &values, Mode mode)
    : graph_(context.graph), pool_(context.pool), network_(network), values_(values), budget_(context.memory_budget) {
  Program program{graph_, values, mode};
  const size_t prelude_steps = Optimize(context, program);
  const bool train = mode == kTraining;
  size_t first_new_step = 0;
  for (const StepRun &run : PlanMemory(context, program, train ? prelude_steps : 0)) {
    steps_.push_back(Compile(context, program.steps, run));
    if (run.step < first_new_step) steps_.back().label += "(again)";
    if (run.feeder) steps_.back().label += "(sliced)";
    first_new_step = std::max(first_new_step, run.step + 1);
    // Under a tight budget precomputed results are not kept, so only a frozen prefix is ever skipped.
    if (first_new_step <= prelude_steps && (train || !is_constrained_)) prelude_size_ = steps_.size();
  }
}

// Fills in the program, and returns how many of its steps are the prelude. Its results are the precomputed tensors.
size_t Plan::Optimize(const TaskContext &context, Program &body) {
  const bool train = body.mode == kTraining;
  Program prelude = body;
  Lower(network_, body);
  UseComposites(context.composites, body);
  if (train) prefix_ = TakeFrozenPrefix(context.composites, body, prelude);
  for (Program *part : {&prelude, &body}) {
    Rewrite(*part);
    if (!context.keeps_predictions) OverwriteLogits(*part);
    AddPackSteps(*part);
  }
  if (!train) prelude.steps = TakeConstantSteps(body);
  FuseChains(body);
  if (train) AssignInPlace(body);
  MoveUpdatesEarly(body);
  if (!train) {
    const Ids read_counts = Usage(body).read_counts;
    const auto is_read = [&](uint32_t id) { return read_counts[id] > 0; };
    for (const Step &step : prelude.steps) Append(body.results, Filter(step.outputs, is_read));
    prelude.results = body.results;
  }
  FuseChains(prelude);
  body.steps.insert(body.steps.begin(), prelude.steps.begin(), prelude.steps.end());
  return prelude.steps.size();
}

// Lays out the temporary tensors, and returns the order in which the steps have to run for that. It may change them.
std::vector<StepRun> Plan::PlanMemory(const TaskContext &context, Program &program, size_t optional_steps) {
  std::vector<StepRun> runs;
  for (size_t index = 0; index < program.steps.size(); ++index) {
    const Step &step = program.steps[index];
    if (step.kind == StepKind::kView) {
      layout_.AddView(values_, step.inputs[0], step.outputs[0]);
    } else {
      layout_.Add(values_, step.inputs, step.outputs);
      runs.push_back({index});
    }
  }
  layout_.Finish(program.results);
  memory_ = EstimateOutsideArena(program.steps, context);
  size_t arena_budget = budget_ - std::min(budget_, TotalOf(memory_));
  memory_.arena = layout_.arena_size();
  is_constrained_ = memory_.arena > arena_budget;
  if (!is_constrained_) return runs;

  // If it can, the plan leaves room for two copies of the batch, which a loop that feeds it is likely to make.
  for (uint32_t id : graph_.inputs) {
    if (!values_.IsWritten(id)) arena_budget -= std::min(arena_budget, 2 * values_[id].Size());
  }
  auto order = FitArena(program, network_, optional_steps, memory_.arena, arena_budget);
  if (!order || order->arena_size > arena_budget) {
    Program leaner = WithoutStoredCopies(program, optional_steps);
    auto other = FitArena(leaner, network_, optional_steps, memory_.arena, arena_budget);
    if (other && (!order || other->arena_size < order->arena_size)) {
      order = std::move(other);
      program.steps = std::move(leaner.steps);
    }
  }
  if (!order) return runs;
  memory_.arena = order->arena_size;
  layout_.Replace(std::move(order->blocks), order->arena_size);
  for (const StepRun &run : order->runs) {
    for (const auto &[tensor, block] : run.placements) layout_.Assign(tensor, block);
  }
  return std::move(order->runs);
}

Plan::CompiledStep Plan::Compile(TaskContext &context, const Steps &steps, const StepRun &run) {
  const Step &step = steps[run.step];
  Task task = run.feeder ? MakeFedTask(steps[*run.feeder], step, run.fed_input, context) : MakeTask(step, context);
  if (!task) task = [this, step] { RunNode(step); };
  const bool assigns = step.chain && AnyOf(step.outputs, [&](uint32_t id) { return values_.IsWritten(id); });
  if (assigns || !run.placements.empty()) {
    task = [this, assigns, placements = run.placements, &arena = context.arena, compute = std::move(task)] {
      for (const auto &[tensor, block] : placements) Borrow(values_[tensor], arena.data() + layout_.OffsetOf(block));
      if (assigns) network_.NoteUpdate();
      compute();
    };
  }
  const bool uses_library = step.kind == StepKind::kLibrary && !network_.optimizer(step.node);
  const bool is_update = assigns || IsUpdate(graph_.nodes[step.node], values_);
  return {std::move(task), step.node, uses_library ? step.label + "(library)" : step.label, is_update};
}

// Runs the library's kernel for the node. For cross-entropy and optimizers it first tries ours, which may decline.
void Plan::RunNode(const Step &step) {
  const Node &node = graph_.nodes[step.node];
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
    profile.Time(step.label, graph_.nodes[step.node].name, step.task);
  }
}

void Plan::Run(bool accumulate, FeatureCache &cache, Profile &profile) {
  using Clock = std::chrono::steady_clock;
  const FlushToZero flush;
  accumulate_ = accumulate;
  pool_.set_parallel_threshold(threshold_tuner_.threshold());
  const auto start = pool_.has_workers() ? Clock::now() : Clock::time_point();
  const bool has_prefix = !prefix_.features.empty(), uses_cache = has_prefix && cache.budget() > 0;
  if (uses_cache ? !cache.Lookup(prefix_) : !has_precomputed_) {
    RunSteps(0, prelude_size_, profile);
    if (uses_cache) cache.Insert(prefix_);
    has_precomputed_ = !has_prefix;
  }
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

// The tuned plan: a faster way to run the training or the evaluation nodes of a graph. It lives in memory only, and
// computes what the file's nodes compute.
//
// PlanTraining and PlanEvaluation turn nodes into steps (step.h) and optimize those with the passes in passes/. A Plan
// then gives each step a task (tasks.h) and each temporary tensor a place in the arena, and runs the tasks in order.
// If that exceeds the memory budget, some tasks run more than once (passes/checkpointing.h).
#pragma once

#include "session/layout.h"
#include "session/network.h"
#include "session/profile.h"
#include "tuned/feature_cache.h"
#include "tuned/memory_estimate.h"
#include "tuned/passes/checkpointing.h"
#include "tuned/threads/threshold_tuner.h"

namespace bridge {

// The optimized steps, in run order. A run skips the prelude if its results are already known.
struct Schedule {
  Steps prelude, body;
  // If set, the prelude is this frozen prefix, and is skipped when the feature cache has the whole batch.
  std::optional<FrozenPrefix> frozen_prefix;
  // Otherwise the prelude reads only constants, and these results of it stay in the arena from run to run.
  Ids precomputed;
};

class Plan {
 public:
  Plan(TaskContext &context, Network &network, const Values &values, Schedule schedule);
  Plan(const Plan &) = delete;  // Its tasks point to it.

  const Layout &layout() const { return layout_; }
  const MSBridgeMemory &memory() const { return memory_; }
  // Whether planning anew for that budget would bring nothing.
  bool Suits(size_t budget) const { return budget == budget_ || (!is_constrained_ && TotalOf(memory_) <= budget); }
  // Makes the next run compute the prelude again. Call it when a constant has changed, or the arena was used otherwise.
  void InvalidatePrecomputed() { has_precomputed_ = false; }
  // Runs the steps. The layout must be bound. With `accumulate`, optimizers collect gradients for a virtual batch.
  void Run(bool accumulate, FeatureCache &cache, Profile &profile);
  // Runs all steps but the weight updates, so that each has allocated what it needs.
  void DryRun();

  // How often the session had freed its working memory when this plan last ran.
  std::optional<size_t> allocated_at;

 private:
  struct CompiledStep {
    Task task;
    uint32_t node;
    std::string label;
    bool is_update;
  };

  std::vector<StepRun> PlanMemory(Steps &steps, const Schedule &schedule, const TaskContext &context);
  Task CompileStep(const Step &step, TaskContext &context);
  Task WithPlacements(Task task, const std::vector<Placement> &placements, const Buffer &arena) const;
  void RunSteps(size_t first, size_t end, Profile &profile);
  void RunPrelude(FeatureCache &cache, Profile &profile);
  void RunNode(const Step &step);

  const Graph &graph_;
  ThreadPool &pool_;
  Network &network_;
  const Values &values_;
  std::optional<FrozenPrefix> frozen_prefix_;
  std::vector<CompiledStep> steps_;  // The prelude, then the body.
  size_t prelude_size_ = 0;
  bool has_precomputed_ = false, accumulate_ = false;
  Layout layout_;
  MSBridgeMemory memory_;
  const size_t budget_;
  bool is_constrained_ = false;  // Running each step once would exceed the budget.
  ThresholdTuner threshold_tuner_;
};

std::unique_ptr<Plan> PlanTraining(TaskContext &context, Network &network, Values &values);
std::unique_ptr<Plan> PlanEvaluation(TaskContext &context, Network &network, Values &values);

}  // namespace bridge

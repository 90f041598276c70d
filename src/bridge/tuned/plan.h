// The tuned plan: a faster way to run the training or the evaluation nodes of a graph. It lives in memory only, and
// computes what the file's nodes compute.
//
// It turns nodes into steps (step.h) and optimizes those (passes/passes.h). It then gives each step a task (tasks.h)
// and each temporary tensor a place in the arena. If that exceeds the memory budget, some tasks run more than once.
//
// The first steps are the *prelude*, which a run skips if it knows their results. In training that is the frozen
// prefix. In evaluation it is the steps that read only constants, and their results stay in the arena from run to run.
#pragma once

#include "session/profile.h"
#include "tuned/feature_cache.h"
#include "tuned/tasks.h"
#include "tuned/threads/threshold_tuner.h"

namespace bridge {

// Predicts the memory that a run takes before any of it is allocated, but for the arena, which it leaves at 0.
MSBridgeMemory EstimateOutsideArena(const Steps &steps, const TaskContext &context);
inline size_t TotalOf(const MSBridgeMemory &memory) { return memory.arena + memory.workspace + memory.lasting; }

class Plan {
 public:
  Plan(TaskContext &context, Network &network, Values &values, Mode mode);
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

  size_t Optimize(const TaskContext &context, Program &body);
  std::vector<StepRun> PlanMemory(const TaskContext &context, Program &program, size_t optional_steps);
  CompiledStep Compile(TaskContext &context, const Steps &steps, const StepRun &run);
  void RunSteps(size_t first, size_t end, Profile &profile);
  void RunNode(const Step &step);

  const Graph &graph_;
  ThreadPool &pool_;
  Network &network_;
  const Values &values_;
  FrozenPrefix prefix_;
  std::vector<CompiledStep> steps_;
  size_t prelude_size_ = 0;
  bool has_precomputed_ = false, accumulate_ = false;
  Layout layout_;
  MSBridgeMemory memory_;
  const size_t budget_;
  bool is_constrained_ = false;  // Running each step once would exceed the budget.
  ThresholdTuner threshold_tuner_;
};

}  // namespace bridge

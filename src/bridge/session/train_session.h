// A session for a training model, which the wheel has no code for. It owns the graph, its tensors and its kernels. A
// run is one training step in train mode, and one forward pass in eval mode.
//
// A run takes one of two paths. The plain path runs the file's nodes one by one with the library's kernels. The tuned
// path runs a Plan, a faster rewrite of the same graph (see tuned/plan.h).
#pragma once

#include <list>
#include <set>

#include "tuned/plan.h"

namespace bridge {

class TrainSession : public Session {
 public:
  TrainSession(Graph graph, const Context &context, const TrainConfig &config);

  Tensors Inputs() const override { return values_.At(graph_.inputs); }
  Tensors Outputs() const override { return values_.At(train_mode() ? roles_.train_outputs : roles_.eval_outputs); }
  void Run(const Hooks &hooks) override;
  void Resize(const Tensors &, const std::vector<Shape> &) override {
    throw Failure(kMSStatusLiteNotSupport,
                  "a training graph has fixed shapes: export it for inference and resize that");
  }
  // Copies the shape and data of each tensor to the input or constant of the same name, which must not outgrow its size
  // in the file. After a failure, the session cannot run until another call succeeds.
  void SetShapes(const Tensors &tensors);
  // Sets whether the predictions must stay readable after a training step. If not, a plan may reuse their memory.
  void KeepPredictions(bool keep);
  // These two are MSBridgePlanMemory and MSBridgeReleaseMemory.
  MSBridgeMemory PlanWithin(size_t budget, bool has_hooks);
  void ReleaseMemory();

  // Whether the last run failed after it had begun to update the weights.
  bool step_was_partial() const { return step_was_partial_; }

  bool train_mode() const { return network_.train_mode(); }
  // Unlike upstream's function, this leaves a virtual batch that is under way as it is.
  void SetTrainMode(bool train) { network_.SetMode(train); }

  float LearningRate() const { return network_.optimizers().empty() ? 0 : network_.optimizers()[0]->learning_rate(); }
  void SetLearningRate(float learning_rate);
  // Sums the gradients of `multiplier` steps for each update, or stops doing so if that is at most 1. As upstream does,
  // a negative `learning_rate` divides the current one by `multiplier`, and stopping restores the file's.
  void SetupVirtualBatch(int multiplier, float learning_rate);

  void SeedDropout(uint64_t seed, uint64_t steps) { network_.SeedDropout(seed, steps); }

  // Returns the float32 constants in file order. These are what the C API calls weights.
  Tensors FloatConstants() const;
  // Copies each of `weights` into the constant of the same name. If any does not fit, it throws and changes nothing.
  void UpdateConstants(const Tensors &weights);

  // Gives the nodes inside fused layers their kernels, and their outputs shapes, until the next `SetShapes`.
  void SetUpAllNodes();
  // Runs `nodes`, which read constants only, in eval mode. `results` can be read until the next run.
  void Evaluate(const Ids &nodes, const Ids &results);

  const Graph &graph() const { return graph_; }
  const Roles &roles() const { return roles_; }
  const Values &values() const { return values_; }
  FeatureCache &feature_cache() { return feature_cache_; }
  Profile &profile() { return profile_; }

 private:
  Mode mode() const { return train_mode() ? kTraining : kEvaluation; }

  // What is planned for one choice of the dynamic dimensions. An epoch's last batch is often shorter, so sizes recur.
  struct Plans {
    // The plain path's layouts and the tuned path's plans, indexed by `mode()`. Each is made when it is first needed.
    std::optional<Layout> plain[kModeCount];
    std::unique_ptr<Plan> tuned[kModeCount];
    // These two are set while the session has other sizes.
    Digest sizes;
    Values::Saved tensors;
  };

  Layout PlanMemory(const Ids &nodes, const Ids &alive = {}) const;
  void Bind(const Layout &layout);
  void DropPlans();
  void ResizeTensor(uint32_t id, const lite::Tensor &source);
  Digest DigestOfSizes() const;
  void ForgetPackedFilters();
  // These two return what a run needs in the present mode and at the present sizes, and make it if it is missing.
  Plan &CurrentPlan();
  const Layout &CurrentLayout();
  const Ids &plain_nodes() const { return train_mode() ? roles_.train_nodes : roles_.eval_nodes; }
  void StayInBudget(const MSBridgeMemory &need);
  void RunTuned();
  void RunPlain(const Hooks &hooks);
  void FlushVirtualBatch();
  bool accumulates_gradients() const { return steps_per_update_ > 1; }

  const Graph graph_;
  const Roles roles_;
  const std::vector<Composite> composites_;  // It is empty unless the session is tuned.
  KernelContext kernel_context_;
  Buffer arena_;  // The memory of the temporary tensors, which all layouts share.
  Values values_;
  Network network_;
  ThreadPool pool_;
  TaskContext task_context_;
  Plans plans_;
  std::list<Plans> saved_plans_;          // For other sizes. The most recently used come first.
  std::set<uint32_t> resized_constants_;  // Those that `SetShapes` has ever set.
  FeatureCache feature_cache_;
  MSBridgeMemory held_ = {};  // The most that the runs so far have needed, of each kind.
  size_t release_count_ = 0;
  Profile profile_;
  const Layout *bound_layout_ = nullptr;  // The layout that `Bind` last applied to the temporary tensors.
  bool has_valid_shapes_ = true;          // False while the last `SetShapes` has not succeeded.
  bool step_was_partial_ = false;
  int steps_per_update_ = 1;  // The number of steps in a virtual batch.
  int accumulated_steps_ = 0;
};

}  // namespace bridge

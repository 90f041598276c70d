// The train session that the wheel lacks.
#pragma once

#include "api/settings.h"
#include "session/undo.h"
#include "tuned/plan.h"

namespace bridge {

class TrainSession : public Session {
 public:
  TrainSession(Graph graph, const Context &context, const TrainConfig &config);

  Tensors Inputs() const override { return values_.At(graph_.inputs); }
  Tensors Outputs() const override { return values_.At(train_ ? roles_.train_outputs : roles_.eval_outputs); }
  void Run(const Hooks &hooks) override;
  void Resize(const Tensors &inputs, const std::vector<Shape> &shapes) override;
  // What MSBridgeResizeTraining does.
  void SetSizes(const Tensors &tensors);
  void KeepPredictions(bool keep);

  // What MSBridgeStepWasPartial says.
  bool step_was_partial() const { return step_was_partial_; }

  bool train_mode() const { return train_; }
  // Unlike upstream's, it leaves a virtual batch that is under way as it is.
  void SetTrainMode(bool train);

  float LearningRate() const;
  void SetLearningRate(float rate);
  void SetupVirtualBatch(int multiplier, float rate);
  void ScaleGradients(float factor);

  void SeedDropout(uint64_t seed, uint64_t steps) { network_.SeedDropout(seed, steps); }

  // In file order. These are what the C API calls weights.
  Tensors FloatConstants() const;
  // All or nothing.
  void UpdateConstants(const Tensors &weights);

  // Runs `nodes`, which read constants only, in eval mode. `results` can be read until the next run.
  void Evaluate(const Ids &nodes, const Ids &results);

  const Graph &graph() const { return graph_; }
  const Roles &roles() const { return roles_; }
  const Values &values() const { return values_; }
  FeatureCache &feature_cache() { return feature_cache_; }
  Profile &profile() { return profile_; }

 private:
  Layout LayOut(const Ids &nodes, const Ids &alive = {}) const;
  void Bind(const Layout &layout);
  void DropPlans();
  void RunTuned();
  bool MayRunOutOfMemory() const;
  void Recover();
  void RunPlain(const Hooks &hooks);
  void FlushVirtualBatch();

  const Graph graph_;
  const Roles roles_;
  Backend backend_;
  Buffer arena_;
  Values values_;
  Network network_;
  Undo undo_;
  const bool tuned_;
  ThreadPool pool_;
  TaskContext task_context_;
  // For eval mode and for train mode, each made when it is first needed.
  std::optional<Layout> layouts_[2];
  std::unique_ptr<Plan> plans_[2];
  FeatureCache feature_cache_;
  Profile profile_;
  bool kernels_outdated_ = false;
  const Layout *bound_ = nullptr;
  bool train_ = false, sized_ = true, step_was_partial_ = false;
  int multiplier_ = 1, accumulated_ = 0;
};

}  // namespace bridge

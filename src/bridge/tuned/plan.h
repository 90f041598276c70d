// The tuned way to run one mode of a graph. It lives in memory only, and computes what the file's nodes compute.
#pragma once

#include "session/layout.h"
#include "session/network.h"
#include "session/profile.h"
#include "tuned/feature_cache.h"
#include "tuned/tasks.h"
#include "tuned/threads/threshold_tuner.h"

namespace bridge {

class Plan {
 public:
  Plan(TaskContext &context, Network &network, Values &values, const Ids &nodes, bool train);
  Plan(const Plan &) = delete;  // Its tasks point to it.

  const Layout &layout() const { return layout_; }
  // Call when a constant has changed, or the arena has served anything else.
  void InvalidatePrecomputed() { prepared_ = false; }
  // The layout must be bound.
  void Run(bool accumulate, FeatureCache &cache, Profile &profile);
  // Runs all steps but the updates, so that each has allocated what it needs.
  void DryRun();

 private:
  struct Ready {
    Task task;
    uint32_t node;
    std::string label;
    bool updates;
  };

  Task NodeTask(const Step &step);
  void RunNode(const Step &step);

  const Graph &graph_;
  ThreadPool &pool_;
  Network &network_;
  const Values &values_;
  // The first `opening_` can often be skipped. In train mode they are the front, and else those that read constants.
  std::vector<Ready> steps_;
  size_t opening_ = 0;
  bool prepared_ = false, accumulate_ = false;
  std::optional<FrozenPrefix> front_;
  Layout layout_;
  ThresholdTuner pace_;
};

std::unique_ptr<Plan> PlanTraining(TaskContext &context, Network &network, Values &values, const Ids &nodes);
std::unique_ptr<Plan> PlanEvaluation(TaskContext &context, Network &network, Values &values, const Ids &nodes);

}  // namespace bridge

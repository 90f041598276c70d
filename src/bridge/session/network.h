// The nodes of a training graph as they stand in the file, each with the library's kernel for it.
#pragma once

#include "session/dropout.h"
#include "session/optimizer.h"
#include "session/session.h"
#include "session/values.h"

namespace bridge {

class Network {
 public:
  Network(const Graph &graph, const Roles &roles, Values &values, Backend &backend);

  void SetMode(bool train);
  // Call when inputs or constants have other shapes. The optimizers stay as they are.
  void FollowSizes(const Ids &nodes, Backend &backend);
  void SeedDropout(uint64_t seed, uint64_t steps) { masks_ = {seed, steps, 0}; }
  // Call after each run in train mode.
  void CountStep() {
    if (masks_) ++masks_->step;
  }
  // With `accumulate`, an optimizer only adds its gradient to its sum.
  void Run(uint32_t node, bool accumulate, const Hooks &hooks);
  // Whether an update has begun since `BeginStep`. A caller who makes one without `Run` notes it.
  bool has_updated() const { return has_updated_; }
  void NoteUpdate() { has_updated_ = true; }
  // With `accumulate`, it allocates the optimizers' sums.
  void BeginStep(bool accumulate);
  // Call after changing constants from outside.
  void Reload(const Ids &tensors);
  // Call after training without these kernels: in eval mode, batch norm's works from what it saw last.
  void ReloadBatchNorms();

  // Whether the node only computes with shapes, so that its outputs are constant.
  bool IsPrecomputed(uint32_t node) const { return steps_[node].precomputed; }
  // Null for any other node.
  Optimizer *optimizer(uint32_t node) const { return steps_[node].optimizer.get(); }
  const std::vector<Optimizer *> &optimizers() const { return optimizers_; }

 private:
  struct Step {
    std::unique_ptr<Kernel> kernel;
    std::unique_ptr<Optimizer> optimizer;
    bool precomputed = false, copies_trained_input = false, updates = false;
    std::optional<uint64_t> dropout_layer;
  };

  void AddOptimizer(uint32_t id, Backend &backend);
  // Without `build`, the kernel is built when it first runs.
  void AddKernel(uint32_t id, Backend &backend, bool build);
  bool ComputesShapesOnly(const Node &node) const;

  const Graph &graph_;
  Values &values_;
  std::vector<Step> steps_;
  std::vector<Optimizer *> optimizers_;
  std::optional<MaskKey> masks_;
  bool train_ = false, has_updated_ = false;
};

}  // namespace bridge

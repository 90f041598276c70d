// Holds the library's kernel for each node of a training graph, and runs one node at a time, exactly as it stands in
// the file. A session without a tuned plan runs every node this way, and a tuned plan runs only those for which it has
// no faster code.
#pragma once

#include "session/dropout.h"
#include "session/fused_layers.h"
#include "session/optimizer.h"
#include "session/session.h"
#include "session/values.h"

namespace bridge {

class Network {
 public:
  // The nodes inside the recurrent layers among `composites` cannot be run until `AddSkippedKernels` is called.
  Network(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites, Values &values,
          KernelContext &kernel_context);

  const FusedLayers &fused_layers() const { return fused_layers_; }
  // Sets up the nodes inside the fused layers, for the present shapes.
  void AddSkippedKernels(KernelContext &kernel_context);

  void SetMode(bool train);
  // Sets up the kernels again, apart from the optimizers, after inputs or constants have changed shape.
  void UpdateShapes(KernelContext &kernel_context);
  // Does the same, faster, if the caller has given every tensor a shape that was inferred for these sizes before.
  void AdoptShapes(KernelContext &kernel_context);
  // Makes dropout masks depend on `seed` and on the step count, which continues from `steps`.
  void SeedDropout(uint64_t seed, uint64_t steps) { mask_key_ = {seed, steps, /*layer=*/0}; }
  // Whether the node is a dropout that draws the same mask each time it runs within one step.
  bool IsSeededDropout(uint32_t node) const {
    return nodes_[node].dropout_layer && mask_key_ && !nodes_[node].kernel->dynamic();
  }
  // Advances the step count for dropout. Call it after each run in train mode.
  void CountStep() {
    if (mask_key_) ++mask_key_->step;
  }
  // Runs one node. With `accumulate`, an optimizer only adds its gradient to its sum.
  void Run(uint32_t node, bool accumulate, const Hooks &hooks);
  // Whether an update of a weight has begun since `BeginStep`.
  bool has_updated() const { return has_updated_; }
  // Call this before updating a weight other than through `Run`.
  void NoteUpdate() { has_updated_ = true; }
  // Call this before each run. With `accumulate`, it allocates the optimizers' gradient sums.
  void BeginStep(bool accumulate);
  // Discards the kernels that read these constants, since they may hold copies. Call it after changing the constants.
  void DiscardKernelsReading(const Ids &tensors);
  // Discards the batch-norm kernels, which in eval mode use the statistics that they saw last. Call it after the
  // statistics have changed without them, as they do under a tuned plan.
  void DiscardBatchNormKernels();

  // Whether the node only computes with shapes, so that its outputs were computed once, during setup.
  bool IsPrecomputed(uint32_t node) const { return nodes_[node].precomputed; }
  // Returns null if the node is not an optimizer.
  Optimizer *optimizer(uint32_t node) const { return nodes_[node].optimizer.get(); }
  const std::vector<Optimizer *> &optimizers() const { return optimizers_; }

 private:
  // A node has either a kernel or an optimizer, or neither if it never runs.
  struct NodeState {
    std::unique_ptr<Kernel> kernel;
    std::unique_ptr<Optimizer> optimizer;
    bool precomputed = false;
    bool copies_trained_input = false;  // The kernel copies a weight that training changes, so each run rebuilds it.
    bool is_update = false;
    std::optional<uint64_t> dropout_layer;  // The node's index among the dropout nodes.
  };

  const FusedPass *TrySetUp(KernelContext &kernel_context, bool build_now);
  void DropSkippedKernels();
  void AddOptimizer(uint32_t id, KernelContext &kernel_context);
  // Without `build_now`, the kernel is built when it first runs.
  void AddKernel(uint32_t id, KernelContext &kernel_context, bool build_now);
  void PrepareConstantInputs(uint32_t id);
  void Precompute(uint32_t id);
  bool ComputesShapesOnly(const Node &node) const;

  const Graph &graph_;
  Values &values_;
  FusedLayers fused_layers_;
  bool has_skipped_kernels_ = false;
  std::vector<NodeState> nodes_;  // Indexed like Graph::nodes.
  std::vector<Optimizer *> optimizers_;
  std::optional<MaskKey> mask_key_;  // Until `SeedDropout` sets this, the library's kernel does the dropout.
  bool train_ = false;
  bool has_updated_ = false;
};

}  // namespace bridge

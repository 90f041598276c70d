// Holds the library's kernel for each node of a training graph, and runs one node at a time, exactly as it stands in
// the file. A session without a tuned plan runs every node this way, and a tuned plan runs only those for which it has
// no faster code.
#pragma once

#include "session/fused_layers.h"
#include "session/optimizer.h"
#include "session/session.h"

namespace bridge {

// Whether the node changes weights or optimizer state, which `Network::UndoStep` cannot restore.
bool IsUpdate(const Node &node, const Values &values);

class Network {
 public:
  // The nodes inside the recurrent layers among `composites` cannot be run until `AddSkippedKernels` is called.
  Network(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites, Values &values,
          KernelContext &context);

  const FusedLayers &fused_layers() const { return fused_layers_; }
  // Sets up the nodes inside the fused layers, for the present shapes.
  void AddSkippedKernels();
  // Sets up the kernels again, apart from the optimizers, after inputs or constants have changed shape. With
  // `has_shapes`, the caller has given every tensor a shape that was inferred for these sizes before, which is faster.
  void UpdateShapes(bool has_shapes);
  // Discards the kernels that read these constants, since they may hold copies. Call it after changing the constants.
  void DiscardKernelsReading(const Ids &tensors);

  bool train_mode() const { return train_; }
  void SetMode(bool train);
  // Makes dropout masks depend on `seed`, the layer and the step count, which continues from `steps`. The library's
  // kernel has no seed, and starts the same random sequence in every layer.
  void SeedDropout(uint64_t seed, uint64_t steps) {
    dropout_seed_ = seed;
    step_count_ = steps;
  }
  // Whether the node is a dropout that draws the same mask each time it runs within one step.
  bool IsSeededDropout(uint32_t node) const {
    return nodes_[node].dropout_layer && dropout_seed_ && !nodes_[node].kernel->dynamic();
  }

  // Call these two around each run in train mode. With `accumulate`, the first allocates the optimizers' gradient sums.
  void BeginStep(bool accumulate);
  void EndStep() { ++step_count_; }
  // Restores what a step changes before its first update: batch norm's running statistics, and counters such as Adam's.
  void UndoStep();
  // Runs one node. With `accumulate`, an optimizer only adds its gradient to its sum.
  void Run(uint32_t node, bool accumulate, const Hooks &hooks);
  // Whether an update of a weight has begun since `BeginStep`.
  bool has_updated() const { return has_updated_; }
  // Call this before updating a weight other than through `Run`.
  void NoteUpdate() { has_updated_ = true; }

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

  const FusedPass *TrySetUp(bool build_now);
  void AddOptimizer(uint32_t id);
  void AddKernel(uint32_t id, bool build_now);
  void PrepareConstantInputs(uint32_t id);
  void RunSeededDropout(const Node &node, uint64_t layer);

  const Graph &graph_;
  Values &values_;
  KernelContext &context_;
  FusedLayers fused_layers_;
  bool has_skipped_kernels_ = false;
  std::vector<NodeState> nodes_;  // Indexed like Graph::nodes.
  std::vector<Optimizer *> optimizers_;
  std::vector<std::pair<lite::Tensor *, std::vector<char>>> backups_;  // What `UndoStep` restores, and its bytes.
  std::optional<uint64_t> dropout_seed_;
  uint64_t step_count_ = 0;
  bool train_ = false;
  bool has_updated_ = false;
};

}  // namespace bridge

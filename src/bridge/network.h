// The nodes of a training graph as they stand in the file, each with the library's kernel for it.
#pragma once

#include "optimizer.h"
#include "session.h"
#include "values.h"

namespace bridge {

class Network {
 public:
  Network(const Graph &graph, const Roles &roles, Values &values, Backend &backend);

  void SetMode(bool train);
  // With `accumulate`, an optimizer only adds its gradient to its sum.
  void Run(uint32_t node, bool accumulate, const Hooks &hooks);
  // Call after changing constants from outside.
  void Reload(const Ids &tensors);
  // Call after training without these kernels: in eval mode, batch norm's works from what it saw last.
  void ReloadBatchNorms();

  // Whether the node only computes with shapes, so that its outputs are constant.
  bool IsSettled(uint32_t node) const { return steps_[node].settled; }
  // Null for any other node.
  Optimizer *optimizer(uint32_t node) const { return steps_[node].optimizer.get(); }
  const std::vector<Optimizer *> &optimizers() const { return optimizers_; }

 private:
  struct Step {
    std::unique_ptr<Kernel> kernel;
    std::unique_ptr<Optimizer> optimizer;
    bool settled = false, copies_trained_input = false;
  };

  void AddOptimizer(uint32_t id, Backend &backend);
  void AddKernel(uint32_t id, Backend &backend);
  bool Settles(const Node &node) const;

  const Graph &graph_;
  Values &values_;
  std::vector<Step> steps_;
  std::vector<Optimizer *> optimizers_;
};

}  // namespace bridge

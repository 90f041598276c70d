// Decides which nodes a tuned session can skip, because they lie inside a recurrent layer that runs as one kernel.
//
// A file has such a layer unrolled, in some fifty nodes for each time step. So unlike other composites, it is taken out
// before anything is spent on its nodes: they get no kernels, no shapes and no tensors until a caller wants to see
// them.
#pragma once

#include "session/roles.h"
#include "session/values.h"

namespace bridge {

// The positions of a recurrent layer's operands and results. MSBridgeComposite has their shapes.
namespace recurrent {
enum Operand { kX, kInputWeights, kStateWeights, kBias, kStateBias, kHidden, kCellState, kMask, kDropoutMask };
enum Result { kSequence, kLastHidden, kLastCellState };
}  // namespace recurrent

// The forward or the backward pass of a recurrent layer.
struct FusedPass {
  // Gives the outputs their shapes. Returns false if the inputs' types or shapes are not those of such a layer.
  bool TryInferShapes(Values &values) const;

  const Composite *layer;
  bool is_backward;
  Ids inputs, outputs;
  uint32_t node = 0;  // The first node that computes one of the outputs. The pass runs in its place.
};

class FusedLayers {
 public:
  // Takes those of `composites` that are recurrent layers and that the kernel covers. They must outlast this object.
  FusedLayers(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites);

  // Makes that layer run as its nodes after all.
  void Drop(const Composite *layer);

  // These three are in run order. In the first two, the node of a pass stands for that pass. It is in the third too.
  const Ids &train_nodes() const { return train_nodes_; }
  const Ids &eval_nodes() const { return eval_nodes_; }
  const Ids &skipped_nodes() const { return skipped_nodes_; }
  // Returns the pass that computes the node's output, or null.
  const FusedPass *PassOf(uint32_t node) const;

 private:
  void TryAdd(const Composite &layer, const Ids &positions);
  void ListNodes();

  const Graph &graph_;
  const Roles &roles_;
  std::map<uint32_t, FusedPass> passes_;  // There is a copy for each node that computes one of a pass's outputs.
  Ids train_nodes_, eval_nodes_, skipped_nodes_;
};

}  // namespace bridge

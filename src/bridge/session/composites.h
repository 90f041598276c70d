// The composites that the caller has listed with MSBridgeListComposite: groups of nodes for which a tuned plan has one
// kernel. What an entry means is taken on trust, but its user checks the types and shapes of its tensors.
#pragma once

#include "api/settings.h"
#include "session/graph.h"

namespace bridge {

// An MSBridgeComposite with ids in place of names. The lists keep their full lengths, with kNoTensor in the gaps.
struct Composite {
  MSBridgeCompositeKind kind;
  bool is_dense;
  MSBridgeCell cell;
  Ids operands, results, result_gradients, operand_gradients;
  int batch_axis;
};

// A variant of a model may lack some of the named tensors. A composite is then left out if that is an operand, and
// loses its backward pass if that is a result's gradient.
std::vector<Composite> FindComposites(const Graph &graph, const std::vector<NamedComposite> &listed);

}  // namespace bridge

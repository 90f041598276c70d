// Finds the frozen prefix of a training plan: the steps that treat each sample alone, read nothing that training
// changes, and draw no random numbers. Their results for a sample are the same in each epoch, so they can be cached.
#pragma once

#include "tuned/step.h"

namespace bridge {

// A tensor whose i-th element belongs to sample `i / run_length % batch_size`. The batch need not be its first axis.
struct BatchedTensor {
  uint32_t id;
  size_t run_length;
};

// The tensors at the two borders of the prefix.
struct FrozenPrefix {
  size_t batch_size = 0;
  std::vector<BatchedTensor> inputs;    // The graph's inputs that the prefix reads.
  std::vector<BatchedTensor> features;  // The results of the prefix that the other steps read.
  // Prefixes for two batch sizes compute the same function of a sample if they agree in these three.
  Digest sample_shapes;  // Of the inputs, without the batch axis.
  Digest structure;      // Of the features' ids, and of the shapes that a sample goes through.
  Ids constants;         // Those whose values matter, beyond the shapes that they give.
};

// Moves the prefix's steps from `steps` to `prefix_steps`. It moves none if caching their results would save little.
FrozenPrefix TakeFrozenPrefix(const Graph &graph, const Values &values, Steps &steps, Steps &prefix_steps);

}  // namespace bridge

// From a step to the code that runs it.
#pragma once

#include <functional>
#include <map>

#include "tuned/step.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

using Task = std::function<void()>;

struct TaskContext {
  const Graph &graph;
  const Values &values;
  ThreadPool &pool;
  // The packed filters of frozen convolutions, by the tensor that each computes. Both modes' plans share them,
  // so the way a layer is computed must not depend on the mode.
  std::map<uint32_t, Buffer> frozen_filters = {};
  bool keeps_predictions = true;
};

// Of a product's b, or a convolution's filters.
size_t PackedFloats(const Step &step, const Values &values);

inline bool HasFrozenFilters(const Step &step, const Values &values) {
  return step.kind != Kind::kPack && values.IsFrozen(step.inputs[1]) && !step.norm_changes;
}

// Empty for a view, and for a step that may need the node's own kernel. A task looks its tensors' memory up as it runs.
Task MakeTask(const Step &step, TaskContext &context);

}  // namespace bridge

// Turns a step into a task: a closure that calls the step's kernel in kernels/ with the step's tensors.
#pragma once

#include <functional>
#include <map>

#include "tuned/step.h"

namespace bridge {

using Task = std::function<void()>;

// What the training and the evaluation plan of a session share.
struct TaskContext {
  const Graph &graph;
  const std::vector<Composite> &composites;
  const Values &values;
  ThreadPool &pool;
  const Buffer &arena;
  // The packed filters of frozen convolutions, by the id of each convolution's output. Since both plans use them, the
  // algorithm chosen for a layer must not depend on the mode. They outlast a change of sizes. If that changes the
  // algorithm, the buffer's size shows it.
  std::map<uint32_t, Buffer> frozen_filters = {};
  // Whether the logits must still be readable after a training step. If not, their gradient may overwrite them.
  bool keeps_predictions = true;
  size_t memory_budget = SIZE_MAX;  // The bytes that a plan should not exceed. See MSBridgePlanMemory.
};

// Returns the size of a matmul's b, or of a convolution's filters, in the kernel's packed layout.
size_t PackedFloats(const Step &step, const Values &values);

// Whether a convolution's packed filters stay valid from run to run.
inline bool HasFrozenFilters(const Step &step, const Values &values) {
  return step.kind != StepKind::kPack && values.IsFrozen(step.inputs[1]) && !step.norm_changes;
}

// Returns null for a view, and for a step that may need the library's kernel. A task looks up the addresses of its
// tensors at each run, because the arena can move.
Task MakeTask(const Step &step, TaskContext &context);

// Whether the step can read that input in slices, which `feeder` computes as they are needed. This serves the widest
// tensors of mobile nets, which a pointwise convolution expands from a narrow one.
bool CanFeed(const Step &feeder, const Step &step, uint32_t input, const Values &values);
// Returns the size of the largest slice.
size_t FeedBytes(const Step &feeder);
// Returns the task that runs both steps like that. As it begins, the input has to point to room for a slice.
Task MakeFedTask(const Step &feeder, const Step &step, uint32_t input, TaskContext &context);

}  // namespace bridge

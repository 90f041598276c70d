// Lets a kernel read an operand that is too large to exist at once. It is computed a slice at a time, as it is needed.
#pragma once

#include <functional>

#include "tuned/threads/thread_pool.h"

namespace bridge {

// Computes the operand's floats from `first` to `end`. They replace those of the call before.
using Feed = std::function<void(size_t first, size_t end)>;

// A job with a feed needs this many tasks. No slice is then more than a seventh of the operand.
constexpr size_t kMinSlices = 8;

// Does what ThreadPool::ForEach does, for tasks that each read the next `task_floats` of the operand.
template <class Body>
void ForEachFed(ThreadPool &pool, const Feed &feed, size_t count, size_t task_floats, double cost, Body body) {
  if (!feed) return pool.ForEach(count, cost, body);
  const size_t slice_tasks = std::max<size_t>(count / kMinSlices, 1);
  for (size_t first = 0; first < count; first += slice_tasks) {
    const size_t tasks = std::min(slice_tasks, count - first);
    feed(first * task_floats, (first + tasks) * task_floats);
    pool.ForEach(tasks, cost * tasks / count, [&](size_t task, Scratch &scratch) { body(first + task, scratch); });
  }
}

}  // namespace bridge

// The thread pool of a tuned plan, and the working memory of its kernels.
//
// A kernel cuts its work (a job) into tasks and estimates its cost. The calling thread runs a cheap job alone, and
// shares a costly one with the workers. No result depends on how many threads there are, or on which runs which task.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

#include "session/buffer.h"
#include "tuned/simd/cpu.h"

namespace bridge {

// One thread's working memory, which a task may use until it returns.
struct Scratch {
  // A kernel and those that it calls must use different buffers. The names tell the usual contents: a matmul's packed
  // operands, a small block of results, a whole image or matrix, and a convolution's windows.
  enum Use { kLeft, kRight, kTile, kImage, kColumns, kUses };
  float *Floats(Use use, size_t count) {
    buffers[use].Reserve(count * sizeof(float));
    return buffers[use].floats();
  }
  Buffer buffers[kUses];
};

constexpr size_t CeilDiv(size_t count, size_t step) { return (count + step - 1) / step; }

// Costs are rough times in nanoseconds. A job below kSmallJobCost is never worth sharing. One above kLargeJobCost is
// cut into several tasks for each thread, so that a slow thread can leave some to the others.
constexpr double kSmallJobCost = 4e3, kLargeJobCost = 60e3;
constexpr double MemoryCost(double floats) { return floats / 4; }
constexpr double MatmulCost(double multiplications) { return multiplications / 64; }

class ThreadPool {
 public:
  // `threads` includes the caller.
  explicit ThreadPool(int threads) : slots_(threads) {}
  ~ThreadPool();

  // Calls body(task, scratch) for each task below `count`, and returns when all are done.
  template <class Body>
  void ForEach(size_t count, double cost, Body body) {
    const auto call = [](void *context, size_t task, Scratch &scratch) {
      (*static_cast<Body *>(context))(task, scratch);
    };
    Dispatch(count, cost, call, &body);
  }

  // Calls body(first, end, scratch) for ranges that cover `count` items. Each starts at a multiple of `grain`.
  template <class Body>
  void ForRanges(size_t count, size_t grain, double cost, Body body) {
    const size_t step = RoundUp(CeilDiv(std::max<size_t>(count, 1), TasksFor(cost)), grain);
    ForEach(CeilDiv(count, step), cost,
            [&](size_t task, Scratch &scratch) { body(task * step, std::min(count, (task + 1) * step), scratch); });
  }

  // Each thread of a shared job gets at least half of the threshold's worth of work.
  size_t ThreadsFor(double cost) const {
    return cost > parallel_threshold_ ? std::min<double>(slots_.size(), 2 * cost / parallel_threshold_) : 1;
  }
  size_t size() const { return slots_.size(); }
  bool has_workers() const { return slots_.size() > 1; }
  // Jobs up to this cost stay on the calling thread.
  void set_parallel_threshold(double cost) { parallel_threshold_ = cost; }

  // Returns memory that all tasks share, and that lasts for one step of the plan.
  float *Workspace(size_t floats) {
    workspace_.Reserve(floats * sizeof(float));
    return workspace_.floats();
  }
  // Frees the workspace and each thread's scratch memory.
  void ReleaseMemory() {
    workspace_ = {};
    for (Slot &slot : slots_) slot.scratch = {};
  }

 private:
  using Call = void (*)(void *, size_t, Scratch &);
  using Clock = std::chrono::steady_clock;

  // The caller moves a worker from kIdle or kAsleep to kCalled, and takes that back if the job is done before the
  // worker is kWorking. In the state kAwaited the worker works too, and the caller sleeps.
  enum WorkerState { kStarting, kIdle, kAsleep, kCalled, kWorking, kAwaited, kStopping };

  // One cache line tells a thread all of its job. It starts with its own range of tasks, from `next` to `job.end`,
  // which keeps its data in its cache from step to step.
  struct alignas(kCacheLine) Slot {
    struct {
      Call call;
      void *context;
      size_t threads, end;
    } job;
    std::atomic<size_t> next;
    std::atomic<int> state{kIdle};
    std::exception_ptr failure;  // What a task threw, for the caller to rethrow.
    alignas(kCacheLine) Scratch scratch;
  };

  size_t TasksFor(double cost) const {
    const size_t threads = ThreadsFor(cost);
    return threads > 1 && cost > kLargeJobCost ? kTasksPerThread * threads : threads;
  }
  void Dispatch(size_t count, double cost, Call call, void *context);
  void StartWorkers(size_t threads);
  void WaitOutStall(Slot &slot);
  size_t RunTasks(size_t slot) noexcept;
  void WorkerLoop(size_t slot);

  static constexpr size_t kTasksPerThread = 4;
  static constexpr int kMinBackoff = 4, kMaxBackoff = 128;
  std::vector<Slot> slots_;  // The first is the caller's.
  std::vector<std::thread> threads_;
  Buffer workspace_;
  size_t tried_threads_ = 1;         // No thread below this number is started again.
  Clock::time_point limited_until_;  // After a stall, no job gets more than `thread_limit_` threads until then.
  size_t thread_limit_ = 1;
  double parallel_threshold_ = kLargeJobCost;
  int backoff_ = kMinBackoff;  // The limit lasts for so many times the length of the stall.
};

// While it exists, this thread treats subnormal numbers as zero, as the library's threads do, because they are slow.
class FlushToZero {
 public:
  FlushToZero();
  ~FlushToZero() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

}  // namespace bridge

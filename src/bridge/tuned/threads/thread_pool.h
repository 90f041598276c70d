// The threads of a tuned plan. No result depends on how many there are, or on which does what.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "session/buffer.h"

namespace bridge {

// Memory that a task may use until it returns.
struct Scratch {
  enum Use { kLeft, kRight, kTile, kImage, kColumns, kUses };
  float *Floats(Use use, size_t count) {
    buffers[use].Reserve(count * sizeof(float));
    return buffers[use].floats();
  }
  Buffer buffers[kUses];
};

constexpr size_t CeilDiv(size_t count, size_t step) { return (count + step - 1) / step; }

// Rough costs in nanoseconds, to tell whether a job is worth sharing.
constexpr double kSmallJob = 4e3, kLargeJob = 60e3;
constexpr double MovingCost(double floats) { return floats / 4; }
constexpr double ProductCost(double multiplications) { return multiplications / 64; }

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls body(task, scratch) for each task below `count`.
  template <class Body>
  void Run(size_t count, double cost, Body body) {
    const auto call = [](void *context, size_t task, Scratch &scratch) {
      (*static_cast<Body *>(context))(task, scratch);
    };
    Dispatch(count, cost, call, &body);
  }

  // Calls body(first, last, scratch) for ranges that cover `count` items, each a multiple of `grain` long.
  template <class Body>
  void Split(size_t count, size_t grain, double cost, Body body) {
    const size_t step = RoundUp(CeilDiv(std::max<size_t>(count, 1), Shares(cost)), grain);
    Run(CeilDiv(count, step), cost,
        [&](size_t task, Scratch &scratch) { body(task * step, std::min(count, (task + 1) * step), scratch); });
  }

  // Into how many tasks a job of this cost is best cut.
  size_t Shares(double cost) const { return Worthwhile(cost) ? (cost > kLargeJob ? 4 : 1) * seats_.size() : 1; }
  size_t Threads(double cost) const { return Worthwhile(cost) ? seats_.size() : 1; }
  size_t size() const { return seats_.size(); }
  bool has_helpers() const { return seats_.size() > 1; }
  // Cheaper jobs stay on one thread.
  void set_least_cost(double cost) { least_cost_ = cost; }

  // Memory that lasts for one step of the plan, for all its tasks. A step may have two blocks.
  float *Shared(size_t floats, int block = 0) {
    shared_[block].Reserve(floats * sizeof(float));
    return shared_[block].floats();
  }

 private:
  using Call = void (*)(void *, size_t, Scratch &);
  using Clock = std::chrono::steady_clock;

  // Each thread starts on its own part of the tasks, which keeps its data in its own cache from step to step.
  struct alignas(kCacheLine) Seat {
    std::atomic<size_t> next;
    size_t end;
    Scratch scratch;
  };

  bool Worthwhile(double cost) const { return has_helpers() && cost > least_cost_; }
  void Dispatch(size_t count, double cost, Call call, void *context);
  void StartHelpers();
  size_t Work(size_t seat) noexcept;
  void Serve(size_t seat);
  void Finish(Clock::duration task_time);

  static constexpr unsigned kOpen = 1u << 31;
  std::vector<Seat> seats_;
  std::vector<std::thread> threads_;
  Buffer shared_[2];
  Call call_ = nullptr;
  void *context_ = nullptr;
  std::exception_ptr failure_;
  Clock::time_point alone_until_;
  double least_cost_ = 0;
  bool started_ = false;
  int patience_ = 4;  // For how many times the length of a stall the first thread then works alone.
  std::mutex mutex_;
  std::condition_variable wake_, done_;
  alignas(kCacheLine) std::atomic<unsigned> state_{0};  // kOpen while helpers may join, plus the number that have.
  std::atomic<unsigned> job_{0}, sleepers_{0}, ready_{0};
  std::atomic<bool> stopping_{false}, waiting_{false};
};

// While it lives, this thread treats subnormal numbers as zero, as the library's own threads do. They are slow.
class FlushToZero {
 public:
  FlushToZero();
  ~FlushToZero();

 private:
  uint64_t saved_;
};

}  // namespace bridge

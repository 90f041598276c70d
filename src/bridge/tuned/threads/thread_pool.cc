// How the thread pool hands out a job, how idle workers wait, and how the caller copes with a worker that is held up.
#include "tuned/threads/thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <system_error>
#include <utility>

namespace bridge {
namespace {

using namespace std::chrono_literals;

// An idle worker first spins, then yields its core, and then sleeps.
constexpr auto kSpinTime = 20us, kYieldTime = 500us;
// The caller spins this much longer than two tasks take before it sleeps. A sleep of kMinStall counts as a stall.
constexpr auto kGraceTime = 100us, kMinStall = 500us;
constexpr auto kMaxLimitedTime = 1s;

#if defined(__x86_64__)
void FlushSubnormals(fenv_t &environment) { environment.__mxcsr |= 0x8040; }
void Pause() { asm volatile("pause"); }
#else
void FlushSubnormals(fenv_t &environment) { environment.__fpcr |= 1 << 24; }
void Pause() { asm volatile("yield"); }
#endif

// Calls relax() while the state has that value, and returns whether it has changed within the time limit.
bool SpinWhile(const std::atomic<int> &state, int value, std::chrono::nanoseconds limit, void (*relax)()) {
  for (const auto end = std::chrono::steady_clock::now() + limit; state == value; relax()) {
    if (std::chrono::steady_clock::now() > end) return false;
  }
  return true;
}

bool TryChange(std::atomic<int> &state, int from, int to) { return state.compare_exchange_strong(from, to); }

// If the state is still `awake`, this makes it `asleep`, and sleeps until another thread calls SetAndWake.
void Sleep(std::atomic<int> &state, int awake, int asleep) {
  TryChange(state, awake, asleep);
  while (state == asleep) syscall(SYS_futex, &state, FUTEX_WAIT_PRIVATE, asleep, nullptr);
}

void SetAndWake(std::atomic<int> &state, int value, int asleep) {
  if (state.exchange(value) == asleep) syscall(SYS_futex, &state, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

}  // namespace

FlushToZero::FlushToZero() {
  fegetenv(&saved_);
  fenv_t flushing = saved_;
  FlushSubnormals(flushing);
  fesetenv(&flushing);
}

ThreadPool::~ThreadPool() {
  for (Slot &slot : slots_) SetAndWake(slot.state, kStopping, kAsleep);
  for (std::thread &thread : threads_) thread.join();
}

// A worker starts with the first job that needs it, so a small model has few or none. It is no error if a thread cannot
// be started: the others take over its tasks.
void ThreadPool::StartWorkers(size_t threads) {
  tried_threads_ = threads;
  try {
    for (size_t slot = threads_.size() + 1; slot < threads && HasHeadroomForThreads(1); ++slot) {
      slots_[slot].state = kStarting;
      threads_.emplace_back(&ThreadPool::WorkerLoop, this, slot);
      // Wait for the thread's first allocation, so that nothing else can use up the free memory before it.
      while (slots_[slot].state == kStarting) std::this_thread::yield();
    }
  } catch (const std::system_error &) {
  }
}

void ThreadPool::Dispatch(size_t count, double cost, Call call, void *context) {
  size_t threads = std::min(count, ThreadsFor(cost));
  if (threads > thread_limit_ && Clock::now() < limited_until_) threads = thread_limit_;
  if (threads < 2) {
    for (size_t task = 0; task < count; ++task) call(context, task, slots_[0].scratch);
    return;
  }
  if (threads > tried_threads_) StartWorkers(threads);
  for (size_t slot = 0; slot < threads; ++slot) {
    slots_[slot].job = {call, context, threads, count * (slot + 1) / threads};
    slots_[slot].next.store(count * slot / threads, std::memory_order_relaxed);
  }
  for (size_t slot = 1; slot < threads; ++slot) SetAndWake(slots_[slot].state, kCalled, kAsleep);
  const auto start = Clock::now();
  const size_t finished = RunTasks(0);
  const auto task_time = (Clock::now() - start) / std::max<size_t>(finished, 1);
  std::exception_ptr failure = std::exchange(slots_[0].failure, nullptr);
  for (size_t slot = 1; slot < threads; ++slot) {
    std::atomic<int> &state = slots_[slot].state;
    // A worker that has not joined yet is not waited for.
    if (!TryChange(state, kCalled, kIdle) && !SpinWhile(state, kWorking, 2 * task_time + kGraceTime, Pause))
      WaitOutStall(slots_[slot]);
    if (slots_[slot].failure) failure = std::exchange(slots_[slot].failure, nullptr);
  }
  if (failure) std::rethrow_exception(failure);
}

// That worker has lost its core in mid-task. Sleeping gives it this one.
void ThreadPool::WaitOutStall(Slot &slot) {
  const auto start = Clock::now();
  Sleep(slot.state, kWorking, kAwaited);
  const auto stall = Clock::now() - start;
  if (stall < kMinStall) return;
  // Use half of the threads for a while. A stall during or soon after the last such time shows busy cores: wait longer.
  const bool is_recurring = start - limited_until_ < 10 * stall;
  backoff_ = is_recurring ? std::min(2 * backoff_, kMaxBackoff) : kMinBackoff;
  limited_until_ = start + stall + std::min<Clock::duration>(backoff_ * stall, kMaxLimitedTime);
  thread_limit_ = slot.job.threads / 2;
}

// Runs the tasks of the thread's own slot, then steals from the others. Returns how many it has run.
size_t ThreadPool::RunTasks(size_t slot) noexcept {
  Slot &own = slots_[slot];
  size_t finished = 0;
  try {
    for (size_t turn = 0; turn < own.job.threads; ++turn) {
      Slot &source = slots_[(slot + turn) % own.job.threads];
      for (size_t task = source.next++; task < source.job.end; task = source.next++, ++finished)
        own.job.call(own.job.context, task, own.scratch);
    }
  } catch (...) {
    own.failure = std::current_exception();
  }
  return finished;
}

void ThreadPool::WorkerLoop(size_t slot) {
  PrepareThreadForFailures();
  const FlushToZero flush;
  std::atomic<int> &state = slots_[slot].state;
  for (state = kIdle; state != kStopping;) {
    // Yielding leaves a shared core to whoever has work, which may be the caller.
    if (!SpinWhile(state, kIdle, kSpinTime, Pause) && !SpinWhile(state, kIdle, kYieldTime, std::this_thread::yield))
      Sleep(state, kIdle, kAsleep);
    if (!TryChange(state, kCalled, kWorking)) continue;
    RunTasks(slot);
    SetAndWake(state, kIdle, kAwaited);
  }
}

}  // namespace bridge

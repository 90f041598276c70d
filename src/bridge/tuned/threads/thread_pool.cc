// How the thread pool hands out a job, how idle workers wait, and how the caller copes with a worker that is held up.
#include "tuned/threads/thread_pool.h"

#include <system_error>
#include <utility>

#include "session/headroom.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace bridge {
namespace {

using namespace std::chrono_literals;

// An idle worker first spins, then yields its core, and then sleeps.
constexpr auto kSpinTime = 20us, kYieldTime = 500us;
// The caller spins this much longer than two tasks take before it sleeps. A sleep of kMinStall counts as a stall.
constexpr auto kGraceTime = 100us, kMinStall = 500us;
constexpr auto kMaxLimitedTime = 1s;

// kFlushBits are the bits of the floating-point control register that make subnormal numbers count as zero.
#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(mode); }
void Pause() { _mm_pause(); }
#else
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Pause() { asm volatile("yield"); }
#endif

// Calls relax() until the condition holds or the time is up, and returns whether it holds.
template <class Condition>
bool SpinUntil(std::chrono::nanoseconds limit, void (*relax)(), Condition condition) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    relax();
  }
  return true;
}

}  // namespace

FlushToZero::FlushToZero() : saved_(FloatMode()) { SetFloatMode(saved_ | kFlushBits); }

FlushToZero::~FlushToZero() { SetFloatMode(saved_); }

ThreadPool::ThreadPool(int threads) : slots_(threads) {}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (Slot &slot : slots_) CallWorker(slot);
  for (std::thread &thread : threads_) thread.join();
}

// A worker starts with the first job that needs it, so a small model has few or none. It is no error if a thread cannot
// be started: the others take over its tasks.
void ThreadPool::StartWorkers(size_t threads) {
  tried_threads_ = threads;
  try {
    while (threads_.size() + 1 < threads && HasHeadroomForThreads(1)) {
      threads_.emplace_back(&ThreadPool::WorkerLoop, this, threads_.size() + 1);
      // Wait for the thread's first allocation, so that nothing else can use up the free memory before it.
      while (workers_ready_ < threads_.size()) std::this_thread::yield();
    }
  } catch (const std::system_error &) {
  }
}

void ThreadPool::CallWorker(Slot &slot) {
  slot.is_called = true;
  if (!slot.is_asleep) return;
  const std::lock_guard lock(mutex_);
  slot.wake.notify_one();
}

void ThreadPool::Dispatch(size_t count, double cost, Call call, void *context) {
  size_t threads = std::min(count, ThreadsFor(cost));
  if (threads > thread_limit_ && Clock::now() < limited_until_) threads = thread_limit_;
  if (threads < 2) {
    for (size_t task = 0; task < count; ++task) call(context, task, slots_[0].scratch);
    return;
  }
  if (threads > tried_threads_) StartWorkers(threads);
  call_ = call;
  context_ = context;
  job_threads_ = threads;
  for (size_t slot = 0; slot < threads; ++slot) {
    slots_[slot].next = count * slot / threads;
    slots_[slot].end = count * (slot + 1) / threads;
  }
  state_ = kOpen;
  for (size_t slot = 1; slot < threads; ++slot) CallWorker(slots_[slot]);
  const auto start = Clock::now();
  const size_t finished = RunTasks(0);
  WaitForWorkers((Clock::now() - start) / std::max<size_t>(finished, 1));
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// Closes the job and waits for the workers that are still in a task. One that has not joined yet is not waited for.
void ThreadPool::WaitForWorkers(Clock::duration task_time) {
  state_ &= ~kOpen;
  const auto idle = [&] { return state_ == 0; };
  if (SpinUntil(2 * task_time + kGraceTime, Pause, idle)) return;
  // A worker has lost its core in mid-task. Sleeping gives it this one.
  const auto start = Clock::now();
  std::unique_lock lock(mutex_);
  waiting_ = true;
  done_.wait(lock, idle);
  waiting_ = false;
  const auto now = Clock::now();
  const auto stall = now - start;
  if (stall < kMinStall) return;
  // Use half of the threads for a while. A stall during or soon after the last such time shows busy cores: wait longer.
  const bool is_recurring = start - limited_until_ < 10 * stall;
  backoff_ = is_recurring ? std::min(2 * backoff_, kMaxBackoff) : kMinBackoff;
  limited_until_ = now + std::min<Clock::duration>(backoff_ * stall, kMaxLimitedTime);
  thread_limit_ = job_threads_ / 2;
}

// Runs the tasks of the thread's own slot, then steals from the others. Returns how many it has run.
size_t ThreadPool::RunTasks(size_t slot) noexcept {
  size_t finished = 0;
  try {
    for (size_t turn = 0; turn < job_threads_; ++turn) {
      Slot &source = slots_[(slot + turn) % job_threads_];
      for (size_t task = source.next++; task < source.end; task = source.next++) {
        call_(context_, task, slots_[slot].scratch);
        ++finished;
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
  return finished;
}

// Counts the calling worker in, unless the job has been closed already.
bool ThreadPool::TryJoin() {
  unsigned state = state_;
  while (state & kOpen) {
    if (state_.compare_exchange_weak(state, state + 1)) return true;
  }
  return false;
}

void ThreadPool::WorkerLoop(size_t slot) {
  PrepareThreadForFailures();
  ++workers_ready_;
  const FlushToZero flush;
  Slot &own = slots_[slot];
  const auto is_called = [&] { return own.is_called.load(); };
  while (!stopping_) {
    // Yielding leaves a shared core to whoever has work, which may be the caller.
    if (!SpinUntil(kSpinTime, Pause, is_called) &&
        !SpinUntil(kYieldTime, [] { std::this_thread::yield(); }, is_called)) {
      std::unique_lock lock(mutex_);
      own.is_asleep = true;
      own.wake.wait(lock, is_called);
      own.is_asleep = false;
    }
    own.is_called = false;
    if (!TryJoin()) continue;
    RunTasks(slot);
    if (--state_ == 0 && waiting_) {
      const std::lock_guard lock(mutex_);
      done_.notify_one();
    }
  }
}

}  // namespace bridge

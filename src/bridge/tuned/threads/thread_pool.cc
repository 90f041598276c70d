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
constexpr auto kMaxSerialTime = 1s;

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
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread &thread : threads_) thread.join();
}

// It is no error if a thread cannot be started: the others take over its tasks.
void ThreadPool::StartWorkers() {
  try {
    while (threads_.size() + 1 < slots_.size() && HasHeadroomForThreads(1)) {
      threads_.emplace_back(&ThreadPool::WorkerLoop, this, threads_.size() + 1);
      // Wait for the thread's first allocation, so that nothing else can use up the free memory before it.
      while (workers_ready_ < threads_.size()) std::this_thread::yield();
    }
  } catch (const std::system_error &) {
  }
}

void ThreadPool::Dispatch(size_t count, double cost, Call call, void *context) {
  if (count < 2 || !IsWorthSharing(cost) || Clock::now() < serial_until_) {
    for (size_t task = 0; task < count; ++task) call(context, task, slots_[0].scratch);
    return;
  }
  if (!started_) {  // A small model never gets here, and so never starts a thread.
    started_ = true;
    StartWorkers();
  }
  call_ = call;
  context_ = context;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    slots_[slot].next = count * slot / slots_.size();
    slots_[slot].end = count * (slot + 1) / slots_.size();
  }
  state_ = kOpen;
  ++job_number_;
  if (sleepers_) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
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
  // Do without workers for a while. If the stall came soon after the last such time, the cores are busy: wait longer.
  const bool is_recurring = start - serial_until_ < 10 * stall;
  backoff_ = is_recurring ? std::min(2 * backoff_, kMaxBackoff) : kMinBackoff;
  serial_until_ = now + std::min<Clock::duration>(backoff_ * stall, kMaxSerialTime);
}

// Runs the tasks of the thread's own slot, then steals from the others. Returns how many it has run.
size_t ThreadPool::RunTasks(size_t slot) noexcept {
  size_t finished = 0;
  try {
    for (size_t turn = 0; turn < slots_.size(); ++turn) {
      Slot &source = slots_[(slot + turn) % slots_.size()];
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
  unsigned last_job = 0;
  const auto has_news = [&] { return job_number_ != last_job || stopping_; };
  while (!stopping_) {
    // Yielding leaves a shared core to whoever has work, which may be the caller.
    if (!SpinUntil(kSpinTime, Pause, has_news) && !SpinUntil(kYieldTime, [] { std::this_thread::yield(); }, has_news)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_news);
      --sleepers_;
    }
    last_job = job_number_;
    if (!TryJoin()) continue;
    RunTasks(slot);
    if (--state_ == 0 && waiting_) {
      const std::lock_guard lock(mutex_);
      done_.notify_one();
    }
  }
}

}  // namespace bridge

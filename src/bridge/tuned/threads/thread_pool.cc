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

template <class Condition>
bool Spin(std::chrono::nanoseconds limit, void (*rest)(), Condition holds) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    rest();
  }
  return true;
}

}  // namespace

FlushToZero::FlushToZero() : saved_(FloatMode()) { SetFloatMode(saved_ | kFlushBits); }

FlushToZero::~FlushToZero() { SetFloatMode(saved_); }

ThreadPool::ThreadPool(int threads) : seats_(threads) {}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread &thread : threads_) thread.join();
}

// The threads that there are take the tasks of one that could not be started.
void ThreadPool::StartHelpers() {
  try {
    while (threads_.size() + 1 < seats_.size() && HasHeadroomForThreads(1)) {
      threads_.emplace_back(&ThreadPool::Serve, this, threads_.size() + 1);
      // A new thread's first allocation must not find the headroom gone.
      while (ready_ < threads_.size()) std::this_thread::yield();
    }
  } catch (const std::system_error &) {
  }
}

void ThreadPool::Dispatch(size_t count, double cost, Call call, void *context) {
  if (count < 2 || !Worthwhile(cost) || Clock::now() < alone_until_) {
    for (size_t task = 0; task < count; ++task) call(context, task, seats_[0].scratch);
    return;
  }
  if (!std::exchange(started_, true)) StartHelpers();  // A small model never needs them.
  call_ = call;
  context_ = context;
  for (size_t seat = 0; seat < seats_.size(); ++seat) {
    seats_[seat].next = count * seat / seats_.size();
    seats_[seat].end = count * (seat + 1) / seats_.size();
  }
  state_ = kOpen;
  ++job_;
  if (sleepers_) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  const auto start = Clock::now();
  const size_t finished = Work(0);
  Finish((Clock::now() - start) / std::max<size_t>(finished, 1));
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// No task is left, so a helper that has not joined is not waited for.
void ThreadPool::Finish(Clock::duration task_time) {
  state_ &= ~kOpen;
  const auto idle = [&] { return state_ == 0; };
  if (Spin(2 * task_time + 100us, Pause, idle)) return;
  // A helper has lost its core in mid-task. Give it this one, and then do without it for a while.
  const auto start = Clock::now();
  std::unique_lock lock(mutex_);
  waiting_ = true;
  done_.wait(lock, idle);
  waiting_ = false;
  const auto now = Clock::now();
  const auto lost = now - start;
  if (lost < 500us) return;
  // Once may be chance. If it keeps happening, the cores are busy.
  patience_ = start - alone_until_ < 10 * lost ? std::min(2 * patience_, 128) : 4;
  alone_until_ = now + std::min<Clock::duration>(patience_ * lost, 1s);
}

size_t ThreadPool::Work(size_t seat) noexcept {
  size_t finished = 0;
  try {
    for (size_t turn = 0; turn < seats_.size(); ++turn) {
      Seat &source = seats_[(seat + turn) % seats_.size()];
      for (size_t task; (task = source.next++) < source.end; ++finished) call_(context_, task, seats_[seat].scratch);
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
  return finished;
}

void ThreadPool::Serve(size_t seat) {
  PrepareThreadForFailures();
  ++ready_;
  const FlushToZero flush;
  for (unsigned seen = 0; !stopping_;) {
    const auto called = [&] { return job_ != seen || stopping_; };
    // Yielding leaves a shared core to whoever has work, which may be the first thread.
    if (!Spin(20us, Pause, called) && !Spin(500us, [] { std::this_thread::yield(); }, called)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, called);
      --sleepers_;
    }
    seen = job_;
    unsigned state = state_;
    while (state & kOpen && !state_.compare_exchange_weak(state, state + 1)) {
    }
    if (!(state & kOpen)) continue;
    Work(seat);
    if (--state_ == 0 && waiting_) {
      const std::lock_guard lock(mutex_);
      done_.notify_one();
    }
  }
}

}  // namespace bridge

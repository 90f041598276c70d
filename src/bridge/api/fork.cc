// The fork handlers. They take the mutex of `ForkLock` around each fork(), and reset the library's state in the child.
#include "api/fork.h"

#include <pthread.h>

#include "wheel_abi.h"

namespace bridge {
namespace {

std::mutex fork_mutex;

void BeforeFork() { fork_mutex.lock(); }

void AfterForkInParent() { fork_mutex.unlock(); }

void AfterForkInChild() {
  // The library's idle thread pools have no threads in the child. Using one would wait forever, and so would destroying
  // it. So an empty map is constructed over the old one, which is leaked.
  new (&idle_thread_pools) decltype(idle_thread_pools)();
  fork_mutex.unlock();
}

[[maybe_unused]] const int registered = pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);

}  // namespace

ForkLock::ForkLock() : lock_(fork_mutex) {}

}  // namespace bridge

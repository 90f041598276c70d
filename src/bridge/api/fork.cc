#include "api/fork.h"

#include <pthread.h>

#include "wheel_abi.h"

namespace bridge {
namespace {

std::mutex tables;

void InChild() {
  // The pools have no threads here: using one would wait for ever, and so would destroying it.
  new (&idle_thread_pools) decltype(idle_thread_pools)();
  tables.unlock();
}

[[maybe_unused]] const int registered = pthread_atfork([] { tables.lock(); }, [] { tables.unlock(); }, InChild);

}  // namespace

NoFork::NoFork() : lock_(tables) {}

}  // namespace bridge

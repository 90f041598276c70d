// Keeps the process alive when it reads a memory-mapped file that has been truncated, which Linux answers with SIGBUS.
//
// The caller registers each mapping as a guard. On a fault inside one, the signal handler maps zeros over it and
// records the fault, and the read continues. The caller checks for a fault before it uses what it has read. This file
// is part of libmslite_probe.so, since it needs nothing of the wheel.
#include <signal.h>
#include <sys/mman.h>

#include <atomic>

#include "api/c_api.h"

namespace {

// One registered mapping. The members are atomic because a signal handler cannot take a lock.
struct Guard {
  std::atomic<bool> in_use;
  std::atomic<bool> faulted;   // A read in the mapping has raised SIGBUS.
  std::atomic<bool> replaced;  // A thread has begun to map zeros over it.
  std::atomic<char *> start;
  std::atomic<size_t> size;
  // After a fault, a duplicate of the mapping, which is moved back when the guard is released. It stays null for a
  // private mapping, which cannot be duplicated.
  std::atomic<void *> original;
};

constexpr int kMaxGuards = 4096;
Guard guards[kMaxGuards];
struct sigaction previous_action;

bool IsValidIndex(int index) { return index >= 0 && index < kMaxGuards; }

bool Covers(const Guard &guard, const char *address) {
  const char *start = guard.start;
  return start && start <= address && address < start + guard.size;
}

// Marks every guard that covers `address` as faulted, and maps zeros over the mapping. Returns false if that fails, or
// if the address is in no guarded mapping.
bool ReplaceWithZeros(const char *address) {
  Guard *first = nullptr;
  for (Guard &guard : guards) {
    if (!Covers(guard, address)) continue;
    guard.faulted = true;
    if (!first) first = &guard;
  }
  if (!first) return false;
  // Another thread may be replacing it. The read is then tried again until that is done.
  if (first->replaced.exchange(true)) return true;
  // With an old size of 0, mremap duplicates a shared mapping.
  void *original = mremap(first->start, 0, first->size, MREMAP_MAYMOVE);
  first->original = original == MAP_FAILED ? nullptr : original;
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(first->start, first->size, PROT_READ | PROT_WRITE, kFlags, -1, 0) != MAP_FAILED;
}

void OnBusError(int signal, siginfo_t *info, void *) {
  const bool was_sent = info->si_code <= 0;  // By kill() or the like, and not by a faulting read.
  if (!was_sent && ReplaceWithZeros(static_cast<const char *>(info->si_addr))) return;
  // The signal is not ours, so the previous handler gets it: a faulting read raises it again on return. If that handler
  // passes it back, the default action ends the process.
  sigaction(signal, &previous_action, nullptr);
  previous_action = {};
  if (was_sent) raise(signal);
}

void InstallHandler() {
  struct sigaction action = {};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction old_action = {};
  sigaction(SIGBUS, &action, &old_action);
  if (old_action.sa_sigaction != OnBusError) previous_action = old_action;
}

}  // namespace

int MSBridgeGuardMapping(void *start, size_t size) {
  InstallHandler();  // Each time, since another library may have installed its own since the last call.
  for (int index = 0; index < kMaxGuards; ++index) {
    Guard &guard = guards[index];
    if (guard.in_use.exchange(true)) continue;
    guard.replaced = false;
    guard.faulted = false;
    guard.size = size;
    guard.start = static_cast<char *>(start);
    return index;
  }
  return -1;
}

bool MSBridgeMappingFaulted(int index) { return IsValidIndex(index) && guards[index].faulted; }

void MSBridgeReleaseGuard(int index) {
  if (!IsValidIndex(index)) return;
  Guard &guard = guards[index];
  char *start = guard.start.exchange(nullptr);
  if (void *original = guard.original.exchange(nullptr))
    mremap(original, guard.size, guard.size, MREMAP_MAYMOVE | MREMAP_FIXED, start);
  guard.in_use = false;
}

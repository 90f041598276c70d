// Keeps the process alive when a file that it has mapped is cut short, which Linux answers with SIGBUS.
//
// The handler puts zeros in the mapping's place and notes the fault, and the read goes on. The caller asks for the note
// before it uses what it has read. This is part of the probe library, since it needs nothing of the wheel.
#include <signal.h>
#include <sys/mman.h>

#include <atomic>

#include "api/c_api.h"

namespace {

struct Guard {
  std::atomic<bool> taken, faulted, replaced;
  std::atomic<char *> start;
  std::atomic<size_t> size;
  std::atomic<void *> original;  // A second view of a shared mapping, which takes the zeros' place again in the end.
};

constexpr int kGuards = 4096;
Guard guards[kGuards];
struct sigaction previous;

bool Covers(const Guard &guard, const char *address) {
  const char *start = guard.start;
  return start && start <= address && address < start + guard.size;
}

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
  void *original = mremap(first->start, 0, first->size, MREMAP_MAYMOVE);
  first->original = original == MAP_FAILED ? nullptr : original;
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(first->start, first->size, PROT_READ | PROT_WRITE, kFlags, -1, 0) != MAP_FAILED;
}

void OnBusError(int signal, siginfo_t *info, void *) {
  const bool was_sent = info->si_code <= 0;
  if (!was_sent && ReplaceWithZeros(static_cast<const char *>(info->si_addr))) return;
  // The signal is somebody else's. If their handler passes it back, the default action ends the process.
  sigaction(signal, &previous, nullptr);
  previous = {};
  if (was_sent) raise(signal);
}

void InstallHandler() {
  struct sigaction own = {}, found = {};
  own.sa_sigaction = OnBusError;
  own.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &own, &found);
  if (found.sa_sigaction != OnBusError) previous = found;
}

}  // namespace

int MSBridgeGuardMapping(void *start, size_t size) {
  InstallHandler();
  for (int index = 0; index < kGuards; ++index) {
    Guard &guard = guards[index];
    if (guard.taken.exchange(true)) continue;
    guard.faulted = guard.replaced = false;
    guard.size = size;
    guard.start = static_cast<char *>(start);
    return index;
  }
  return -1;
}

bool MSBridgeMappingFaulted(int index) { return index >= 0 && index < kGuards && guards[index].faulted; }

void MSBridgeReleaseGuard(int index) {
  if (index < 0 || index >= kGuards) return;
  Guard &guard = guards[index];
  char *start = guard.start.exchange(nullptr);
  if (void *original = guard.original.exchange(nullptr))
    mremap(original, guard.size, guard.size, MREMAP_MAYMOVE | MREMAP_FIXED, start);
  guard.taken = false;
}

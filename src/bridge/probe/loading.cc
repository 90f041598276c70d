// Checks the CPU, and loads the bridge in little resident memory. This is part of libmslite_probe.so, which does not
// depend on the wheel's libraries, since loading those on a CPU that cannot run them would end the process.
//
// Loading the wheel's libraries reads some 60 MB of their relocations, symbols and initializers, which are never needed
// again. So a second thread drops their read-only pages all the while. Those that are needed come back from the files.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "api/c_api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#include "wheel_abi.h"

namespace {

// dl_iterate_phdr calls this for each loaded library, and goes on while it returns 0.
int DropReadOnlyPages(dl_phdr_info *library, size_t, void *) {
  if (!strstr(library->dlpi_name, kLargeLibraryPrefix)) return 0;
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  for (int index = 0; index < library->dlpi_phnum; ++index) {
    const ElfW(Phdr) &segment = library->dlpi_phdr[index];
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W)) continue;
    const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    // Only whole pages inside the segment are dropped.
    const uintptr_t first = (start + page_size - 1) / page_size * page_size;
    const uintptr_t end = (start + segment.p_filesz) / page_size * page_size;
    if (first < end) madvise(reinterpret_cast<void *>(first), end - first, MADV_DONTNEED);
  }
  return 0;
}

void *DropUntilLoaded(void *is_loaded) {
  constexpr useconds_t kPause = 2000;
  while (!*static_cast<std::atomic<bool> *>(is_loaded)) {
    dl_iterate_phdr(DropReadOnlyPages, nullptr);
    usleep(kPause);
  }
  return nullptr;
}

}  // namespace

const char *MSBridgeMissingInstructions() {
#if defined(__x86_64__)
  const bool has_fma = __builtin_cpu_supports("fma");
  if (!__builtin_cpu_supports("avx2")) return has_fma ? "AVX2" : "AVX2 and FMA";
  if (!has_fma) return "FMA";
  unsigned eax, ebx, ecx, edx;  // Before GCC 11, the built-in does not know F16C.
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C)) return "F16C";
#endif
  return "";
}

void MSBridgePreload(const char *path) {
  constexpr size_t kStackBytes = 256 << 10;  // The C library keeps a thread's stack mapped for the next one.
  std::atomic<bool> is_loaded{false};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread;
  const bool has_thread = pthread_create(&thread, &attributes, DropUntilLoaded, &is_loaded) == 0;
  pthread_attr_destroy(&attributes);
  dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  is_loaded = true;
  if (has_thread) pthread_join(thread, nullptr);
  dl_iterate_phdr(DropReadOnlyPages, nullptr);
}

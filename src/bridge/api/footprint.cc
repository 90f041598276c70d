// Lowers the process's resident memory once, when the bridge is loaded.
//
// Loading the wheel's libraries reads some 60 MB of their relocations, symbols and initializers, which are never needed
// again. This file drops all of their read-only pages. Those that are needed come back from the files on first use.
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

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

// The libraries that the bridge depends on have been initialized by the time this runs.
[[maybe_unused]] const int run_at_load = dl_iterate_phdr(DropReadOnlyPages, nullptr);

}  // namespace

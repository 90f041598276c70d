// Loading the wheel's libraries reads some 60 MB of their relocations, symbols and initializers, which are never
// needed again. This hands those pages back. The few that are needed come back from the files on first use.
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace {

int Release(dl_phdr_info *library, size_t, void *) {
  if (!strstr(library->dlpi_name, "/libmindspore_co")) return 0;  // The core and the converter.
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (int index = 0; index < library->dlpi_phnum; ++index) {
    const ElfW(Phdr) &segment = library->dlpi_phdr[index];
    if (segment.p_type != PT_LOAD || segment.p_flags & PF_W) continue;
    const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    const uintptr_t first = (start + page - 1) / page * page, end = (start + segment.p_filesz) / page * page;
    if (first < end) madvise(reinterpret_cast<void *>(first), end - first, MADV_DONTNEED);
  }
  return 0;
}

// The libraries that the bridge depends on have been initialized by the time this runs.
[[maybe_unused]] const int released = dl_iterate_phdr(Release, nullptr);

}  // namespace

// Reads model files and writes exports with POSIX calls. Every error becomes a `Failure`.
#include "api/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>

namespace bridge {
namespace {

// Closes a file descriptor at the end of its scope.
struct ScopedFile {
  ~ScopedFile() {
    if (descriptor >= 0) close(descriptor);
  }
  int descriptor;
};

// Throws with the path and the text for errno, unless the system call succeeded.
void RequireSyscall(bool succeeded, const std::string &path) {
  if (!succeeded) throw Failure(kMSStatusLiteFileError, path + ": " + strerror(errno));
}

Buffer AllocateModelBuffer(size_t size) {
  Require(size < INT_MAX, kMSStatusLiteGraphFileError, "a .ms file is smaller than 2 GiB");
  return Buffer(size);
}

}  // namespace

Buffer ReadModelFile(const char *path) {
  Require(path, kMSStatusLiteNullptr, "the model's path is null");
  // Without O_NONBLOCK, opening a pipe would wait for a writer before it could be refused.
  const ScopedFile file{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  RequireSyscall(file.descriptor >= 0 && fstat(file.descriptor, &status) == 0, path);
  Require(S_ISREG(status.st_mode), kMSStatusLiteFileError, "the model's path is not a regular file");
  Buffer bytes = AllocateModelBuffer(status.st_size);
  for (size_t offset = 0; offset < bytes.size();) {
    const ssize_t count = read(file.descriptor, bytes.data() + offset, bytes.size() - offset);
    Require(count != 0, kMSStatusLiteFileError, "the model's file shrank while it was read");
    RequireSyscall(count > 0 || errno == EINTR, path);
    if (count > 0) offset += count;
  }
  return bytes;
}

Buffer CopyModelBytes(const void *data, size_t size) {
  Require(data, kMSStatusLiteNullptr, "the model's bytes are null");
  Buffer bytes = AllocateModelBuffer(size);
  memcpy(bytes.data(), data, size);
  return bytes;
}

void WriteFile(const std::string &path, std::string_view content) {
  static std::atomic<unsigned> serial;
  struct stat status;
  Require(stat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode), kMSStatusLiteFileError,
          "the export's path is not a regular file");
  const std::string folder = path.substr(0, path.rfind('/') + 1);  // Empty if the path has no slash.
  const std::string temporary = folder + ".mslite-" + std::to_string(getpid()) + "-" + std::to_string(serial++);
  const ScopedFile file{open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666)};
  RequireSyscall(file.descriptor >= 0, path);
  try {
    while (!content.empty()) {
      const ssize_t count = write(file.descriptor, content.data(), content.size());
      RequireSyscall(count >= 0 || errno == EINTR, path);
      if (count > 0) content.remove_prefix(count);
    }
    RequireSyscall(fsync(file.descriptor) == 0, path);
    RequireSyscall(rename(temporary.c_str(), path.c_str()) == 0, path);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
}

}  // namespace bridge

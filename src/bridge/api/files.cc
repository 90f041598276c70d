#include "api/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>

namespace bridge {
namespace {

struct Descriptor {
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  int number;
};

void Check(bool succeeded, const std::string &path) {
  if (!succeeded) throw Failure(kMSStatusLiteFileError, path + ": " + strerror(errno));
}

Buffer ModelBuffer(size_t size) {
  Require(size < INT_MAX, kMSStatusLiteGraphFileError, "a .ms file is smaller than 2 GiB");
  return Buffer(size);
}

}  // namespace

Buffer ReadModelFile(const char *path) {
  Require(path, kMSStatusLiteNullptr, "the model's path is null");
  const Descriptor file{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  Check(file.number >= 0 && fstat(file.number, &status) == 0, path);
  Require(S_ISREG(status.st_mode), kMSStatusLiteFileError, "the model's path is not a regular file");
  Buffer bytes = ModelBuffer(status.st_size);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file.number, bytes.data() + done, bytes.size() - done);
    Require(count != 0, kMSStatusLiteFileError, "the model's file shrank while it was read");
    Check(count > 0 || errno == EINTR, path);
    if (count > 0) done += count;
  }
  return bytes;
}

Buffer CopyModelBytes(const void *data, size_t size) {
  Require(data, kMSStatusLiteNullptr, "the model's bytes are null");
  Buffer bytes = ModelBuffer(size);
  memcpy(bytes.data(), data, size);
  return bytes;
}

void WriteFile(const std::string &path, std::string_view content) {
  static std::atomic<unsigned> serial;
  struct stat status;
  Require(stat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode), kMSStatusLiteFileError,
          "the export's path is not a regular file");
  const std::string temporary =
      path.substr(0, path.rfind('/') + 1) + ".mslite-" + std::to_string(getpid()) + "-" + std::to_string(serial++);
  const Descriptor file{open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666)};
  Check(file.number >= 0, path);
  try {
    while (!content.empty()) {
      const ssize_t count = write(file.number, content.data(), content.size());
      Check(count >= 0 || errno == EINTR, path);
      if (count > 0) content.remove_prefix(count);
    }
    Check(fsync(file.number) == 0 && rename(temporary.c_str(), path.c_str()) == 0, path);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
}

}  // namespace bridge

// Inside the bridge a failure is an exception. At the C boundary it becomes a status and a text.
#pragma once

#include <stdexcept>
#include <string>

#include "api/c_api.h"

namespace bridge {

struct Failure : std::runtime_error {
  Failure(MSStatus status, const std::string &reason) : std::runtime_error(reason), status(status) {}
  MSStatus status;
};

inline void Require(bool condition, MSStatus status, const char *reason) {
  if (!condition) throw Failure(status, reason);
}

// Call in a catch block: stores the reason for MSBridgeLastError.
MSStatus RecordCurrentException() noexcept;

// Allocates the thread-local data that throwing and recording a failure need. glibc would do so at the first failure,
// and end the process if that is a lack of memory.
void PrepareThreadForFailures() noexcept;

template <class Body>
MSStatus StatusOf(Body &&body) noexcept {
  PrepareThreadForFailures();
  try {
    body();
    return kMSStatusSuccess;
  } catch (...) {
    return RecordCurrentException();
  }
}

template <class Result, class Body>
Result ValueOr(Result fallback, Body &&body) noexcept {
  StatusOf([&] { fallback = body(); });
  return fallback;
}

template <class T>
T &Deref(void *handle) {
  Require(handle, kMSStatusLiteNullptr, "a handle is null");
  return *static_cast<T *>(handle);
}

template <class T>
void Destroy(void **handle) noexcept {
  if (!handle) return;
  delete static_cast<T *>(*handle);
  *handle = nullptr;
}

}  // namespace bridge

// Error handling. Inside the bridge a failure is an exception. Each C function runs its body in `StatusOf` or
// `ValueOr`, which turn the exception into a status and keep its message for MSBridgeLastError.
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

// Stores the current exception's message for MSBridgeLastError, and returns its status. Call it in a catch block.
MSStatus RecordCurrentException() noexcept;

// Allocates the thread-local data that throwing and recording a failure need. Otherwise glibc would allocate it at
// the first failure, and end the process if that failure is a lack of memory.
void PrepareThreadForFailures() noexcept;

// Runs `body`, and returns the status of the exception that it throws, or success.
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

// Returns the result of `body`, or `fallback` if it throws.
template <class Result, class Body>
Result ValueOr(Result fallback, Body &&body) noexcept {
  StatusOf([&] { fallback = body(); });
  return fallback;
}

// Returns the object behind a handle or an output pointer of the C API. Throws if that is null.
template <class T>
T &Deref(void *handle) {
  Require(handle, kMSStatusLiteNullptr, "a handle is null");
  return *static_cast<T *>(handle);
}

// Deletes the object behind a handle, and sets the caller's handle to null.
template <class T>
void Destroy(void **handle) noexcept {
  if (!handle) return;
  delete static_cast<T *>(*handle);
  *handle = nullptr;
}

}  // namespace bridge

// Maps each kind of exception to a status of the C API, and keeps each thread's last error message.
#include "api/failure.h"

#include <cstdio>
#include <exception>
#include <new>
#include <system_error>

namespace bridge {
namespace {
// The buffer has a fixed size, so that running out of memory can be reported too.
thread_local char last_error[1024];

MSStatus Record(MSStatus status, const char *reason) {
  snprintf(last_error, sizeof last_error, "%s", reason);
  return status;
}
}  // namespace

void PrepareThreadForFailures() noexcept {
  // The values do not matter. Touching this variable allocates the bridge's thread-local data, and the call allocates
  // that of the C++ runtime.
  thread_local volatile int exceptions = -1;
  if (exceptions < 0) exceptions = std::uncaught_exceptions();
}

MSStatus RecordCurrentException() noexcept {
  try {
    throw;
  } catch (const Failure &failure) {
    return Record(failure.status, failure.what());
  } catch (const std::bad_alloc &) {
    return Record(kMSStatusLiteMemoryFailed, "out of memory");
  } catch (const std::system_error &error) {
    // std::thread throws EAGAIN when it cannot start.
    if (error.code() != std::errc::resource_unavailable_try_again) return Record(kMSStatusLiteError, error.what());
    return Record(kMSStatusLiteMemoryFailed, "out of memory for a thread, or at the limit on threads");
  } catch (const std::exception &error) {
    return Record(kMSStatusLiteError, error.what());
  } catch (...) {
    return Record(kMSStatusLiteError, "the library threw an unknown exception");
  }
}

}  // namespace bridge

const char *MSBridgeLastError() { return bridge::last_error; }

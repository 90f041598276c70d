#include "failure.h"

#include <cstdio>
#include <new>

namespace bridge {
namespace {
// A fixed buffer, so that running out of memory can be reported too.
thread_local char last_error[1024];

MSStatus Record(MSStatus status, const char *reason) {
  snprintf(last_error, sizeof last_error, "%s", reason);
  return status;
}
}  // namespace

MSStatus RecordCurrentException() noexcept {
  try {
    throw;
  } catch (const Failure &failure) {
    return Record(failure.status, failure.what());
  } catch (const std::bad_alloc &) {
    return Record(kMSStatusLiteMemoryFailed, "out of memory");
  } catch (const std::exception &error) {
    return Record(kMSStatusLiteError, error.what());
  } catch (...) {
    return Record(kMSStatusLiteError, "the library threw an unknown exception");
  }
}

}  // namespace bridge

const char *MSBridgeLastError() { return bridge::last_error; }

// Validates a context's settings, and converts them to the library's own context.
#include "api/settings.h"

#include <algorithm>

#include "api/failure.h"
#include "session/headroom.h"

namespace bridge {

int Context::ThreadCount() const {
  constexpr int kMaxThreads = 64;
  Require(threads >= 0 && threads <= kMaxThreads, kMSStatusLiteParamInvalid, "the thread count must be from 0 to 64");
  return std::max(threads, 1);
}

bool Context::IsTuningEnabled() const {
  const char *setting = getenv("MSLITE_TUNE");
  const bool is_switched_off = setting && setting == std::string("0");
  return tune && !is_switched_off;
}

std::shared_ptr<mindspore::lite::InnerContext> Context::ToLibraryContext(int thread_count, bool allow_float16) const {
  const auto cpu =
      std::find_if(devices.begin(), devices.end(), [](const auto &device) { return device->type == kMSDeviceTypeCPU; });
  Require(cpu != devices.end(), kMSStatusLiteNotSupport,
          "the context needs a CPU device: the bundled runtime has no other");
  // The library cannot recover if it fails to start a thread. The calling thread counts as one of them.
  Require(HasHeadroomForThreads(thread_count - 1), kMSStatusLiteMemoryFailed, "out of memory for the threads' stacks");
  const auto device = std::make_shared<mindspore::CPUDeviceInfo>();
  device->SetEnableFP16(allow_float16 && (*cpu)->float16);
  const ScopedLogFlags log_flags;
  mindspore::Context context;
  context.MutableDeviceInfo().push_back(device);
  context.SetThreadNum(thread_count);
  context.SetThreadAffinity(affinity);
  if (!cores.empty()) context.SetThreadAffinity(cores);
  auto converted = mindspore::ContextUtils::Convert(&context);
  Require(converted != nullptr, kMSStatusLiteParamInvalid, "the library refused the context");
  return converted;
}

}  // namespace bridge

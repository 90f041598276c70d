#include "api/settings.h"

#include <algorithm>

#include "api/failure.h"
#include "session/headroom.h"

namespace bridge {

int Context::ThreadCount() const {
  Require(threads >= 0 && threads <= 64, kMSStatusLiteParamInvalid, "the thread count must be from 0 to 64");
  return std::max(threads, 1);
}

bool Context::Tunes() const {
  const char *setting = getenv("MSLITE_TUNE");
  return tune && !(setting && setting == std::string("0"));
}

std::shared_ptr<mindspore::lite::InnerContext> Context::ForLibrary(int thread_count, bool allow_float16) const {
  const auto cpu =
      std::find_if(devices.begin(), devices.end(), [](const auto &device) { return device->type == kMSDeviceTypeCPU; });
  Require(cpu != devices.end(), kMSStatusLiteNotSupport,
          "the context needs a CPU device: the bundled runtime has no other");
  // The library cannot recover if it fails to start one.
  Require(HasHeadroomForThreads(thread_count - 1), kMSStatusLiteMemoryFailed, "out of memory for the threads' stacks");
  const auto device = std::make_shared<mindspore::CPUDeviceInfo>();
  device->SetEnableFP16(allow_float16 && (*cpu)->float16);
  const LogFlagsKept kept;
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

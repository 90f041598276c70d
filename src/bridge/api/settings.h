// What lies behind the context, device and train config handles.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "api/c_api.h"
#include "wheel_abi.h"

namespace bridge {

struct Device {
  MSDeviceType type;
  std::string provider = {}, provider_device = {};
  bool float16 = false;
  int frequency = 3;
};

struct Context {
  int threads = 0;  // 0 leaves the choice to the runtime.
  int affinity = 0;
  std::vector<int32_t> cores;
  bool parallel = false, tune = true, tunes_inference = false;
  std::vector<std::unique_ptr<Device>> devices;
  std::map<std::string, std::string_view> borrowed;  // The data of constants, by name.

  int ThreadCount() const;
  bool Tunes() const;
  std::shared_ptr<mindspore::lite::InnerContext> ForLibrary(int thread_count, bool allow_float16) const;
};

// Whoever has turned the library's log away from stderr wants it to stay so.
struct LogFlagsKept {
  ~LogFlagsKept() {
    fLB::FLAGS_logtostderr = to_stderr;
    fLI::FLAGS_stderrthreshold = threshold;
  }
  const bool to_stderr = fLB::FLAGS_logtostderr;
  const int32_t threshold = fLI::FLAGS_stderrthreshold;
};

struct TrainConfig {
  std::vector<std::string> loss_names{"loss_fct", "_loss_fn", "SigmoidCrossEntropy"};
  // Stored only: without float16 training kernels, upstream too computes every level in float32.
  MSOptimizationLevel level = kMSKO0;
  bool only_predicts = false;
};

}  // namespace bridge

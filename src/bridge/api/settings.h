// The objects behind the C API's context, device and train config handles: the settings that a model is built with.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "api/c_api.h"
#include "wheel_abi.h"

namespace bridge {

// The values of MSContextSetThreadAffinityMode.
enum AffinityMode { kNoAffinity, kBigCoresFirst, kLittleCoresFirst };

// Only a CPU device is ever used. The settings of other devices are stored so that the getters can return them.
struct Device {
  MSDeviceType type;
  std::string provider = {};
  std::string provider_device = {};
  bool float16 = false;
  int frequency = 3;  // An NPU's frequency level, with upstream's default.
};

// A copy of an MSBridgeComposite: a group of nodes for which a tuned plan has one kernel. What it means is taken on
// trust, but its user checks the types and shapes of its tensors. The lists keep their full lengths.
template <class TensorKey>
struct CompositeOf {
  MSBridgeCompositeKind kind;
  bool is_dense;
  MSBridgeCell cell;
  std::vector<TensorKey> operands, results, result_gradients, operand_gradients;
  int batch_axis;
};
using NamedComposite = CompositeOf<std::string>;  // An absent tensor's name is empty.
using Composite = CompositeOf<uint32_t>;          // It has the tensors' ids, and kNoTensor for an absent one.

// The memory of a constant that a build does not take from its file.
struct OutsideConstant {
  std::string_view data;
  std::shared_ptr<const void> owner;  // It is null if the memory is the caller's.
};

struct Context {
  int threads = 0;  // 0 leaves the choice to the runtime.
  int affinity = kNoAffinity;
  std::vector<int32_t> cores;  // The cores to pin the threads to, if any.
  bool parallel = false;       // This is only stored.
  bool tune = true;  // Whether a training build may use the tuned plan, the bridge's optimized form of a graph.
  bool tunes_inference = false;  // Whether an inference build may use it too.
  std::vector<std::unique_ptr<Device>> devices;
  std::map<std::string, OutsideConstant, std::less<>> borrowed;  // By tensor name.
  std::vector<NamedComposite> composites;

  // Returns the number of threads to use, which is at least 1. Throws if `threads` is out of range.
  int ThreadCount() const;
  // Whether tuning is on: `tune` is set, and the environment does not have MSLITE_TUNE=0.
  bool IsTuningEnabled() const;
  // Creates the library's own form of this context.
  std::shared_ptr<mindspore::lite::InnerContext> ToLibraryContext(int thread_count, bool allow_float16) const;
};

// Restores glog's stderr flags at the end of its scope. The library resets them whenever it creates a context or a
// session, which would undo a caller's redirection of the log.
struct ScopedLogFlags {
  ~ScopedLogFlags() {
    fLB::FLAGS_logtostderr = to_stderr;
    fLI::FLAGS_stderrthreshold = threshold;
  }
  const bool to_stderr = fLB::FLAGS_logtostderr;
  const int32_t threshold = fLI::FLAGS_stderrthreshold;
};

struct TrainConfig {
  // A node is part of the loss if its name contains one of these.
  std::vector<std::string> loss_names{"loss_fct", "_loss_fn", "SigmoidCrossEntropy"};
  // This is only stored. Without float16 training kernels, upstream too computes in float32 at every level.
  MSOptimizationLevel level = kMSKO0;
  bool inference_only = false;  // The graph has no loss and no optimizer, and is built only to get a tuned plan.
};

}  // namespace bridge

// The settings of a `Context`, a `Device` and a `TrainConfig`: what a build makes of them, and the C functions that
// store and return them. Strings and arrays are returned as copies for the caller to free.
#include "api/handles.h"

using namespace bridge;

namespace {

// These three access a field of the object behind a handle. A null handle, or a null text, changes nothing.
template <class Settings, class Field, class Value>
void Set(void *handle, Field Settings::*field, Value value) {
  if constexpr (std::is_pointer_v<Value>) {
    if (!value) return;
  }
  StatusOf([&] { Deref<Settings>(handle).*field = value; });
}

template <class Settings, class Field>
Field Get(void *handle, Field Settings::*field, Field fallback = {}) {
  return handle ? Deref<Settings>(handle).*field : fallback;
}

const char *GetText(MSDeviceInfoHandle device, std::string Device::*field) {
  return ValueOr<const char *>(nullptr, [&] { return MallocString(Deref<Device>(device).*field); });
}

bool IsNpu(MSDeviceInfoHandle device) { return MSDeviceInfoGetDeviceType(device) == kMSDeviceTypeKirinNPU; }

}  // namespace

int Context::ThreadCount() const {
  constexpr int kMaxThreads = 64;
  Require(threads >= 0 && threads <= kMaxThreads, kMSStatusLiteParamInvalid, "the thread count must be from 0 to 64");
  return std::max(threads, 1);
}

bool Context::IsTuningEnabled() const {
  const char *setting = getenv("MSLITE_TUNE");
  return tune && !(setting && strcmp(setting, "0") == 0);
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

MSContextHandle MSContextCreate() { return new (std::nothrow) Context; }
void MSContextDestroy(MSContextHandle *context) { Destroy<Context>(context); }
void MSContextSetThreadNum(MSContextHandle context, int32_t threads) { Set(context, &Context::threads, threads); }
int32_t MSContextGetThreadNum(MSContextHandle context) { return Get(context, &Context::threads); }
void MSContextSetEnableParallel(MSContextHandle context, bool enable) { Set(context, &Context::parallel, enable); }
bool MSContextGetEnableParallel(MSContextHandle context) { return Get(context, &Context::parallel); }
void MSBridgeSetTuning(MSContextHandle context, bool tune) { Set(context, &Context::tune, tune); }
void MSBridgeTuneInference(MSContextHandle context) { Set(context, &Context::tunes_inference, true); }
int MSContextGetThreadAffinityMode(MSContextHandle context) { return Get(context, &Context::affinity, -1); }

void MSContextSetThreadAffinityMode(MSContextHandle context, int mode) {
  Set(context, &Context::affinity, mode >= kNoAffinity && mode <= kLittleCoresFirst ? mode : kNoAffinity);
}

void MSContextSetThreadAffinityCoreList(MSContextHandle context, const int32_t *cores, size_t count) {
  if (cores) StatusOf([&] { Deref<Context>(context).cores.assign(cores, cores + count); });
}

const int32_t *MSContextGetThreadAffinityCoreList(MSContextHandle context, size_t *count) {
  return ValueOr<const int32_t *>(nullptr, [&] {
    const std::vector<int32_t> &cores = Deref<Context>(context).cores;
    Deref<size_t>(count) = cores.size();
    return MallocCopy(cores.data(), cores.size());
  });
}

// The context takes ownership of the device.
void MSContextAddDeviceInfo(MSContextHandle context, MSDeviceInfoHandle device) {
  StatusOf([&] { Deref<Context>(context).devices.emplace_back(&Deref<Device>(device)); });
}

void MSBridgeLendConstant(MSContextHandle context, const char *name, void *data, size_t size) {
  if (!name || !data) return;
  StatusOf([&] { Deref<Context>(context).borrowed[name] = {{static_cast<const char *>(data), size}, nullptr}; });
}

MSStatus MSBridgeShareConstant(MSContextHandle context, const char *name, MSModelHandle model) {
  return StatusOf([&] {
    Require(name, kMSStatusLiteNullptr, "the name is null");
    const TrainSession &session = TrainSessionOf(model);
    const Graph &graph = session.graph();
    const auto has_name = [name = std::string_view(name)](const TensorSpec &tensor) { return tensor.name == name; };
    const auto spec = std::find_if(graph.tensors.begin(), graph.tensors.end(), has_name);
    Require(spec != graph.tensors.end() && spec->constant() && !spec->borrowed &&
                session.values()[spec - graph.tensors.begin()].data == spec->data.data(),
            kMSStatusLiteParamInvalid, "the model has no such constant that it uses as it is stored");
    Deref<Context>(context).borrowed[name] = {spec->data,
                                              spec->shared_owner ? spec->shared_owner : graph.bytes.owner()};
  });
}

void MSBridgeListComposite(MSContextHandle context, const MSBridgeComposite *composite) {
  if (!composite) return;
  const auto copy = [](const auto &names) {
    std::vector<std::string> copies;
    for (const char *name : names) copies.push_back(name ? name : "");
    return copies;
  };
  StatusOf([&] {
    Deref<Context>(context).composites.push_back(
        {composite->kind, composite->is_dense, composite->cell, copy(composite->operands), copy(composite->results),
         copy(composite->result_gradients), copy(composite->operand_gradients), composite->batch_axis});
  });
}

MSDeviceInfoHandle MSDeviceInfoCreate(MSDeviceType type) {
  return type <= kMSDeviceTypeKirinNPU ? new (std::nothrow) Device{type} : nullptr;
}

void MSDeviceInfoDestroy(MSDeviceInfoHandle *info) { Destroy<Device>(info); }
MSDeviceType MSDeviceInfoGetDeviceType(MSDeviceInfoHandle info) {
  return Get(info, &Device::type, kMSDeviceTypeInvalid);
}
void MSDeviceInfoSetProvider(MSDeviceInfoHandle info, const char *name) { Set(info, &Device::provider, name); }
const char *MSDeviceInfoGetProvider(MSDeviceInfoHandle info) { return GetText(info, &Device::provider); }
void MSDeviceInfoSetProviderDevice(MSDeviceInfoHandle info, const char *name) {
  Set(info, &Device::provider_device, name);
}
const char *MSDeviceInfoGetProviderDevice(MSDeviceInfoHandle info) { return GetText(info, &Device::provider_device); }
void MSDeviceInfoSetEnableFP16(MSDeviceInfoHandle info, bool enable) { Set(info, &Device::float16, enable); }
bool MSDeviceInfoGetEnableFP16(MSDeviceInfoHandle info) { return !IsNpu(info) && Get(info, &Device::float16); }
void MSDeviceInfoSetFrequency(MSDeviceInfoHandle info, int frequency) { Set(info, &Device::frequency, frequency); }
int MSDeviceInfoGetFrequency(MSDeviceInfoHandle info) { return IsNpu(info) ? Get(info, &Device::frequency) : -1; }

MSTrainCfgHandle MSTrainCfgCreate() {
  return ValueOr<MSTrainCfgHandle>(nullptr, [] { return new TrainConfig; });
}

void MSTrainCfgDestroy(MSTrainCfgHandle *config) { Destroy<TrainConfig>(config); }
MSOptimizationLevel MSTrainCfgGetOptimizationLevel(MSTrainCfgHandle config) { return Get(config, &TrainConfig::level); }

void MSTrainCfgSetOptimizationLevel(MSTrainCfgHandle config, MSOptimizationLevel level) {
  Set(config, &TrainConfig::level, level);
}

char **MSTrainCfgGetLossName(MSTrainCfgHandle config, size_t *count) {
  return ValueOr<char **>(nullptr, [&] {
    std::vector<char *> copies;
    Deref<size_t>(count) = Deref<TrainConfig>(config).loss_names.size();
    for (const std::string &name : Deref<TrainConfig>(config).loss_names) copies.push_back(MallocString(name));
    return MallocCopy(copies.data(), copies.size());
  });
}

void MSTrainCfgSetLossName(MSTrainCfgHandle config, const char **names, size_t count) {
  if (names) StatusOf([&] { Deref<TrainConfig>(config).loss_names = StringsOf(names, count); });
}

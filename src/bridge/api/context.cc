// The C functions of upstream's context_c.h. They only store and return the settings of a `Context` or a `Device`,
// which take effect when a model is built. Strings and arrays are returned as copies for the caller to free.
#include "api/failure.h"
#include "api/settings.h"
#include "session/buffer.h"

using namespace bridge;

MSContextHandle MSContextCreate() { return new (std::nothrow) Context; }

void MSContextDestroy(MSContextHandle *context) { Destroy<Context>(context); }

void MSContextSetThreadNum(MSContextHandle context, int32_t threads) {
  StatusOf([&] { Deref<Context>(context).threads = threads; });
}

int32_t MSContextGetThreadNum(MSContextHandle context) {
  return ValueOr(0, [&] { return Deref<Context>(context).threads; });
}

void MSContextSetThreadAffinityMode(MSContextHandle context, int mode) {
  const bool is_valid = mode >= kNoAffinity && mode <= kLittleCoresFirst;
  StatusOf([&] { Deref<Context>(context).affinity = is_valid ? mode : kNoAffinity; });
}

int MSContextGetThreadAffinityMode(MSContextHandle context) {
  return ValueOr(-1, [&] { return Deref<Context>(context).affinity; });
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

void MSContextSetEnableParallel(MSContextHandle context, bool enable) {
  StatusOf([&] { Deref<Context>(context).parallel = enable; });
}

bool MSContextGetEnableParallel(MSContextHandle context) {
  return ValueOr(false, [&] { return Deref<Context>(context).parallel; });
}

// The context takes ownership of the device.
void MSContextAddDeviceInfo(MSContextHandle context, MSDeviceInfoHandle device) {
  StatusOf([&] { Deref<Context>(context).devices.emplace_back(&Deref<Device>(device)); });
}

MSDeviceInfoHandle MSDeviceInfoCreate(MSDeviceType type) {
  return type <= kMSDeviceTypeKirinNPU ? new (std::nothrow) Device{type} : nullptr;
}

void MSDeviceInfoDestroy(MSDeviceInfoHandle *device) { Destroy<Device>(device); }

MSDeviceType MSDeviceInfoGetDeviceType(MSDeviceInfoHandle device) {
  return ValueOr(kMSDeviceTypeInvalid, [&] { return Deref<Device>(device).type; });
}

void MSDeviceInfoSetProvider(MSDeviceInfoHandle device, const char *provider) {
  if (provider) StatusOf([&] { Deref<Device>(device).provider = provider; });
}

const char *MSDeviceInfoGetProvider(MSDeviceInfoHandle device) {
  return ValueOr<const char *>(nullptr, [&] { return MallocString(Deref<Device>(device).provider); });
}

void MSDeviceInfoSetProviderDevice(MSDeviceInfoHandle device, const char *name) {
  if (name) StatusOf([&] { Deref<Device>(device).provider_device = name; });
}

const char *MSDeviceInfoGetProviderDevice(MSDeviceInfoHandle device) {
  return ValueOr<const char *>(nullptr, [&] { return MallocString(Deref<Device>(device).provider_device); });
}

void MSDeviceInfoSetEnableFP16(MSDeviceInfoHandle device, bool enable) {
  StatusOf([&] {
    Device &settings = Deref<Device>(device);
    settings.float16 = enable && settings.type != kMSDeviceTypeKirinNPU;
  });
}

bool MSDeviceInfoGetEnableFP16(MSDeviceInfoHandle device) {
  return ValueOr(false, [&] { return Deref<Device>(device).float16; });
}

void MSDeviceInfoSetFrequency(MSDeviceInfoHandle device, int frequency) {
  StatusOf([&] { Deref<Device>(device).frequency = frequency; });
}

int MSDeviceInfoGetFrequency(MSDeviceInfoHandle device) {
  constexpr int kNoFrequency = -1;
  return ValueOr(kNoFrequency, [&] {
    const Device &settings = Deref<Device>(device);
    return settings.type == kMSDeviceTypeKirinNPU ? settings.frequency : kNoFrequency;
  });
}

// The signatures of upstream's context_c.h.

typedef void *MSContextHandle;
typedef void *MSDeviceInfoHandle;

MSContextHandle MSContextCreate(void);
void MSContextDestroy(MSContextHandle *context);
void MSContextSetThreadNum(MSContextHandle context, int32_t threads);
int32_t MSContextGetThreadNum(MSContextHandle context);
void MSContextSetThreadAffinityMode(MSContextHandle context, int mode);
int MSContextGetThreadAffinityMode(MSContextHandle context);
void MSContextSetThreadAffinityCoreList(MSContextHandle context, const int32_t *cores, size_t count);
// The caller frees the result.
const int32_t *MSContextGetThreadAffinityCoreList(MSContextHandle context, size_t *count);
void MSContextSetEnableParallel(MSContextHandle context, bool enable);
bool MSContextGetEnableParallel(MSContextHandle context);
// The context owns the device from here on.
void MSContextAddDeviceInfo(MSContextHandle context, MSDeviceInfoHandle device);

MSDeviceInfoHandle MSDeviceInfoCreate(MSDeviceType type);
void MSDeviceInfoDestroy(MSDeviceInfoHandle *device);
MSDeviceType MSDeviceInfoGetDeviceType(MSDeviceInfoHandle device);
void MSDeviceInfoSetProvider(MSDeviceInfoHandle device, const char *provider);
void MSDeviceInfoSetProviderDevice(MSDeviceInfoHandle device, const char *name);
// The caller frees the results of these two.
const char *MSDeviceInfoGetProvider(MSDeviceInfoHandle device);
const char *MSDeviceInfoGetProviderDevice(MSDeviceInfoHandle device);
void MSDeviceInfoSetEnableFP16(MSDeviceInfoHandle device, bool enable);
bool MSDeviceInfoGetEnableFP16(MSDeviceInfoHandle device);
void MSDeviceInfoSetFrequency(MSDeviceInfoHandle device, int frequency);
int MSDeviceInfoGetFrequency(MSDeviceInfoHandle device);

// What the binding calls beside MindSpore Lite.

// The C library. A floating-point environment is smaller than 64 bytes on every platform.
void *malloc(size_t size);
void free(void *memory);
int fegetenv(void *environment);
int fesetenv(const void *environment);

// glog 0.4, in the namespace that MindSpore gives it. A sink is a C++ object with these virtual functions.
typedef struct {
  void (*destroy)(void *sink);
  void (*destroy_and_free)(void *sink);
  void (*send)(void *sink, int severity, const char *path, const char *file, int line, const void *time,
               const char *text, size_t size);
  void (*wait_till_sent)(void *sink);
} LogSinkMethods;
void _ZN17mindspore_private10AddLogSinkEPNS_7LogSinkE(void *sink);
void _ZN17mindspore_private13RemoveLogSinkEPNS_7LogSinkE(void *sink);
void _ZN17mindspore_private17SetLogDestinationEiPKc(int severity, const char *file);
extern bool _ZN3fLB17FLAGS_logtostderrE;
extern int32_t _ZN3fLI21FLAGS_stderrthresholdE;
extern int32_t _ZN3fLI17FLAGS_minloglevelE;

// Built as a library of its own, with no dependency on the wheel.
#include "api/c_api.h"

const char *MSBridgeMissingInstructions() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2"), fma = __builtin_cpu_supports("fma");
  if (!avx2) return fma ? "AVX2" : "AVX2 and FMA";
  if (!fma) return "FMA";
#endif
  return "";
}

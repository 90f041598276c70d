// Tells whether this CPU can run the wheel's libraries. Loading them on a CPU that cannot would end the process, so
// this is part of libmslite_probe.so, which does not depend on them and is loaded first.
#include "api/c_api.h"

const char *MSBridgeMissingInstructions() {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2");
  const bool has_fma = __builtin_cpu_supports("fma");
  if (!has_avx2 && !has_fma) return "AVX2 and FMA";
  if (!has_avx2) return "AVX2";
  if (!has_fma) return "FMA";
#endif
  return "";
}

// The one place where the bridge asks the CPU for its features.
#include "tuned/simd/cpu.h"

#include <cstdlib>
#include <string_view>

#if !defined(__x86_64__)
#include <sys/auxv.h>
#endif

namespace bridge {
namespace {

CpuFeatures DetectFeatures() {
  CpuFeatures features{};
#if defined(__x86_64__)
  __builtin_cpu_init();
  const char *setting = getenv("MSLITE_AVX512");
  const bool disabled = setting && setting == std::string_view("0");
  features.avx512 = !disabled && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw");
  features.fast_integer_matmul = !features.avx512 || __builtin_cpu_supports("avx512vnni");
  features.fast_integer_add = features.avx512 && __builtin_cpu_is("amd");
#else
  features.fast_integer_matmul = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return features;
}

}  // namespace

const CpuFeatures kCpu = DetectFeatures();

}  // namespace bridge

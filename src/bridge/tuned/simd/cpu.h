// What this CPU can do beyond the baseline that the bridge is built for. It is asked once, as the library loads.
#pragma once

#include <cstddef>

namespace bridge {

// The floats in the widest vector of any CPU. Arrays that kernels access in whole vectors are padded to a multiple.
constexpr size_t kMaxLanes = 16;
// The floats in a cache line. Row strides often get one line extra, which keeps rows out of each other's cache sets.
constexpr size_t kLineFloats = 16;

struct CpuFeatures {
  bool avx512;               // It has AVX-512 F, DQ and BW, and MSLITE_AVX512 is not 0.
  bool fast_integer_matmul;  // It multiplies integers faster than floats: by AVX2, AVX-512 VNNI or Arm's dot product.
  bool fast_integer_add;     // It adds integer vectors faster than it multiplies them, as AMD's with AVX-512 do.
};

extern const CpuFeatures kCpu;

}  // namespace bridge

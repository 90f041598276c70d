// Conversions between float and the bits of an IEEE half-precision number, by the CPU's own instructions. The library's
// conversion truncates, and is wrong below 2^-14.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include <cstdint>

namespace bridge {

#if defined(__x86_64__)
// Every CPU with AVX2 has F16C.
[[gnu::target("f16c")]] inline uint16_t ToHalf(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
[[gnu::target("f16c")]] inline float FromHalf(uint16_t half) { return _cvtsh_ss(half); }
#else
inline uint16_t ToHalf(float value) { return vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value)))[0]; }
inline float FromHalf(uint16_t half) { return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half)))[0]; }
#endif

}  // namespace bridge

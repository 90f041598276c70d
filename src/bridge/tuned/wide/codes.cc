#include "tuned/wide/vector.h"

namespace bridge::BRIDGE_LANES {
namespace {

BRIDGE_INLINE Vector Widened(const int8_t *codes) {
#if defined(__AVX512F__)
  const __m512i whole = _mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(reinterpret_cast<const __m128i *>(codes)));
#elif defined(__x86_64__)
  const __m256i whole = _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(codes)));
#else
  const int32x4_t whole = vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(codes))));
#endif
  return __builtin_convertvector(Integers(whole), Vector);
}

}  // namespace

void Decode(const Decoding &given) {
  const Decoding with = given;
  for (size_t row = 0; row < with.rows; ++row) {
    const int8_t *codes = with.codes + row * with.source_step;
    float *y = with.target + row * with.target_step;
    const Vector own = All(with.by_row ? with.scales[row] : 0);
    for (size_t at = 0; at < with.columns; at += kWidth) {
      if (at % 64 == 0) __builtin_prefetch(codes + 4 * with.source_step + at);
      const Vector real = Widened(codes + at) * (with.by_row ? own : Get(with.scales + at));
      at + kWidth <= with.columns ? Put(y + at, real) : Put(y + at, real, with.columns - at);
    }
  }
}

}  // namespace bridge::BRIDGE_LANES

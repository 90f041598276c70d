#include "tuned/simd/vector.h"

namespace bridge::BRIDGE_LANES {

void Decode(const Decoding &given) {
  const Decoding with = given;
  for (size_t row = 0; row < with.rows; ++row) {
    const int8_t *codes = with.codes + row * with.source_step;
    float *y = with.target + row * with.target_step;
    const Vector own = All(with.by_row ? with.scales[row] : 0);
    for (size_t at = 0; at < with.columns; at += kWidth) {
      if (at % 64 == 0) __builtin_prefetch(codes + 4 * with.source_step + at);
      const Vector real =
          __builtin_convertvector(Widened(codes + at), Vector) * (with.by_row ? own : Get(with.scales + at));
      at + kWidth <= with.columns ? Put(y + at, real) : Put(y + at, real, with.columns - at);
    }
  }
}

}  // namespace bridge::BRIDGE_LANES

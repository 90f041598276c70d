/* Fourier transforms of any length. A complex number is two floats.
   `cosines` has cos(2 pi k / (4 * quarter)) for k from 0 to `quarter`, and the length divides 4 * quarter. */
typedef struct {
  float re, im;
} fft_number;

/* exp(-2 pi i k / (4 * quarter)), for k below 4 * quarter. */
static inline fft_number fft_phase(const float *cosines, int32_t quarter, int32_t k) {
  const float sign = k < 2 * quarter ? 1.0f : -1.0f;
  const int32_t rest = k < 2 * quarter ? k : k - 2 * quarter;
  fft_number w;
  w.re = rest <= quarter ? sign * cosines[rest] : -sign * cosines[2 * quarter - rest];
  w.im = -sign * cosines[rest <= quarter ? quarter - rest : rest - quarter];
  return w;
}

/* Transforms the n numbers in x by Stockham's algorithm, with a pass for each prime factor of n.
   The passes go back and forth between x and y. Returns the one that has the result. */
static float *fft(float *x, float *y, int32_t n, const float *cosines, int32_t quarter) {
  const int32_t unit = 4 * quarter / n;
  for (int32_t run = 1, radix = 2; run < n; run *= radix) {
    while (n / run % radix) {
      radix++;
    }
    const int32_t part = n / radix;
    for (int32_t start = 0; start < part; start += run) {
      const float *in = x + 2 * start;
      float *out = y + 2 * radix * start;
      if (radix == 2) {
        const fft_number w = fft_phase(cosines, quarter, start * unit);
        for (int32_t i = 0; i < 2 * run; i += 2) {
          const fft_number a = {in[i], in[i + 1]}, b = {in[n + i], in[n + i + 1]};
          out[i] = a.re + b.re;
          out[i + 1] = a.im + b.im;
          out[2 * run + i] = (a.re - b.re) * w.re - (a.im - b.im) * w.im;
          out[2 * run + i + 1] = (a.re - b.re) * w.im + (a.im - b.im) * w.re;
        }
        continue;
      }
      for (int32_t r = 0; r < radix; r++, out += 2 * run) {
        for (int32_t t = 0, k = r * start; t < radix; t++, k = (k + r * part) % n) {
          const fft_number w = fft_phase(cosines, quarter, k * unit);
          for (int32_t i = 0; i < 2 * run; i += 2) {
            const fft_number a = {in[2 * part * t + i], in[2 * part * t + i + 1]};
            out[i] = (t ? out[i] : 0.0f) + a.re * w.re - a.im * w.im;
            out[i + 1] = (t ? out[i + 1] : 0.0f) + a.re * w.im + a.im * w.re;
          }
        }
      }
    }
    float *const result = y;
    y = x;
    x = result;
  }
  return x;
}

/* Bin k of a real frame, from the transform z. A frame of even length was transformed as half as many complex
   numbers, whose real parts are its even samples. */
static inline fft_number fft_bin(const float *z, int32_t length, int32_t k, const float *cosines, int32_t quarter) {
  if (length % 2) {
    const fft_number bin = {z[2 * k], z[2 * k + 1]};
    return bin;
  }
  const float *a = z + (2 * k < length ? 2 * k : 0), *b = z + (k ? length - 2 * k : 0);
  const fft_number even = {a[0] + b[0], a[1] - b[1]}, odd = {a[1] + b[1], b[0] - a[0]};
  const fft_number w = fft_phase(cosines, quarter, k * (4 * quarter / length));
  const fft_number bin = {0.5f * (even.re + odd.re * w.re - odd.im * w.im),
                          0.5f * (even.im + odd.re * w.im + odd.im * w.re)};
  return bin;
}

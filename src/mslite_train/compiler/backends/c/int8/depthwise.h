/* A convolution with one filter for each channel, four channels at a time.

   For each four channels, each tap has two words of weights. The halves of the first word are for the channels 0 and 2,
   and those of the second for 1 and 3. */

/* Adds one tap to the sums of `count` channels. With DSP instructions, those of odd channels are scaled by 256. */
KERNEL void depthwise_tap(int32_t sums[4], const int8_t *x, struct two_words weights, int32_t count) {
#if USES_DSP
  const uint32_t word = load_bytes(x, count);
  const int32_t even = even_bytes(word), odd = odd_bytes_times_256(word);
  sums[0] = __smlabb(even, weights.first, sums[0]);
  sums[2] = __smlatt(even, weights.first, sums[2]);
  sums[1] = __smlabb(odd, weights.second, sums[1]);
  sums[3] = __smlatt(odd, weights.second, sums[3]);
#else
  UNROLLED
  for (int32_t i = 0; i < count; i++) {
    sums[i] += x[i] * (int16_t)((i % 2 ? weights.second : weights.first) >> i / 2 * 16);
  }
#endif
}

KERNEL void depthwise_row(const struct layer *layer, int32_t sums[4], const int8_t *x, const int32_t **weights,
                          int32_t tap_step, int32_t count) {
  UNROLLED
  for (int32_t j = 0; j < layer->columns.taps; j++) {
    depthwise_tap(sums, x + j * tap_step, read_two_words(weights), count);
  }
}

/* A pixel's next channels: where they are in the window's first tap, and what else belongs to them. */
struct depthwise_cursor {
  const int8_t *x;
  const int32_t *weights, *table;
  int8_t *y;
};

/* The steps are the bytes from one row of taps to the next, and from one tap to the next. */
KERNEL void depthwise_channels(const struct layer *layer, struct depthwise_cursor *next, int32_t row_step,
                               int32_t tap_step, int32_t count) {
  int32_t sums[4] = {0, 0, 0, 0};
  HIDE(next->x);
  if (layer->rows.taps * layer->columns.taps <= 9) { /* A larger window would take much code for little gain. */
    UNROLLED
    for (int32_t i = 0; i < layer->rows.taps; i++) {
      depthwise_row(layer, sums, next->x + i * row_step, &next->weights, tap_step, count);
    }
  } else {
    for (int32_t i = 0; i < layer->rows.taps; i++) {
      const int8_t *row = next->x + i * row_step;
      HIDE(row);
      depthwise_row(layer, sums, row, &next->weights, tap_step, count);
    }
  }
  UNROLLED
  for (int32_t i = 0; i < count; i++) {
    next->y[i] = requantize(layer, USES_DSP && i % 2 ? sums[i] >> 8 : sums[i], read_channel(&next->table));
  }
  next->x += count;
  next->y += count;
}

KERNEL void depthwise_pixel(const struct layer *layer, struct depthwise_cursor next, int32_t row_step,
                            int32_t tap_step) {
  const int8_t *const end = next.y + layer->channels / 4 * 4;
  while (next.y != end) {
    depthwise_channels(layer, &next, row_step, tap_step, 4);
  }
  if (layer->channels % 4) {
    depthwise_channels(layer, &next, row_step, tap_step, layer->channels % 4);
  }
}

/* It reads a window in place, or from a copy in the scratch memory if that meets padding. */
KERNEL void depthwise(const struct layer *layer, const int8_t *x, const int32_t *weights, const int32_t *table,
                      int8_t *scratch, int8_t *y) {
  const struct axis rows = layer->rows, columns = layer->columns;
  const int32_t channels = layer->channels;
  for (int32_t row = 0; row < rows.outputs; row++) {
    for (int32_t column = 0; column < columns.outputs; column++, y += channels) {
      const int32_t top = row * rows.stride - rows.padding, left = column * columns.stride - columns.padding;
      struct depthwise_cursor first = {scratch, weights, table, y};
      if (is_inside(rows, top) && is_inside(columns, left)) {
        first.x = x + (top * columns.inputs + left) * channels;
        depthwise_pixel(layer, first, rows.dilation * columns.inputs * channels, columns.dilation * channels);
      } else {
        copy_window(layer, scratch, x, top, left, channels);
        depthwise_pixel(layer, first, columns.taps * channels, channels);
      }
    }
  }
}

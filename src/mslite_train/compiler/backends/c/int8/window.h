/* Copies the inputs under a window into one piece: by taps, with zero points where it meets padding. */

/* Copies `count` bytes, up to a block of words. With `is_fill`, it writes the input's zero point instead. */
KERNEL void copy_block(const struct layer *layer, int8_t *to, const int8_t *from, int32_t count, int is_fill) {
  const int32_t words = USES_DSP ? count / 4 : 0;
#if USES_DSP
  const uint32_t zeros = (uint8_t)layer->input_zero * UINT32_C(0x01010101);
  UNROLLED
  for (int32_t i = 0; i < words; i++) {
    *(unaligned_word *)(to + 4 * i) = is_fill ? zeros : load_bytes(from + 4 * i, 4);
  }
#endif
  UNROLLED
  for (int32_t i = 4 * words; i < count; i++) {
    to[i] = is_fill ? (int8_t)layer->input_zero : from[i];
  }
}

KERNEL void copy_bytes(const struct layer *layer, int8_t *to, const int8_t *from, int32_t count, int is_fill) {
  const int32_t block_bytes = USES_DSP ? 4 * BLOCK : BLOCK;
  for (int32_t block = 0; block < count / block_bytes; block++) {
    HIDE(to);
    HIDE(from);
    copy_block(layer, to, from, block_bytes, is_fill);
    to += block_bytes;
    from += is_fill ? 0 : block_bytes;
  }
  copy_block(layer, to, from, count % block_bytes, is_fill);
}

/* Takes `channels` of each pixel, from the one that `x` points to in the image's first pixel. */
KERNEL void copy_window(const struct layer *layer, int8_t *to, const int8_t *x, int32_t top, int32_t left,
                        int32_t channels) {
  const struct axis rows = layer->rows, columns = layer->columns;
  for (int32_t i = 0; i < rows.taps; i++) {
    for (int32_t j = 0; j < columns.taps; j++, to += channels) {
      const int32_t row = top + i * rows.dilation, column = left + j * columns.dilation;
      if (meets_input(rows, row) && meets_input(columns, column)) {
        copy_bytes(layer, to, x + (row * columns.inputs + column) * layer->channels, channels, 0);
      } else {
        copy_bytes(layer, to, x, channels, 1);
      }
    }
  }
}

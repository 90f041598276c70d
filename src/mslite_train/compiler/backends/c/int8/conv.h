/* A convolution, two output pixels at a time. It gathers the inputs under their windows, and multiplies those by one
   pair of filters after another, so that the four sums stay in registers.

   The scratch memory has the tile: both windows, interleaved as the inner loop reads them. For each four inputs, that
   is the first pair of each window, and then the second pair of each. A window that does not lie in the image as one
   piece is first copied behind the tile. */

enum { TILE_QUAD_BYTES = USES_DSP ? 16 : 8, TILE_PAIR_BYTES = TILE_QUAD_BYTES / 4 };

#if USES_DSP
typedef int32_t tile_unit;

KERNEL void store_pair(int8_t *tile, input_pair x) { *(aligned_word *)(void *)tile = x; }

KERNEL void read_both_pixels(input_pair pixels[2], const tile_unit **tile) {
  const struct two_words words = read_two_words(tile);
  pixels[0] = words.first;
  pixels[1] = words.second;
}
#else
typedef int8_t tile_unit;

KERNEL void store_pair(int8_t *tile, input_pair x) {
  tile[0] = (int8_t)x.lower;
  tile[1] = (int8_t)x.upper;
}

KERNEL void read_both_pixels(input_pair pixels[2], const tile_unit **tile) {
  pixels[0].lower = (*tile)[0];
  pixels[0].upper = (*tile)[1];
  pixels[1].lower = (*tile)[2];
  pixels[1].upper = (*tile)[3];
  *tile += 4;
}
#endif

/* Returns the inputs under an output pixel's window, which it copies to `window` unless they are one pixel. `x` points
   to the first channel of the group. */
KERNEL const int8_t *gather_window(const struct layer *layer, const int8_t *x, uint32_t pixel, int8_t *window) {
  const struct axis rows = layer->rows, columns = layer->columns;
  const int32_t channels = layer->channels / layer->groups;
  const int32_t top = (int32_t)(pixel / (uint32_t)columns.outputs) * rows.stride - rows.padding;
  const int32_t left = (int32_t)(pixel % (uint32_t)columns.outputs) * columns.stride - columns.padding;
  if (rows.taps * columns.taps == 1 && !has_padding(rows) && !has_padding(columns)) {
    const int is_in_order = rows.outputs == rows.inputs && columns.outputs == columns.inputs;
    return x + (is_in_order ? (int32_t)pixel : top * columns.inputs + left) * layer->channels;
  }
  if (layer->groups > 1 || columns.dilation > 1 || !is_inside(columns, left)) {
    copy_window(layer, window, x, top, left, channels);
    return window;
  }
  const int32_t row_bytes = columns.taps * channels; /* The taps of a row lie together. */
  for (int32_t i = 0; i < rows.taps; i++) {
    const int32_t row = top + i * rows.dilation;
    if (meets_input(rows, row)) {
      copy_bytes(layer, window + i * row_bytes, x + (row * columns.inputs + left) * channels, row_bytes, 0);
    } else {
      copy_bytes(layer, window + i * row_bytes, x, row_bytes, 1);
    }
  }
  return window;
}

KERNEL void put_quad(int8_t *tile, const int8_t *window, int32_t count) {
  input_pair pairs[2];
  load_pairs(pairs, window, count);
  store_pair(tile, pairs[0]);
  store_pair(tile + 2 * TILE_PAIR_BYTES, pairs[1]);
}

/* Puts `count` inputs, up to a block of quads, into the tile. */
KERNEL void put_block(int8_t *tile, const int8_t *window, int32_t count) {
  HIDE(tile);
  HIDE(window);
  UNROLLED
  for (int32_t quad = 0; quad < count / 4; quad++) {
    put_quad(tile + quad * TILE_QUAD_BYTES, window + quad * 4, 4);
  }
  if (count % 4) {
    put_quad(tile + count / 4 * TILE_QUAD_BYTES, window + count / 4 * 4, count % 4);
  }
}

KERNEL void put_window(int8_t *tile, const int8_t *window, int32_t depth) {
  for (int32_t block = 0; block < depth / (4 * BLOCK); block++, tile += BLOCK * TILE_QUAD_BYTES, window += 4 * BLOCK) {
    put_block(tile, window, 4 * BLOCK);
  }
  put_block(tile, window, depth % (4 * BLOCK));
}

/* What the inner loop reads next. */
struct cursor {
  const tile_unit *tile;
  const int32_t *weights;
};

KERNEL void multiply_word(const struct layer *layer, struct pair_sums sums[2], struct cursor *next, int32_t weights) {
  input_pair pixels[2];
  read_both_pixels(pixels, &next->tile);
  multiply_pair(layer, &sums[0], pixels[0], weights);
  multiply_pair(layer, &sums[1], pixels[1], weights);
}

KERNEL void multiply_block(const struct layer *layer, struct pair_sums sums[2], struct cursor *next, int32_t quads) {
  UNROLLED
  for (int32_t quad = 0; quad < quads; quad++) {
    const struct two_words words = read_two_words(&next->weights);
    multiply_word(layer, sums, next, words.first);
    multiply_word(layer, sums, next, words.second);
  }
}

/* `totals` is indexed by the pixel and the filter. */
KERNEL void multiply_run(const struct layer *layer, int32_t totals[2][2], struct cursor *next, int32_t quads) {
  struct pair_sums sums[2] = {{0, 0}, {0, 0}};
  multiply_block(layer, sums, next, quads % BLOCK);
  for (int32_t block = 0; block < quads / BLOCK; block++) {
    multiply_block(layer, sums, next, BLOCK);
  }
  add_run(layer, totals[0], sums[0]);
  add_run(layer, totals[1], sums[1]);
}

/* Writes one group's channels of the tile's first pixel, and of its second one if that exists. */
KERNEL void multiply_tile(const struct layer *layer, const int8_t *tile, int32_t quads, const int32_t *weights,
                          const int32_t *table, int8_t *y, int has_second_pixel) {
  const int32_t filters = layer->filters / layer->groups, run = RUN / 4;
  struct cursor next = {0, weights};
  for (int32_t filter = 0; filter < filters; filter += 2) {
    int32_t totals[2][2] = {{0, 0}, {0, 0}};
    next.tile = (const tile_unit *)(const void *)tile;
    for (int32_t i = 0; i < (quads - 1) / run; i++) {
      multiply_run(layer, totals, &next, run);
    }
    multiply_run(layer, totals, &next, (quads - 1) % run + 1);
    UNROLLED
    for (int32_t i = 0; i < 2; i++) {
      if (filters % 2 == 0 || filter + i < filters) {
        const struct channel channel = read_channel(&table);
        y[filter + i] = requantize(layer, totals[0][i], channel);
        if (has_second_pixel) {
          y[layer->filters + filter + i] = requantize(layer, totals[1][i], channel);
        }
      }
    }
  }
}

KERNEL void conv(const struct layer *layer, const int8_t *x, const int32_t *weights, const int32_t *table,
                 int8_t *scratch, int8_t *y) {
  const int32_t pixels = layer->rows.outputs * layer->columns.outputs;
  const int32_t channels = layer->channels / layer->groups, filters = layer->filters / layer->groups;
  const int32_t depth = layer->rows.taps * layer->columns.taps * channels, quads = (depth + 3) / 4;
  for (int32_t pixel = 0; pixel < pixels; pixel += 2) {
    const int has_second_pixel = pixels % 2 == 0 || pixel + 1 < pixels;
    for (int32_t group = 0; group < layer->groups; group++) {
      for (int32_t i = 0; i < 2; i++) { /* A lone last pixel fills both places. */
        const int8_t *window =
            gather_window(layer, x + group * channels, (uint32_t)(has_second_pixel ? pixel + i : pixel),
                          scratch + quads * TILE_QUAD_BYTES);
        put_window(scratch + i * TILE_PAIR_BYTES, window, depth);
      }
      multiply_tile(layer, scratch, quads, weights + group * ((filters + 1) / 2) * 2 * quads,
                    table + group * filters * CHANNEL_WORDS, y + pixel * layer->filters + group * filters,
                    has_second_pixel);
    }
  }
}

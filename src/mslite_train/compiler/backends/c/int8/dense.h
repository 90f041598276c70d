/* A dense layer for one sample. It reads its input in place, and so needs no scratch memory. */

/* Multiplies `count` inputs, up to a block of quads, by a pair of filters. */
KERNEL void dense_block(const struct layer *layer, struct pair_sums *sums, const int8_t **x, const int32_t **weights,
                        int32_t count) {
  HIDE(*x);
  UNROLLED
  for (int32_t k = 0; k < count; k += 4) {
    const struct two_words words = read_two_words(weights);
    input_pair pairs[2];
    load_pairs(pairs, *x + k, count % 4 == 0 || count - k > 4 ? 4 : count % 4);
    multiply_pair(layer, sums, pairs[0], words.first);
    multiply_pair(layer, sums, pairs[1], words.second);
  }
  *x += count;
}

KERNEL void dense_run(const struct layer *layer, int32_t totals[2], const int8_t **x, const int32_t **weights,
                      int32_t count) {
  struct pair_sums sums = {0, 0};
  for (int32_t block = 0; block < count / (4 * BLOCK); block++) {
    dense_block(layer, &sums, x, weights, 4 * BLOCK);
  }
  dense_block(layer, &sums, x, weights, count % (4 * BLOCK));
  add_run(layer, totals, sums);
}

/* If all units share one multiplier, the layer has that, and its table only the biases. */
KERNEL int8_t dense_output(const struct layer *layer, int32_t sum, const int32_t **table) {
  if (layer->shared_factor) {
    return rescale_output(layer, sum, *(*table)++, layer->shared_factor, layer->shared_shift);
  }
  return requantize(layer, sum, read_channel(table));
}

KERNEL void dense(const struct layer *layer, const int8_t *x, const int32_t *weights, const int32_t *table, int8_t *y) {
  const int32_t depth = layer->channels;
  for (int32_t filter = 0; filter < layer->filters; filter += 2) {
    int32_t totals[2] = {0, 0};
    const int8_t *next = x;
    for (int32_t run = 0; run < (depth - 1) / RUN; run++) {
      dense_run(layer, totals, &next, &weights, RUN);
    }
    dense_run(layer, totals, &next, &weights, (depth - 1) % RUN + 1);
    y[filter] = dense_output(layer, totals[0], &table);
    if (layer->filters % 2 == 0 || filter + 1 < layer->filters) {
      y[filter + 1] = dense_output(layer, totals[1], &table);
    }
  }
}

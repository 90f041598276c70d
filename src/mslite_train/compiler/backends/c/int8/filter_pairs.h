/* Dot products with two filters at once, for convolutions and dense layers.

   For each four inputs, a pair of filters has two words of weights. The halves of the first word are for the inputs 0
   and 2, and those of the second for 1 and 3. Filters are padded with zeros to an even count, and to a depth that is a
   multiple of four. */

/* Each half is 256 times the second filter's weight, plus the first filter's. So `both`, the sum of inputs times whole
   halves, needs no unpacking, and is 256 times the second filter's sum plus the first one's.

   With a weight of -128, such a half may not fit. Its layer has plain weights, a byte each, and `both` has only the
   second filter's part. */
struct pair_sums {
  int32_t first, both;
};

/* `both` cannot overflow in a run of this many inputs. */
enum { RUN = 480 };

/* Adds a run's sums to the totals of the two filters. */
KERNEL void add_run(const struct layer *layer, int32_t totals[2], struct pair_sums run) {
  totals[0] += run.first;
  totals[1] += (layer->has_plain_weights ? run.both : run.both - run.first) >> 8;
}

#if USES_DSP
typedef int32_t input_pair; /* Two inputs, as the halves of a word. */

KERNEL void multiply_pair(const struct layer *layer, struct pair_sums *sums, input_pair x, int32_t weights) {
  sums->both = __smlad(x, layer->has_plain_weights ? odd_bytes_times_256((uint32_t)weights) : weights, sums->both);
  sums->first = __smlad(x, even_bytes((uint32_t)weights), sums->first);
}

/* Splits `count` inputs, up to four, into those for the first word of weights and those for the second. */
KERNEL void load_pairs(input_pair pairs[2], const int8_t *x, int32_t count) {
  const uint32_t word = load_bytes(x, count);
  pairs[0] = even_bytes(word);
  pairs[1] = odd_bytes(word);
}
#else
typedef struct {
  int32_t lower, upper;
} input_pair;

KERNEL void multiply_one(const struct layer *layer, struct pair_sums *sums, int32_t x, int16_t half) {
  sums->both += x * (layer->has_plain_weights ? half & ~255 : half);
  sums->first += x * (int8_t)half;
}

KERNEL void multiply_pair(const struct layer *layer, struct pair_sums *sums, input_pair x, int32_t weights) {
  multiply_one(layer, sums, x.lower, (int16_t)weights);
  multiply_one(layer, sums, x.upper, (int16_t)(weights >> 16));
}

KERNEL void load_pairs(input_pair pairs[2], const int8_t *x, int32_t count) {
  pairs[0].lower = x[0];
  pairs[1].lower = count > 1 ? x[1] : 0;
  pairs[0].upper = count > 2 ? x[2] : 0;
  pairs[1].upper = count > 3 ? x[3] : 0;
}
#endif

/* What the int8 kernels share: the description of a layer, and the step from a sum to an output.

   Each layer calls its kernel with a constant description. The kernel is inlined there, so that the compiler knows
   every size, and drops the cases that the layer does not have. */

#if defined(__GNUC__) && __GNUC__ >= 8 && defined(__OPTIMIZE__)
#define UNROLLED _Pragma("GCC unroll 8")
#elif defined(__clang__) && defined(__OPTIMIZE__)
#define UNROLLED _Pragma("unroll 8")
#else
#define UNROLLED
#endif
enum { BLOCK = 8 }; /* A long loop runs in blocks of this many rounds, each of them unrolled. */

/* KERNEL marks a function that is inlined, and LAYER a layer's own, which keeps all registers to itself.

   HIDE adds no instruction, and makes the compiler forget what it knows of a pointer. GCC would else keep a copy for
   each offset, until it runs out of registers. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define KERNEL static inline __attribute__((always_inline, unused))
#define LAYER static __attribute__((noinline))
#define HIDE(variable) __asm__ volatile("" : "+r"(variable))
#else
#define KERNEL static inline
#define LAYER static
#define HIDE(variable) (void)0
#endif

/* Arm's DSP instructions, as on a Cortex-M4, M7 or M33, multiply the two halves of a word at once. */
#if defined(__ARM_FEATURE_SIMD32) && defined(__thumb2__) && defined(__ARMEL__) && defined(__GNUC__) && \
    (__GNUC__ >= 10 || defined(__clang__))
#define USES_DSP 1
#include <arm_acle.h>
typedef uint32_t __attribute__((may_alias, aligned(1))) unaligned_word;
typedef int32_t __attribute__((may_alias)) aligned_word;
#else
#define USES_DSP 0
#endif

struct two_words {
  int32_t first, second;
};

/* Returns the two words at `*next`, and advances that. One instruction does so, which GCC seldom finds by itself. */
KERNEL struct two_words read_two_words(const int32_t **next) {
  struct two_words words;
#if USES_DSP
  __asm__ volatile("ldrd %0, %1, [%2], #8" : "=r"(words.first), "=r"(words.second), "+r"(*next) : : "memory");
#else
  words.first = *(*next)++;
  words.second = *(*next)++;
#endif
  return words;
}

/* The geometry of a window along the rows or the columns of an image. */
struct axis {
  int32_t inputs, outputs, taps, stride, dilation, padding; /* The padding is that before the first input. */
};

/* Whether any window reaches past the inputs. */
KERNEL int has_padding(struct axis axis) {
  return axis.padding > 0 ||
         (axis.outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation - axis.padding >= axis.inputs;
}

KERNEL int meets_input(struct axis axis, int32_t position) {
  return !has_padding(axis) || (uint32_t)position < (uint32_t)axis.inputs;
}

/* Whether every tap meets an input, in the window that begins at `start`. */
KERNEL int is_inside(struct axis axis, int32_t start) {
  return !has_padding(axis) || (start >= 0 && start < axis.inputs - (axis.taps - 1) * axis.dilation);
}

/* Images are stored by rows, with the channels of a pixel together. */
struct layer {
  struct axis rows, columns;
  int32_t channels, filters, groups;
  int32_t input_zero, output_zero;     /* The zero points. */
  int32_t low, high;                   /* The range of an output, which a ReLU narrows. */
  int32_t has_large_multiplier;        /* See `requantize`. */
  int32_t has_plain_weights;           /* See `struct pair_sums`. */
  int32_t shared_factor, shared_shift; /* See `dense_output`. */
};

/* A layer's table has four words for each output channel. */
struct channel {
  struct two_words offset; /* An int64, the lower word first. */
  int32_t factor, shift;
};
enum { CHANNEL_WORDS = 4 };

KERNEL struct channel read_channel(const int32_t **table) {
  const struct two_words offset = read_two_words(table), multiplier = read_two_words(table);
  const struct channel channel = {offset, multiplier.first, multiplier.second};
  return channel;
}

KERNEL int8_t clip_output(const struct layer *layer, int32_t y) {
#if USES_DSP
  if (layer->low == INT8_MIN && layer->high == INT8_MAX) {
    return (int8_t)__ssat(y, 8);
  }
#endif
  return saturate(y, layer->low, layer->high);
}

/* Returns the output for a sum of inputs times weights, with any multiplier. */
KERNEL int8_t rescale_output(const struct layer *layer, int32_t sum, int32_t bias, int32_t factor, int32_t shift) {
  return clip_output(layer, rescale((int32_t)((uint32_t)sum + (uint32_t)bias), factor, shift) + layer->output_zero);
}

/* Returns the same in fewer instructions.

   The offset has the bias, both zero points and both roundings, so one product and a shift of its upper word remain.
   That takes a multiplier below 1/4, as nearly all are. In a layer with a larger one, the offset is only the bias. */
KERNEL int8_t requantize(const struct layer *layer, int32_t sum, struct channel channel) {
  if (layer->has_large_multiplier) {
    return rescale_output(layer, sum, channel.offset.first, channel.factor, channel.shift);
  }
  const int64_t offset = (int64_t)((uint64_t)(uint32_t)channel.offset.second << 32 | (uint32_t)channel.offset.first);
  const int64_t wide = offset + (int64_t)sum * channel.factor;
  int32_t upper = (int32_t)(wide >> 32);
  if (layer->low < layer->output_zero) {
    /* A negative result has its ties rounded down, by taking 2^31 off `wide`. That borrows if its bit 31 is clear. */
    const int32_t upper_at_zero = (2 * layer->output_zero + 1) * (INT32_C(1) << (channel.shift - 1));
    upper -= (int32_t)(((uint32_t)(upper - upper_at_zero) & ~(uint32_t)wide) >> 31);
  }
  return clip_output(layer, upper >> channel.shift);
}

#if USES_DSP
/* Returns `count` bytes, up to four, as a word. It reads no others. */
KERNEL uint32_t load_bytes(const int8_t *x, int32_t count) {
  if (count == 4) {
    return *(const unaligned_word *)x;
  }
  uint32_t word = 0;
  UNROLLED
  for (int32_t i = 0; i < count; i++) {
    word |= (uint32_t)(uint8_t)x[i] << 8 * i;
  }
  return word;
}

/* These widen the bytes 0 and 2, or 1 and 3, to the halves of a word. */
KERNEL int32_t even_bytes(uint32_t word) { return __sxtb16((int32_t)word); }
KERNEL int32_t odd_bytes(uint32_t word) { return even_bytes(word >> 8); }
/* This takes one instruction less than `odd_bytes`. */
KERNEL int32_t odd_bytes_times_256(uint32_t word) { return (int32_t)(word & UINT32_C(0xFF00FF00)); }
#endif

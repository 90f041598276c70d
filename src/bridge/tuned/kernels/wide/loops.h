// Declares the inner loops that gain from the widest vectors, and their arguments.
//
// This folder is compiled into the namespace `baseline` (AVX2 or NEON), and on x86-64 once more into `avx512`.
// BRIDGE_WIDEST(Name) picks the version for this CPU. The linker keeps one copy of any function that both builds
// define, so all else in the folder must be local to its file. The loops copy their arguments first, which tells the
// compiler that their stores cannot change those. Strides count elements unless a comment says otherwise.
#pragma once

#include <cstdint>

#include "api/c_api.h"
#include "tuned/kernels/output.h"
#include "tuned/simd/cpu.h"

namespace bridge {

// What an instruction of a chain computes from its operands a, b and c, and its scalars alpha and beta. Code compares
// opcodes by their order, so each group must stay together.
enum class Opcode : unsigned char {
  // Element-wise, with one operand.
  kCopy,
  kNegative,
  kAbsolute,
  kSquare,
  kSqrt,
  kExp,
  kErf,
  kClamp,      // It clips to the range from alpha to beta.
  kLeakyRelu,  // Alpha is the slope.
  kSigmoid,
  kTanh,
  kGelu,
  kHardSigmoid,
  kHardSwish,
  // Element-wise, with two operands.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kGreater,  // Comparisons give 1 or 0.
  kGreaterEqual,
  kScaledMultiply,  // a * b * alpha
  kClampGradient,   // In each gradient, a is dy. b is the output for sigmoid and tanh, and otherwise the input.
  kLeakyReluGradient,
  kSigmoidGradient,
  kTanhGradient,
  kGeluGradient,
  kHardSigmoidGradient,
  kHardSwishGradient,
  // Element-wise, with three operands.
  kMultiplyAdd,  // a * b + c
  kSelect,       // a ? b : c
  // Conversions between floats and a bool tensor's bytes.
  kFromBool,
  kToBool,
  // Operations that need to know the rows.
  kSoftmax,
  kRowSum,     // The sum is divided by alpha.
  kColumnSum,  // The sums are added to the result's one row.
};

// Whether the opcode takes an exponential, so that it is bound by arithmetic and not by memory.
constexpr bool IsCostly(Opcode opcode) {
  return opcode == Opcode::kExp || opcode == Opcode::kErf || opcode == Opcode::kSigmoid || opcode == Opcode::kTanh ||
         opcode == Opcode::kGelu || opcode == Opcode::kGeluGradient || opcode == Opcode::kSoftmax;
}

struct TileOperand {
  char *data;
  size_t stride;  // The bytes from one row to the next.
};

constexpr int kPrefetchStreams = 3;

// The arguments of one instruction of a chain, for one tile: y = opcode(a, b, c).
struct ChainTile {
  TileOperand y, a, b, c;
  size_t rows, width;
  float alpha, beta;
  const char *const *next_tiles;  // kPrefetchStreams addresses that a costly loop prefetches from, or null.
};

using TileLoop = void(const ChainTile &);

// A row's softmax is exp(x - largest) / total.
struct SoftmaxTerms {
  float largest, total;
};

// The channels of one tap of a depthwise filter, and those of the source pixel that it multiplies.
struct TapPointers {
  const float *image, *filter;
};

// `count` evenly spaced output pixels of a depthwise convolution that use the same taps.
struct DepthwisePixels {
  const TapPointers *taps, *taps_end;  // They point to the sources of the first pixel.
  size_t count, channels, source_stride;
  MatmulOutput result;  // It does not accumulate.
};

// The rectangle of pixels that one tap of a depthwise filter connects. The sum of dy * x is added to `total`.
struct TapGradientArgs {
  const float *dy, *x;
  size_t rows, columns, channels, dy_row_stride, x_row_stride, x_column_stride;
  float *total;  // It has a float for each channel, and is padded to whole vectors.
};

// Returns the n-th random number of a stream of the SplitMix64 generator, without needing the earlier ones.
static inline uint64_t SplitMix64(uint64_t stream, uint64_t n) {
  uint64_t bits = stream + (n + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A block of int8 values, each of which is multiplied by the scale of its row or of its column.
struct DequantizeArgs {
  const int8_t *source;
  const float *scales;
  bool per_row;
  bool transposes;  // The source's rows become columns. The target must then have room for whole lines.
  size_t rows, columns, source_stride, target_stride;
  size_t line_stride;  // A row of the target is cut into lines of kLineFloats, which lie so far apart.
  float *target;
};

// The longest row that the integer matmul takes at once.
constexpr size_t kMaxIntegerDepth = 768;

// A row of floats that is to be rounded to 16-bit integers.
struct QuantizeRowArgs {
  const float *x;
  const float *scales;  // If not null, it is x * scales that is rounded.
  size_t count;
  const float *prefetch;  // A later row, to be fetched meanwhile.
  int32_t *words;         // The result. It takes two bytes for each number, padded to kMaxLanes numbers.
};

struct QuantizedRow {
  float scale;       // It is 0 if the row holds NaN or a huge number, and so could not be quantized.
  int32_t pair_sum;  // The row's term in Winograd's inner product, on the CPUs that use that.
};

// Where a block of int8 weights lies in memory: in `rows` rows of `length` bytes.
struct WeightBlock {
  const int8_t *data;
  size_t rows, length;
};

// A matmul of quantized rows with at most 64 columns of int8 weights. Meanwhile the next block is prefetched.
struct IntegerMatmulArgs {
  const int32_t *words;  // This and `row_info` are what QuantizeRow gave for each row.
  const QuantizedRow *row_info;
  const int8_t *weights;
  WeightBlock next;
  const float *scales;  // It has a float for each column, or is null.
  bool transposed;      // The weights are stored as columns by depth.
  size_t rows, depth, columns, weights_stride;
  int32_t *panel;  // Room to pack the weights, at two bytes each, with 32 rows to spare.
  MatmulOutput result;
};

// The width of a panel with AVX2 and NEON. With AVX-512 it is a multiple of this.
constexpr size_t kPanelColumns = 16;
// A sparse matmul takes so many rows and columns of the panels at a time, which fill half of an L1 cache.
constexpr size_t kSparseSide = 64;
constexpr size_t kMaxSparseRows = 48;

// A matmul by a matrix that is packed as Panels.
struct FloatMatmulArgs {
  const float *a;
  const float *panels;  // It points to the first row that is used, in the first panel.
  size_t rows, depth, columns, a_stride, panel_depth;
  const MatmulOutput &result;
};

// One time step of a recurrent layer, for some samples. Each array has a row for each of them.
//
// A sample's record has the gates after their activations, then the hidden state before the step, and then one more
// state: an LSTM's cell state before the step, or a GRU's recurrent term of the candidate if it resets after the
// matmul, or else its reset hidden state. The backward pass replaces each gate by the gradient of what it activated,
// and that recurrent term by its gradient.
struct CellStep {
  MSBridgeCell cell;
  size_t rows, units, record_width;
  const float *mask;                     // It may be null. A sample with a 0 here keeps its states.
  const float *from_input, *from_state;  // What the input and the hidden state add to all gates.
  float *records;
  float *hidden, *cell_state;  // They are updated in place. In the backward pass they are the states' gradients.
};

#define BRIDGE_WIDE_LOOPS                                                                                       \
  /* Bit n of `broadcast` says that operand n has just one number for each row. */                              \
  TileLoop *LoopFor(Opcode opcode, unsigned broadcast);                                                         \
  SoftmaxTerms SoftmaxRow(const float *x, float *y, size_t width);                                              \
  void ConvolveDepthwise(const DepthwisePixels &args);                                                          \
  void AddTapGradient(const TapGradientArgs &args);                                                             \
  /* A GRU's step begins with this, which gives the update and the reset gate. */                               \
  void GruGates(const CellStep &step);                                                                          \
  void AdvanceStates(const CellStep &step);                                                                     \
  /* This leaves out of the old hidden state's gradient what comes through a matmul. */                         \
  void GateGradients(const CellStep &step);                                                                     \
  /* For a GRU that resets first, `from_state` has the gradient of the reset state. */                          \
  void GruResetGradient(const CellStep &step);                                                                  \
  /* It keeps an element if its 32-bit random number is at most `largest_kept`. */                              \
  void ApplyDropout(uint64_t stream, uint32_t largest_kept, float scale, const float *x, float *y, float *mask, \
                    size_t size);                                                                               \
  void Dequantize(const DequantizeArgs &args);                                                                  \
  QuantizedRow QuantizeRow(const QuantizeRowArgs &args);                                                        \
  void MultiplyIntegers(const IntegerMatmulArgs &args);

namespace baseline {
BRIDGE_WIDE_LOOPS
void MultiplyFloats(const FloatMatmulArgs &args);
// This skips the zeros of `a`. The depth is at least kSparseSide, and the columns are a multiple of it.
void MultiplySparse(const FloatMatmulArgs &args);
}  // namespace baseline
namespace avx512 {
BRIDGE_WIDE_LOOPS
}

// The namespace that the current build of this folder defines.
#if defined(__AVX512F__)
#define BRIDGE_ISA avx512
#else
#define BRIDGE_ISA baseline
#endif

#if defined(__x86_64__)
#define BRIDGE_WIDEST(name) (kCpu.avx512 ? avx512::name : baseline::name)
#else
#define BRIDGE_WIDEST(name) baseline::name
#endif

}  // namespace bridge

// A step is the unit of work in a tuned plan: one node of the file, part of one, or several that were fused.
// The passes rewrite a list of steps. Steps name tensors by their ids in Values.
#pragma once

#include "api/settings.h"
#include "tuned/kernels/strided.h"
#include "tuned/kernels/tiles.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/kernels/window.h"

namespace bridge {

// What a step computes. Each comment lists its inputs, with optional ones in brackets, and `dy` for the gradient of the
// layer's output. A batch norm's "coefficients" are one tensor: a scale for each channel, then a shift for each.
enum class StepKind {
  kLibrary,            // The node's own inputs. MindSpore Lite's kernel runs the node.
  kView,               // x. The output shares its memory, so nothing runs.
  kConvolution,        // x, filters, [bias], [the coefficients of a batch norm that is folded in]
  kInputGradient,      // dy, filters. It is the gradient of a convolution's input, or a transposed convolution.
  kFilterGradient,     // dy, x
  kMatmul,             // a, b, [bias]
  kMaxPool,            // x
  kMaxPoolGradient,    // x, dy
  kBatchMoments,       // x, gamma, beta, running mean, running variance -> coefficients, and outputs 1 to 4 of the node
  kFixedMoments,       // gamma, beta, mean, variance -> coefficients
  kScaleAndShift,      // x, coefficients
  kNormGradient,       // dy, x, gamma, mean, variance, [coefficients, if a clamp's gradient is fused in]
  kBias,               // x, bias
  kBiasGradient,       // dy
  kClamp,              // x. It is ReLU or ReLU6.
  kClampGradient,      // dy, x
  kTanh,               // x
  kAdd,                // a, b, of one size
  kBroadcast,          // x
  kTranspose,          // x
  kPad,                // x, the widths of the padding
  kGather,             // x, constant indices, the axis
  kCrossEntropy,       // logits, labels
  kSampleLosses,       // logits, labels -> each sample's cross-entropy, [its gradient]
  kScaleSamples,       // That gradient, a factor for each sample. It scales the gradient in place.
  kPackRecurrent,      // A recurrent layer's two weights -> both in its kernel's layout
  kRecurrent,          // The packed weights, the other operands -> the results, [the tape]
  kRecurrentGradient,  // The packed weights, the tape, the operands, the results' gradients -> the operands' gradients
  kPack,               // A matmul's b or a convolution's filters, [coefficients] -> the same in the kernel's layout
  kDequantize,         // An int8 weight, [the indices of the rows to read]
  kChain,              // Whatever its formulas read. See kernels/chain.h.
};

// A step described as one element-wise operation, softmax or sum, so that it can be fused into a chain.
struct Formula {
  Opcode opcode;
  std::vector<StridedView> operands;  // One for each input of the step.
  StridedView result;
  size_t size;                // How many elements it visits.
  float alpha = 0, beta = 0;  // The opcode's scalar parameters.
  Clamp clamp = kNoClamp;
  size_t width = 0;    // For a softmax or a sum, the length of the rows that it sees. Otherwise 0.
  size_t segment = 0;  // For a column sum, how many consecutive rows add up to one row of the result. Otherwise 0.
};

class Chain;

// Where an operand of a batch of matmuls lies in its tensor.
struct MatmulOperand {
  Matrix At(const float *data, size_t index) const {
    return {data + offset + matrices.OffsetOf(index), row_step, column_step};
  }

  size_t count, rows, columns;  // There are `count` matrices of `rows` by `columns`.
  bool transposed;              // The node has each stored column by column.
  Strides matrices;             // They lead from one matrix to the next, and are empty if one serves the whole batch.
  size_t offset = 0, row_step = transposed ? 1 : columns, column_step = transposed ? rows : 1;
};

struct MatmulShape {
  size_t count, rows, depth, columns;  // The count is 0 in a step that is no matmul.
  MatmulOperand a, b;
};

// The scales of an int8 weight. The float weight is the int8 values times these.
struct Int8Scales {
  uint32_t id;
  bool per_row;  // There is one for each index of the first axis, and otherwise one for each column of a matrix.
  bool dense;    // The file allows the layer's inputs to be rounded too. See Int8Matrix.
};

struct Step {
  StepKind kind;
  uint32_t node;  // The node that it came from, which has its attributes and its name.
  Ids inputs, outputs;
  std::string label;        // The operators that it stands for, as a profile shows them.
  Clamp clamp = kNoClamp;   // The fused activation.
  Window window = {};       // For convolutions and pools.
  MatmulShape matmul = {};  // For matmuls.
  bool has_bias = false;
  bool has_norm = false;                  // A batch norm is folded in.
  bool norm_changes = false;              // That batch norm is not frozen.
  bool reads_clamped = false;             // A clamp's gradient reads the clamp's output in place of its input.
  bool packed = false;                    // The second input comes from a kPack step.
  bool batch_invariant = false;           // A sample's result must have the same bits at any batch size.
  std::optional<Int8Scales> scales = {};  // They are set if the weight is int8.
  std::optional<Formula> formula = {};
  std::shared_ptr<const Chain> chain = {};
  // For a filter gradient whose x is a recomputed copy, the result of the forward pass that has the same values.
  std::optional<uint32_t> original_x = {};
  const Composite *layer = nullptr;  // For the three steps of a recurrent layer.
};

using Steps = std::vector<Step>;

// Which plan the steps are for. In evaluation no weight changes, dropout is off, and batch norms are fixed.
enum Mode { kEvaluation, kTraining, kModeCount };

}  // namespace bridge

// One step of a tuned plan: a node of the file, or what several have become.
#pragma once

#include <optional>

#include "session/values.h"
#include "tuned/kernels/matmul_shape.h"
#include "tuned/kernels/wide/loops.h"
#include "tuned/kernels/window.h"

namespace bridge {

enum class Kind {
  kLibrary,          // The node's own kernel, on the node's own tensors.
  kView,             // x: the output is the same memory.
  kConvolution,      // x, filters, [bias], [the coefficients of a batch norm that is folded in]
  kInputGradient,    // dy, filters
  kFilterGradient,   // dy, x
  kProduct,          // a, b, [bias]
  kMaxPool,          // x
  kMaxPoolGradient,  // x, dy
  kBatchMoments,     // x, gamma, beta, running mean, running variance -> coefficients, and outputs 1 to 4 of the node
  kFixedMoments,     // gamma, beta, mean, variance -> coefficients: the scales, then the shifts
  kScaleAndShift,    // x, coefficients
  kNormGradient,     // dy, x, gamma, mean, variance, [coefficients, with a clamp]
  kBias,             // x, bias
  kBiasGradient,     // dy
  kClamp,            // x
  kClampGradient,    // dy, x
  kTanh,             // x
  kElementwise,      // a, b
  kBroadcast,        // x
  kTranspose,        // x
  kPad,              // x, its widths
  kPick,             // x, constant indices, the axis
  kCrossEntropy,     // logits, labels
  kMaskedLoss,       // logits, labels, weights, and single numbers -> the loss, [its gradient]
  kPack,             // A product's b or a convolution's filters, [a batch norm's coefficients]
  kDecode,           // The int8 codes of a weight, [which of its rows]
  kChain,
};

// One operation on `size` elements, or on their rows.
struct Formula {
  Code code;
  std::vector<Strided> operands;  // One for each input of the step.
  Strided result;
  size_t size;
  float first = 0, second = 0;
  Clamp clamp = Clamp::kNone;
  size_t width = 0, segment = 0;  // Of the rows that it needs, and how many of them go into one column sum.
};

class Chain;

// A weight is its codes times a scale for each index along its first axis, or along its second and last.
struct Scales {
  uint32_t id;
  bool by_row;
  bool dense;  // The file says that the error of its codes hides that of rounding the layer's inputs.
};

struct Step {
  Kind kind;
  uint32_t node;
  Ids inputs, outputs;
  std::string label;  // The operators that it stands for.
  Clamp clamp = Clamp::kNone;
  Window window = {};
  Factors factors = {};
  bool has_bias = false, has_norm = false, norm_changes = false;
  bool reads_clamped = false;         // A gradient that sees the clamp's output in place of its input.
  bool packed = false;                // Its second input comes from a kPack step.
  std::optional<Scales> scales = {};  // With them, a product's b is codes.
  std::optional<Formula> formula = {};
  std::shared_ptr<const Chain> chain = {};
};

using Steps = std::vector<Step>;

}  // namespace bridge

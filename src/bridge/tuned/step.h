// One step of a tuned plan: a node of the file, or what several have become.
#pragma once

#include <optional>

#include "tuned/lanes.h"
#include "tuned/window.h"
#include "values.h"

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
  kElementwise,      // a, b
  kBroadcast,        // x
  kTranspose,        // x
  kCrossEntropy,     // logits, labels
  kMaskedLoss,       // logits, labels, weights, and single numbers -> the loss, [its gradient]
};

// `count` products of a matrix of rows × depth with one of depth × columns. A turned one is stored transposed.
struct Factors {
  size_t count, rows, depth, columns;
  bool turn_a, turn_b;
  size_t a_step, b_step;  // From one matrix to the next, or 0 if one serves all.
};

struct Step {
  Kind kind;
  uint32_t node;
  Ids inputs, outputs;
  std::string label;  // The operators that it stands for.
  Clamp clamp = Clamp::kNone;
  Window window = {};
  Factors factors = {};
  bool has_bias = false, has_norm = false;
  bool reads_clamped = false;  // A gradient that sees the clamp's output in place of its input.
};

using Steps = std::vector<Step>;

}  // namespace bridge

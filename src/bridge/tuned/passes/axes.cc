// A rule for each pure operator, which maps an axis of an input to an axis of the output.
#include "tuned/passes/axes.h"

#include <map>

#include "session/fused_layers.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// Each rule returns the output axis that corresponds to `axis` of the input at `position`, or kNoAxis.
struct AxisRules {
  // Axes are aligned from the last, as in NumPy.
  int Broadcast() const { return axis + OutputRank() - Rank(position); }
  // Every axis stays where it is. An axis that the operator changes gets another length, which the caller notices.
  int Aligned() const { return SameAxisIf(Rank(position) == OutputRank()); }
  int FirstInput() const { return position == 0 ? Aligned() : kNoAxis; }
  int BatchAxis() const { return SameAxisIf(position == 0 && axis == 0 && Rank(0) > 1); }
  int LeadingAxes() const { return SameAxisIf(position == 0 && axis + 1 < Rank(0)); }
  int Scale() const { return SameAxisIf(position == 0 && axis < AxisAttribute(attr::ScaleFusion::axis)); }
  int LayerNorm() const {
    using namespace attr::LayerNormFusion;
    return SameAxisIf(position == 0 &&
                      axis < std::min(AxisAttribute(begin_norm_axis), AxisAttribute(begin_params_axis)));
  }
  // Negative padding, or a negative stride in a slice, could shift or reverse an axis and keep its length.
  int Pad() const { return AllAtLeast(0, Integers(1)) ? FirstInput() : kNoAxis; }

  int StridedSlice() const {
    const bool reshapes =
        node.attributes[attr::StridedSlice::new_axis_mask] || node.attributes[attr::StridedSlice::shrink_axis_mask];
    return node.inputs.size() == 4 && !reshapes && AllAtLeast(1, Integers(3)) ? FirstInput() : kNoAxis;
  }

  int Softmax() const {
    const Shape axes = node.attributes[attr::Softmax::axis];
    return SameAxisIf(axes.size() == 1 && axis != Normalize(axes[0]));
  }

  int Transpose() const {
    const Shape order = Integers(1);
    const auto found = std::find(order.begin(), order.end(), axis);
    return position == 0 && found != order.end() ? found - order.begin() : kNoAxis;
  }

  int Reduce() const {
    const Shape axes = Integers(1);
    if (position != 0 || axes.empty() || node.attributes[attr::ReduceFusion::reduce_to_end]) return kNoAxis;
    int removed_before = 0;
    for (int reduced : axes) {
      if (Normalize(reduced) == axis) return kNoAxis;
      if (Normalize(reduced) < axis) ++removed_before;
    }
    return OutputRank() == Rank(0) ? axis : axis - removed_before;
  }

  int Gather() const {
    const Shape gather_axes = Integers(2);
    if (gather_axes.size() != 1 || position > 1) return kNoAxis;
    const int gather_axis = Normalize(gather_axes[0]);
    if (position == 1) return gather_axis + axis;
    return axis > gather_axis ? Broadcast() : SameAxisIf(axis < gather_axis);
  }

  int Matmul() const {
    if (std::min(Rank(0), Rank(1)) < 2) return kNoAxis;
    if (position > 1 || axis < Rank(position) - 2) return Broadcast();  // It is the bias, or a batch axis.
    const bool is_last = axis == Rank(position) - 1;
    const bool transposed =
        node.attributes[position ? attr::MatMulFusion::transpose_b : attr::MatMulFusion::transpose_a];
    const bool is_column_axis = is_last != transposed;
    // The columns of a and the rows of b are summed over.
    if (position == 0) return is_column_axis ? kNoAxis : OutputRank() - 2;
    return is_column_axis ? OutputRank() - 1 : kNoAxis;
  }

  // Only the batch axis is followed. It is the last but one of each result.
  int Recurrent() const {
    using namespace recurrent;
    const auto is = [&](Operand operand) { return step.inputs[position] == step.layer->operands[operand]; };
    const bool is_sequence = is(kX) || is(kMask), is_state = is(kHidden) || is(kCellState) || is(kDropoutMask);
    if (is_sequence == is_state) return kNoAxis;
    return axis == (is_sequence ? 1 : 0) ? OutputRank() - 2 : kNoAxis;
  }

  int SameAxisIf(bool condition) const { return condition ? axis : kNoAxis; }
  int Rank(size_t input) const { return input < step.inputs.size() ? values[step.inputs[input]].rank : 0; }
  int OutputRank() const { return values[output].rank; }
  int Normalize(int64_t number) const { return number < 0 ? number + Rank(0) : number; }
  int AxisAttribute(ScalarField<int64_t> field) const { return Normalize(node.attributes[field]); }
  Shape Integers(size_t input) const { return IntegerInput(values, node, input); }
  static bool AllAtLeast(int least, const Shape &numbers) {
    return !numbers.empty() && *std::min_element(numbers.begin(), numbers.end()) >= least;
  }

  const Step &step;
  const Node &node;
  const Values &values;
  size_t position;
  int axis;
  uint32_t output;
};

using Rule = int (AxisRules::*)() const;

// Returns null for an operator that is not known to be pure.
Rule RuleFor(const Step &step, const Node &node) {
  static const std::map<std::string_view, Rule> kRules = {
      {"Concat", &AxisRules::Aligned},
      {"Gather", &AxisRules::Gather},
      {"LayerNormFusion", &AxisRules::LayerNorm},
      {"MatMulFusion", &AxisRules::Matmul},
      {"PadFusion", &AxisRules::Pad},
      {"ReduceFusion", &AxisRules::Reduce},
      {"ScaleFusion", &AxisRules::Scale},
      {"Softmax", &AxisRules::Softmax},
      {"StridedSlice", &AxisRules::StridedSlice},
      {"Transpose", &AxisRules::Transpose},
  };
  if (step.kind == StepKind::kScaleAndShift) return &AxisRules::LeadingAxes;
  // The node of a composite's step is only the last of many, and tells nothing about it.
  if (step.kind == StepKind::kTanh) return &AxisRules::Broadcast;
  if (step.kind == StepKind::kRecurrent) return &AxisRules::Recurrent;
  if (step.layer || step.kind == StepKind::kSampleLosses || step.kind == StepKind::kScaleSamples) return nullptr;
  if (node.Broadcasts() ||
      node.Is({"Abs", "Activation", "BiasAdd", "Cast", "Clip", "Cos", "Erf", "ExpFusion", "Log", "Neg", "PowFusion",
               "Reciprocal", "Rsqrt", "Sin", "Sqrt", "Square", "Floor", "Where"}))
    return &AxisRules::Broadcast;
  if (node.Is({"AvgPoolFusion", "Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "InstanceNorm",
               "MaxPoolFusion", "PReLUFusion", "Resize"}))
    return &AxisRules::BatchAxis;
  if (node.Is({"SliceFusion", "Split", "TileFusion"})) return &AxisRules::FirstInput;
  const auto found = kRules.find(node.op);
  return found == kRules.end() ? nullptr : found->second;
}

}  // namespace

bool IsPure(const Step &step, const Node &node) {
  return step.kind == StepKind::kView || step.kind == StepKind::kFixedMoments ||
         step.kind == StepKind::kPackRecurrent || RuleFor(step, node);
}

int OutputAxis(const Step &step, const Node &node, const Values &values, size_t position, int axis, uint32_t output) {
  const Rule rule = RuleFor(step, node);
  return rule ? (AxisRules{step, node, values, position, axis, output}.*rule)() : kNoAxis;
}

}  // namespace bridge

#include "tuned/passes/axes.h"

#include <map>

#include "tuned/passes/lower.h"

namespace bridge {
namespace {

// Where one axis of one input of a step goes, by the kind of operator.
struct AxisRules {
  int Broadcast() const { return axis + OutputRank() - Rank(position); }
  int Aligned() const { return If(Rank(position) == OutputRank()); }
  int Data() const { return position == 0 ? Aligned() : kNoAxis; }
  int Images() const { return If(position == 0 && axis == 0 && Rank(0) > 1); }
  int Channels() const { return If(position == 0 && axis + 1 < Rank(0)); }
  int Scale() const { return If(position == 0 && axis < AxisAttribute(attr::ScaleFusion::axis)); }
  int LayerNorm() const {
    using namespace attr::LayerNormFusion;
    return If(position == 0 && axis < std::min(AxisAttribute(begin_norm_axis), AxisAttribute(begin_params_axis)));
  }
  int Pad() const { return AtLeast(0, Integers(1)) ? Data() : kNoAxis; }

  int StridedSlice() const {
    const bool reshapes =
        node.attributes[attr::StridedSlice::new_axis_mask] || node.attributes[attr::StridedSlice::shrink_axis_mask];
    return node.inputs.size() == 4 && !reshapes && AtLeast(1, Integers(3)) ? Data() : kNoAxis;
  }

  int Softmax() const {
    const Shape axes = node.attributes[attr::Softmax::axis];
    return If(axes.size() == 1 && axis != FromFront(axes[0]));
  }

  int Transpose() const {
    const Shape order = Integers(1);
    const auto found = std::find(order.begin(), order.end(), axis);
    return position == 0 && found != order.end() ? found - order.begin() : kNoAxis;
  }

  int Reduce() const {
    const Shape axes = Integers(1);
    if (position != 0 || axes.empty() || node.attributes[attr::ReduceFusion::reduce_to_end]) return kNoAxis;
    int before = 0;
    for (int reduced : axes) {
      if (FromFront(reduced) == axis) return kNoAxis;
      before += FromFront(reduced) < axis;
    }
    return OutputRank() == Rank(0) ? axis : axis - before;
  }

  int Gather() const {
    const Shape along = Integers(2);
    if (along.size() != 1 || position > 1) return kNoAxis;
    if (position == 1) return FromFront(along[0]) + axis;
    return axis > FromFront(along[0]) ? Broadcast() : If(axis < FromFront(along[0]));
  }

  int Product() const {
    if (std::min(Rank(0), Rank(1)) < 2) return kNoAxis;
    if (position > 1 || axis < Rank(position) - 2) return Broadcast();
    const bool is_last = axis == Rank(position) - 1;
    const bool turned = node.attributes[position ? attr::MatMulFusion::transpose_b : attr::MatMulFusion::transpose_a];
    const bool is_depth = (is_last != turned) == (position == 0);
    return is_depth ? kNoAxis : OutputRank() - 2 + position;
  }

  int If(bool kept) const { return kept ? axis : kNoAxis; }
  int Rank(size_t input) const { return input < step.inputs.size() ? values[step.inputs[input]].rank : 0; }
  int OutputRank() const { return values[step.outputs[0]].rank; }
  int FromFront(int64_t number) const { return number < 0 ? number + Rank(0) : number; }
  int AxisAttribute(ScalarField<int64_t> field) const { return FromFront(node.attributes[field]); }
  Shape Integers(size_t input) const {
    return input < node.inputs.size() ? IntegersOf(values, node.inputs[input]).value_or(Shape{}) : Shape{};
  }
  static bool AtLeast(int least, const Shape &numbers) {
    return !numbers.empty() && *std::min_element(numbers.begin(), numbers.end()) >= least;
  }

  const Step &step;
  const Node &node;
  const Values &values;
  size_t position;
  int axis;
};

using Rule = int (AxisRules::*)() const;

Rule RuleFor(const Step &step, const Node &node) {
  static const std::map<std::string_view, Rule> kRules = {
      {"Concat", &AxisRules::Aligned},
      {"Gather", &AxisRules::Gather},
      {"LayerNormFusion", &AxisRules::LayerNorm},
      {"MatMulFusion", &AxisRules::Product},
      {"PadFusion", &AxisRules::Pad},
      {"ReduceFusion", &AxisRules::Reduce},
      {"ScaleFusion", &AxisRules::Scale},
      {"Softmax", &AxisRules::Softmax},
      {"StridedSlice", &AxisRules::StridedSlice},
      {"Transpose", &AxisRules::Transpose},
  };
  if (step.kind == Kind::kScaleAndShift) return &AxisRules::Channels;
  if (node.Broadcasts() ||
      node.Is({"Abs", "Activation", "BiasAdd", "Cast", "Clip", "Cos", "Erf", "ExpFusion", "Log", "Neg", "PowFusion",
               "Reciprocal", "Rsqrt", "Sin", "Sqrt", "Square", "Floor", "Where"}))
    return &AxisRules::Broadcast;
  if (node.Is({"AvgPoolFusion", "Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "InstanceNorm",
               "MaxPoolFusion", "PReLUFusion", "Resize"}))
    return &AxisRules::Images;
  if (node.Is({"SliceFusion", "Split", "TileFusion"})) return &AxisRules::Data;
  const auto found = kRules.find(node.op);
  return found == kRules.end() ? nullptr : found->second;
}

}  // namespace

bool IsPure(const Step &step, const Node &node) {
  return step.kind == Kind::kView || step.kind == Kind::kFixedMoments || RuleFor(step, node);
}

int OutputAxis(const Step &step, const Node &node, const Values &values, size_t position, int axis) {
  const Rule rule = RuleFor(step, node);
  return rule ? (AxisRules{step, node, values, position, axis}.*rule)() : kNoAxis;
}

}  // namespace bridge

// Turns the file's nodes into steps. A table has a rule for each operator with a kernel of ours. A node that has no
// rule, or that is unusual in any way, becomes a kLibrary step.
#include <map>
#include <utility>

#include "tuned/kernels/recurrent.h"
#include "tuned/passes/passes.h"

namespace bridge {
namespace {

using Kind = StepKind;

// These are values of the file format's pad mode. Its default, 0, takes the padding from a list.
constexpr int8_t kPadSame = 1, kPadValid = 2;

// The attributes that place the windows of a convolution or a pool. Each list has the height first.
struct WindowAttributes {
  Shape stride, dilation;
  Shape pads;                 // Top, bottom, left and right, or empty for none.
  bool same_padding = false;  // The padding follows from the sizes, and `pads` is ignored.
};

// Each rule completes `step` from the node's attributes, and returns whether our kernel covers those and the shapes.
struct Lowering {
  bool View() { return (node.op != "Dropout" || !train) && Size(In(0)) == Size(Out()) && values.IsTemporary(Out()); }

  bool Transpose() {
    const Shape order = Integers(1);
    Shape axes(x.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (order.empty() || !std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end())) return false;
    // With at most one axis left, no element moves.
    if (StridedView::Contiguous(values, In(0)).Transposed(x, order)->axes.size() <= 1) step.kind = Kind::kView;
    return step.kind == Kind::kTranspose || View();
  }

  bool Tile() {
    const auto broadcasts = [](int from, int to) { return from == 1 || from == to; };
    return std::equal(x.begin(), x.end(), y.begin(), y.end(), broadcasts) && x != y;
  }

  // Only padding with a constant is covered, and no cropping.
  bool Pad() {
    step.inputs = node.inputs;
    const Shape widths = Integers(1);
    if (node.inputs.size() != 2 || attributes[attr::PadFusion::padding_mode]) return false;
    return !x.empty() && widths.size() == 2 * x.size() && AllOf(widths, [](int width) { return width >= 0; });
  }

  // Only constant indices along an inner axis are covered, as a resize has them.
  bool Gather() {
    step.inputs = node.inputs;
    const Shape indices = Integers(1), axis = Integers(2);
    if (indices.empty() || axis.size() != 1 || axis[0] < 1 || axis[0] >= static_cast<int>(x.size())) return false;
    return AllOf(indices, [&](int index) { return index >= 0 && index < x[axis[0]]; });
  }

  // A sum over the leading axes is the same as a bias's gradient.
  bool Reduce() {
    Shape axes = Integers(1);
    std::sort(axes.begin(), axes.end());
    const bool leading = !axes.empty() && axes[0] == 0 && axes.back() + 1U == axes.size() && axes.size() < x.size();
    return leading && attributes[attr::ReduceFusion::mode] == kReduceSum &&
           !attributes[attr::ReduceFusion::reduce_to_end];
  }

  bool Convolution() {
    namespace conv = attr::Conv2DFusion;
    WindowAttributes window{attributes[conv::stride], attributes[conv::dilation], {}};
    if (attributes[conv::pad_mode] != kPadValid) window.pads = attributes[conv::pad_list];
    window.same_padding = attributes[conv::pad_mode] == kPadSame;
    return ReadFilters(In(0), In(1), Out(), window) && ReadClamp(conv::activation_type) && ReadBias();
  }

  // The library's gradients read the last two strides, the first two dilations, and the pads whatever the mode.
  bool ConvolutionGradient() {
    namespace filters = attr::Conv2DBackpropFilterFusion;
    namespace input = attr::Conv2DBackpropInputFusion;
    const bool of_filters = step.kind == Kind::kFilterGradient;
    WindowAttributes window{attributes[of_filters ? filters::stride : input::stride],
                            attributes[of_filters ? filters::dilation : input::dilation],
                            attributes[of_filters ? filters::pad_list : input::pad_list]};
    if (window.stride.size() > 2) window.stride.erase(window.stride.begin(), window.stride.end() - 2);
    return of_filters ? ReadFilters(In(1), Out(), In(0), window) : ReadFilters(Out(), In(1), In(0), window);
  }

  // It runs as the gradient of a convolution's input. With very few channels, the library's kernel is faster.
  bool TransposedConvolution() {
    constexpr int kMinChannels = 4;
    namespace conv = attr::Conv2dTransposeFusion;
    const WindowAttributes window{attributes[conv::stride], attributes[conv::dilation], attributes[conv::pad_list]};
    const bool pads_output = AnyOf(attributes[conv::output_paddings], [](int padding) { return padding != 0; });
    if (attributes[conv::group] != 1 || attributes[conv::pad_mode] || pads_output) return false;
    return ReadFilters(Out(), In(1), In(0), window) && y[3] >= kMinChannels && ReadClamp(conv::activation_type) &&
           ReadBias();
  }

  bool Matmul() {
    const Shape &a = x, b = ShapeOf(values[In(1)]);
    if (a.size() < 2 || b.size() < 2 || y.size() < 2) return false;
    const bool transpose_a = attributes[attr::MatMulFusion::transpose_a];
    const bool transpose_b = attributes[attr::MatMulFusion::transpose_b];
    const size_t rows = a[a.size() - (transpose_a ? 1 : 2)], depth = a[a.size() - (transpose_a ? 2 : 1)];
    const size_t b_depth = b[b.size() - (transpose_b ? 1 : 2)], columns = b[b.size() - (transpose_b ? 2 : 1)];
    const size_t count = Size(Out()) / (rows * columns);
    if (b_depth != depth || count * rows * columns != Size(Out())) return false;
    // Each operand must be one matrix for all matmuls of the batch, or one for each.
    const size_t a_count = Size(In(0)) / (rows * depth), b_count = Size(In(1)) / (depth * columns);
    if ((a_count != 1 && a_count != count) || (b_count != 1 && b_count != count)) return false;
    // Matmuls that share b are stacked into one with more rows.
    const size_t stacked = b_count == 1 && !transpose_a ? count : 1, stacks = a_count / stacked;
    const MatmulOperand left{stacks, rows * stacked, depth, transpose_a, {{stacks, rows * stacked * depth}}};
    const MatmulOperand right{b_count, depth, columns, transpose_b, {{b_count, depth * columns}}};
    step.matmul = {count / stacked, rows * stacked, depth, columns, left, right};
    return ReadClamp(attr::MatMulFusion::activation_type) && ReadBias();
  }

  bool MaxPool() {
    namespace pool = attr::MaxPoolFusion;
    const bool same_padding = attributes[pool::pad_mode] == kPadSame;
    const WindowAttributes window{attributes[pool::strides], {1, 1}, attributes[pool::pad], same_padding};
    if (attributes[pool::global] || attributes[pool::activation_type]) return false;
    return ReadWindow(In(0), Out(), attributes[pool::kernel_size], window) && x[3] == y[3];
  }

  // The node's inputs are x, y and dy.
  bool MaxPoolGradient() {
    namespace pool = attr::MaxPoolGrad;
    step.inputs = {In(0), In(2)};
    const WindowAttributes window{attributes[pool::strides], {1, 1}, {}, attributes[pool::pad_mode] == kPadSame};
    return ReadWindow(In(0), In(2), attributes[pool::kernel_size], window) && x[3] == values[In(2)].dims[3];
  }

  // One step computes a scale and a shift for each channel, and a second applies them.
  bool BatchNorm() {
    Step moments{Kind::kFixedMoments, step.node, {In(1), In(2), In(3), In(4)}, {}, step.label + "(statistics)"};
    if (!ArePerChannel(moments.inputs)) return false;
    if (train && UsesBatchStatistics(node)) {
      moments = {Kind::kBatchMoments, step.node, step.inputs, {Out(1), Out(2), Out(3), Out(4)}, moments.label};
      if (!ArePerChannel(moments.outputs)) return false;
    }
    step.inputs = {In(0), values.Add({2, x.back()})};
    moments.outputs.insert(moments.outputs.begin(), step.inputs[1]);
    earlier_steps.push_back(moments);
    return true;
  }

  bool BatchNormGradient() {
    step.outputs = node.outputs;
    const bool is_usual =
        attributes[attr::BatchNormGrad::is_training] && node.name.find("FusedBatchNormGradCPU") == std::string::npos;
    return is_usual && node.outputs.size() == 3 && x == ShapeOf(values[In(1)]) &&
           ArePerChannel({In(2), In(3), In(4), Out(1), Out(2)});
  }

  bool Bias() { return ArePerChannel({step.kind == Kind::kBias ? In(1) : Out()}); }

  // Only ReLU and ReLU6 become steps here, because they can be fused into layers. AddFormulas handles the others. The
  // gradient's node has its type in the same field.
  bool Activation() {
    const bool has_same_size = Size(node.inputs.back()) == Size(Out()) && node.inputs == step.inputs;
    return has_same_size && ReadClamp(attr::Activation::activation_type) && step.clamp != kNoClamp;
  }

  bool Add() {
    if (Size(In(0)) != Size(Out()) || !ReadClamp(attr::AddFusion::activation_type)) return false;
    const bool same_sizes = Size(In(1)) == Size(Out());
    // With one sample, a bias is as large as the result. The full sizes tell it from an input of the same shape.
    const bool is_broadcast = !same_sizes || values.FullSize(In(1)) != values.FullSize(Out());
    const Shape b = ShapeOf(values[In(1)]);
    if (is_broadcast && ArePerChannel({In(1)}) && !b.empty() && b.back() == y.back()) step.kind = Kind::kBias;
    return step.kind == Kind::kBias || same_sizes;
  }

  bool CrossEntropy() {
    step.inputs = node.inputs;
    return node.inputs.size() == 2 && x.size() == 2 && values[In(1)].type == kInt32 &&
           values[In(1)].ElementsNum() == x[0] &&
           Size(Out()) == (attributes[attr::SparseSoftmaxCrossEntropyWithLogits::is_grad] ? Size(In(0)) : 1);
  }

  uint32_t In(size_t position) const { return node.inputs[position]; }
  uint32_t Out(size_t position = 0) const { return node.outputs[position]; }
  size_t Size(uint32_t id) const { return values[id].ElementsNum(); }
  Shape Integers(size_t position) const { return IntegerInput(values, node, position); }
  // Whether each of the tensors has one element for each channel of x.
  bool ArePerChannel(const Ids &ids) const {
    return !x.empty() && AllOf(ids, [&](uint32_t id) { return values[id].ElementsNum() == x.back(); });
  }

  bool ReadClamp(ScalarField<int8_t> field) {
    const std::optional<Clamp> clamp = ClampOf(attributes[field]);
    if (clamp) step.clamp = *clamp;
    return clamp.has_value();
  }

  bool ReadBias() {
    step.inputs = node.inputs;
    step.has_bias = step.inputs.size() > 2;
    if (!step.has_bias) return true;
    return step.inputs.size() == 3 && values[In(2)].type == kFloat32 && values[In(2)].ElementsNum() == y.back();
  }

  // `input` and `output` are the images of the forward operation, and `size` is the window's.
  bool ReadWindow(uint32_t input, uint32_t output, const Shape &size, const WindowAttributes &window) {
    // Kernels make padded copies of an image, so windows may not reach absurdly far beyond it.
    constexpr int64_t kMaxGrowth = 4, kSlack = 64;
    const Shape from = ShapeOf(values[input]), to = ShapeOf(values[output]);
    const Shape pads = window.pads.empty() ? Shape(4) : window.pads;
    if (from.size() != 4 || to.size() != 4 || from[0] != to[0] || pads.size() != 4) return false;
    if (size.size() != 2 || window.stride.size() != 2 || window.dilation.size() < 2) return false;
    const size_t batch = from[0], in_channels = from[3], out_channels = to[3];
    step.window = {batch, in_channels, out_channels, 1, {}, {}, std::max(values.FullLength(output), batch)};
    for (int i = 0; i < 2; ++i) {
      const int length = from[1 + i], stride = window.stride[i], dilation = window.dilation[i];
      const int64_t span = (to[1 + i] - 1L) * stride + (size[i] - 1L) * dilation + 1;
      if (std::min({size[i], stride, dilation}) < 1 || span > kMaxGrowth * length + kSlack || stride > span + kSlack)
        return false;
      const int pad = window.same_padding ? std::max<int>(span - length, 0) / 2 : pads[2 * i];
      if (pad < 0 || pad > span) return false;
      WindowAxis &axis = i == 0 ? step.window.y : step.window.x;
      axis = {length, to[1 + i], size[i], stride, dilation, pad};
    }
    return true;
  }

  bool ReadFilters(uint32_t input, uint32_t filters, uint32_t output, const WindowAttributes &placement) {
    const Shape dims = ShapeOf(values[filters]);
    if (dims.size() != 4 || !ReadWindow(input, output, {dims[1], dims[2]}, placement)) return false;
    Window &window = step.window;
    window.groups = window.in_channels / dims[3];
    return window.groups * dims[3] == window.in_channels && window.out_channels == static_cast<size_t>(dims[0]) &&
           window.out_channels % window.groups == 0;
  }

  const Node &node;
  Values &values;
  const bool train;
  Step step;
  Steps earlier_steps = {};
  const FlatTable &attributes = node.attributes;
  const Shape x = ShapeOf(values[In(0)]), y = ShapeOf(values[Out()]);
};

struct Rule {
  Kind kind;
  size_t float_inputs;  // So many first inputs of the node must be float32. They are the step's inputs by default.
  bool (Lowering::*complete)() = &Lowering::View;
};

const std::map<std::string_view, Rule> kRules = {
    {"Reshape", {Kind::kView, 1}},
    {"Flatten", {Kind::kView, 1}},
    {"FlattenGrad", {Kind::kView, 1}},
    {"Squeeze", {Kind::kView, 1}},
    {"Unsqueeze", {Kind::kView, 1}},
    {"ExpandDims", {Kind::kView, 1}},
    {"Dropout", {Kind::kView, 1}},
    {"Transpose", {Kind::kTranspose, 1, &Lowering::Transpose}},
    {"TileFusion", {Kind::kBroadcast, 1, &Lowering::Tile}},
    {"PadFusion", {Kind::kPad, 1, &Lowering::Pad}},
    {"Gather", {Kind::kGather, 1, &Lowering::Gather}},
    {"ReduceFusion", {Kind::kBiasGradient, 1, &Lowering::Reduce}},
    {"Conv2DFusion", {Kind::kConvolution, 2, &Lowering::Convolution}},
    {"Conv2DBackpropFilterFusion", {Kind::kFilterGradient, 2, &Lowering::ConvolutionGradient}},
    {"Conv2DBackpropInputFusion", {Kind::kInputGradient, 2, &Lowering::ConvolutionGradient}},
    {"Conv2dTransposeFusion", {Kind::kInputGradient, 2, &Lowering::TransposedConvolution}},
    {"MatMulFusion", {Kind::kMatmul, 2, &Lowering::Matmul}},
    {"MaxPoolFusion", {Kind::kMaxPool, 1, &Lowering::MaxPool}},
    {"MaxPoolGrad", {Kind::kMaxPoolGradient, 3, &Lowering::MaxPoolGradient}},
    {"FusedBatchNorm", {Kind::kScaleAndShift, 5, &Lowering::BatchNorm}},
    {"BatchNormGrad", {Kind::kNormGradient, 5, &Lowering::BatchNormGradient}},
    {"BiasAdd", {Kind::kBias, 2, &Lowering::Bias}},
    {"BiasAddGrad", {Kind::kBiasGradient, 1, &Lowering::Bias}},
    {"Activation", {Kind::kClamp, 1, &Lowering::Activation}},
    {"ActivationGrad", {Kind::kClampGradient, 2, &Lowering::Activation}},
    {"AddFusion", {Kind::kAdd, 2, &Lowering::Add}},
    {"SparseSoftmaxCrossEntropyWithLogits", {Kind::kCrossEntropy, 1, &Lowering::CrossEntropy}},
};

// Returns the steps with which our kernels run the node, or none. All rules assume known shapes and no empty tensor.
Steps ApplyRule(const Node &node, uint32_t id, Values &values, Mode mode) {
  const auto entry = kRules.find(node.op);
  if (entry == kRules.end() || node.inputs.size() < entry->second.float_inputs) return {};
  const Rule &rule = entry->second;
  const Ids inputs(node.inputs.begin(), node.inputs.begin() + rule.float_inputs), outputs{node.outputs[0]};
  const auto is_float = [&](uint32_t tensor) { return values[tensor].type == kFloat32; };
  if (!HaveStaticSizes(values, node.inputs) || !HaveStaticSizes(values, outputs)) return {};
  Lowering lowering{node, values, mode == kTraining, {rule.kind, id, inputs, outputs, std::string(node.op)}};
  if (!AllOf(inputs, is_float) || !is_float(outputs[0]) || !(lowering.*rule.complete)()) return {};
  lowering.earlier_steps.push_back(lowering.step);
  return lowering.earlier_steps;
}

// Appends the steps of a recurrent layer's pass. The forward pass packs the weights first, and writes a tape if there
// is a backward pass.
void AddRecurrentPass(const FusedPass &pass, Values &values, Steps &steps) {
  using namespace recurrent;
  const Composite &layer = *pass.layer;
  const std::map<MSBridgeCellKind, std::string> labels{
      {kMSBridgeRnn, "RNN"}, {kMSBridgeGru, "GRU"}, {kMSBridgeLstm, "LSTM"}};
  const auto add = [&](Kind kind, const Ids &inputs, const Ids &outputs, const char *suffix) {
    steps.push_back({kind, pass.node, Present(inputs), outputs, labels.at(layer.cell.kind) + suffix});
    steps.back().layer = &layer;
  };
  Ids inputs = layer.operands;
  if (pass.is_backward) {
    const auto is_forward = [&](const Step &step) { return step.kind == Kind::kRecurrent && step.layer == &layer; };
    Step &forward = *std::find_if(steps.begin(), steps.end(), is_forward);
    forward.outputs.push_back(values.Add(Recurrent(layer, values).TapeShape()));
    inputs.insert(inputs.begin(), {forward.inputs[0], forward.outputs.back()});
    Append(inputs, layer.result_gradients);
    return add(Kind::kRecurrentGradient, inputs, pass.outputs, "Grad");
  }
  const Ids weights{std::exchange(inputs[kInputWeights], kNoTensor), std::exchange(inputs[kStateWeights], kNoTensor)};
  inputs.insert(inputs.begin(), values.Add(Recurrent(layer, values).PackedShape()));
  add(Kind::kPackRecurrent, weights, {inputs[0]}, "(packing)");
  add(Kind::kRecurrent, inputs, pass.outputs, "");
}

}  // namespace

void Lower(const Network &network, Program &program) {
  const FusedLayers &fused = network.fused_layers();
  const Ids &nodes = program.mode == kTraining ? fused.train_nodes() : fused.eval_nodes();
  std::vector<bool> is_read(program.values.size());
  for (uint32_t id : nodes) {
    const FusedPass *pass = fused.PassOf(id);
    for (uint32_t input : pass ? pass->inputs : program.graph.nodes[id].inputs) is_read[input] = true;
  }
  for (uint32_t id : nodes) {
    const FusedPass *pass = fused.PassOf(id);
    if (pass) AddRecurrentPass(*pass, program.values, program.steps);
    if (pass || network.IsPrecomputed(id)) continue;
    const Node &node = program.graph.nodes[id];
    Steps steps = ApplyRule(node, id, program.values, program.mode);
    // A rule may leave out an output, such as dropout's mask, only if nothing needs it.
    const auto is_missing = [&](uint32_t output) {
      const bool is_written = AnyOf(steps, [&](const Step &step) { return Contains(step.outputs, output); });
      return !is_written && (is_read[output] || !program.values.IsTemporary(output));
    };
    if (steps.empty() || AnyOf(node.outputs, is_missing))
      steps = {{Kind::kLibrary, id, node.inputs, node.outputs, std::string(node.op)}};
    std::move(steps.begin(), steps.end(), std::back_inserter(program.steps));
  }
}

}  // namespace bridge

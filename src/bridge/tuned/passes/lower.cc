// A rule for each operator that has a kernel of ours. Each checks the node's types, shapes and attributes, and returns
// no steps if the kernel does not cover them.
#include "tuned/passes/lower.h"

#include <map>
#include <utility>

#include "tuned/kernels/copying.h"
#include "tuned/kernels/recurrent.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// These are values of the file format's pad mode. Its default, 0, takes the padding from a list.
constexpr int8_t kPadSame = 1, kPadValid = 2;

// The attributes that place the windows of a convolution or a pool. Each list has the height first.
struct WindowAttributes {
  Shape stride, dilation;
  Shape pads;                 // Top, bottom, left and right, or empty for none.
  bool same_padding = false;  // The padding follows from the sizes, and `pads` is ignored.
};

Steps StepIf(bool condition, Step step) { return condition ? Steps{std::move(step)} : Steps{}; }

// The rules for one node.
class Lowering {
 public:
  Lowering(const Node &node, uint32_t id, Values &values, Mode mode)
      : node_(node), id_(id), values_(values), train_(mode == Mode::kTraining) {}

  Steps View() {
    const bool same_data = node_.op != "Dropout" || !train_;
    return StepIf(same_data && Size(In(0)) == Size(Out()) && values_.IsTemporary(Out()),
                  MakeStep(StepKind::kView, {In(0)}));
  }

  Steps Transpose() {
    const std::optional<Shape> order = node_.inputs.size() == 2 ? IntegersOf(values_, In(1)) : std::nullopt;
    Shape axes(Dims(In(0)).size());
    std::iota(axes.begin(), axes.end(), 0);
    if (!order || !std::is_permutation(order->begin(), order->end(), axes.begin(), axes.end())) return {};
    if (Permutation(Dims(In(0)), *order).is_identity()) return View();
    return {MakeStep(StepKind::kTranspose, {In(0)})};
  }

  Steps Tile() {
    const Shape from = Dims(In(0)), to = Dims(Out());
    const bool broadcasts =
        std::equal(from.begin(), from.end(), to.begin(), to.end(), [](int a, int b) { return a == 1 || a == b; });
    return StepIf(broadcasts && !Permutation::Broadcast(from, to).is_identity(),
                  MakeStep(StepKind::kBroadcast, {In(0)}));
  }

  // Only padding with a constant is covered, and no cropping.
  Steps Pad() {
    if (node_.inputs.size() != 2 || Attribute(attr::PadFusion::padding_mode)) return {};
    const Shape widths = IntegerInput(values_, node_, 1);
    if (widths.empty() || widths.size() != 2 * Dims(In(0)).size()) return {};
    return StepIf(AllOf(widths, [](int width) { return width >= 0; }), MakeStep(StepKind::kPad, node_.inputs));
  }

  // Only constant indices along an inner axis are covered, as a resize has them.
  Steps Gather() {
    if (node_.inputs.size() != 3) return {};
    const Shape indices = IntegerInput(values_, node_, 1), axis = IntegerInput(values_, node_, 2), dims = Dims(In(0));
    if (indices.empty() || axis.size() != 1 || axis[0] < 1 || axis[0] >= static_cast<int>(dims.size())) return {};
    const bool in_range = AllOf(indices, [&](int index) { return index >= 0 && index < dims[axis[0]]; });
    return StepIf(in_range, MakeStep(StepKind::kGather, node_.inputs));
  }

  // A sum over the leading axes is the same as a bias's gradient.
  Steps Reduce() {
    if (node_.inputs.size() != 2) return {};
    Shape axes = IntegerInput(values_, node_, 1);
    std::sort(axes.begin(), axes.end());
    const bool leading =
        !axes.empty() && axes[0] == 0 && axes.back() + 1U == axes.size() && axes.size() < Dims(In(0)).size();
    const bool sums =
        Attribute(attr::ReduceFusion::mode) == kReduceSum && !Attribute(attr::ReduceFusion::reduce_to_end);
    return StepIf(leading && sums, MakeStep(StepKind::kBiasGradient, {In(0)}));
  }

  Steps Convolution() {
    namespace conv = attr::Conv2DFusion;
    Step step = MakeStep(StepKind::kConvolution, node_.inputs);
    WindowAttributes window{Attribute(conv::stride), Attribute(conv::dilation), {}};
    if (!HasFloatInputs(node_.inputs.size()) || window.stride.size() != 2) return {};
    if (!ReadClamp(conv::activation_type, step) || !ReadBias(Dims(Out()).back(), step)) return {};
    if (Attribute(conv::pad_mode) != kPadValid) window.pads = Attribute(conv::pad_list);
    window.same_padding = Attribute(conv::pad_mode) == kPadSame;
    return WithFilters(step, In(0), In(1), Out(), window);
  }

  // The library's gradients read the last two strides, the first two dilations, and the pads whatever the mode.
  Steps ConvolutionGradient() {
    const bool of_filters = node_.op == "Conv2DBackpropFilterFusion";
    namespace filters = attr::Conv2DBackpropFilterFusion;
    namespace input = attr::Conv2DBackpropInputFusion;
    const Shape stride = Attribute(of_filters ? filters::stride : input::stride);
    const Shape dilation = Attribute(of_filters ? filters::dilation : input::dilation);
    const Shape pads = Attribute(of_filters ? filters::pad_list : input::pad_list);
    if (!HasFloatInputs(2) || stride.size() < 2) return {};
    const WindowAttributes window{{stride.end() - 2, stride.end()}, dilation, pads};
    if (of_filters)
      return WithFilters(MakeStep(StepKind::kFilterGradient, {In(0), In(1)}), In(1), Out(), In(0), window);
    return WithFilters(MakeStep(StepKind::kInputGradient, {In(0), In(1)}), Out(), In(1), In(0), window);
  }

  // It runs as the gradient of a convolution's input. With very few channels, the library's kernel is faster.
  Steps TransposedConvolution() {
    constexpr int kMinChannels = 4;
    namespace conv = attr::Conv2dTransposeFusion;
    Step step = MakeStep(StepKind::kInputGradient, node_.inputs);
    const WindowAttributes window{Attribute(conv::stride), Attribute(conv::dilation), Attribute(conv::pad_list)};
    const Shape output_paddings = Attribute(conv::output_paddings), dims = Dims(Out());
    if (Attribute(conv::group) != 1 || Attribute(conv::pad_mode) || window.stride.size() != 2) return {};
    if (AnyOf(output_paddings, [](int padding) { return padding != 0; })) return {};
    if (node_.inputs.size() < 2 || !HasFloatInputs(node_.inputs.size()) || dims.size() != 4) return {};
    if (dims[3] < kMinChannels) return {};
    if (!ReadClamp(conv::activation_type, step) || !ReadBias(dims[3], step)) return {};
    return WithFilters(step, Out(), In(1), In(0), window);
  }

  Steps Matmul() {
    Step step = MakeStep(StepKind::kMatmul, node_.inputs);
    if (node_.inputs.size() < 2 || !HasFloatInputs(node_.inputs.size())) return {};
    const Shape a = Dims(In(0)), b = Dims(In(1)), c = Dims(Out());
    if (a.size() < 2 || b.size() < 2 || c.size() < 2 || !ReadClamp(attr::MatMulFusion::activation_type, step) ||
        !ReadBias(c.back(), step))
      return {};
    const bool transpose_a = Attribute(attr::MatMulFusion::transpose_a),
               transpose_b = Attribute(attr::MatMulFusion::transpose_b);
    const size_t rows = a[a.size() - (transpose_a ? 1 : 2)];
    const size_t depth = a[a.size() - (transpose_a ? 2 : 1)];
    const size_t b_depth = b[b.size() - (transpose_b ? 1 : 2)];
    const size_t columns = b[b.size() - (transpose_b ? 2 : 1)];
    const size_t count = Size(Out()) / (rows * columns);
    if (b_depth != depth || count * rows * columns != Size(Out())) return {};
    // Each operand must be one matrix for all matmuls of the batch, or one for each.
    const auto is_one_or_each = [&](uint32_t id, size_t size) { return Size(id) == size || Size(id) == count * size; };
    if (!is_one_or_each(In(0), rows * depth) || !is_one_or_each(In(1), depth * columns)) return {};
    const size_t a_count = Size(In(0)) / (rows * depth), b_count = Size(In(1)) / (depth * columns);
    // Matmuls that share b are stacked into one with more rows.
    const size_t stacked = b_count == 1 && !transpose_a ? count : 1;
    const MatmulOperand left(a_count / stacked, rows * stacked, depth, transpose_a);
    const MatmulOperand right(b_count, depth, columns, transpose_b);
    step.matmul = {count / stacked, rows * stacked, depth, columns, left, right};
    return {step};
  }

  Steps MaxPool() {
    namespace pool = attr::MaxPoolFusion;
    if (Attribute(pool::global) || Attribute(pool::activation_type)) return {};
    const WindowAttributes window{
        Attribute(pool::strides), {1, 1}, Attribute(pool::pad), Attribute(pool::pad_mode) == kPadSame};
    return WithPool(MakeStep(StepKind::kMaxPool, {In(0)}), Out(), Attribute(pool::kernel_size), window);
  }

  // The node's inputs are x, y and dy.
  Steps MaxPoolGradient() {
    namespace pool = attr::MaxPoolGrad;
    if (!HasFloatInputs(3)) return {};
    const WindowAttributes window{Attribute(pool::strides), {1, 1}, {}, Attribute(pool::pad_mode) == kPadSame};
    return WithPool(MakeStep(StepKind::kMaxPoolGradient, {In(0), In(2)}), In(2), Attribute(pool::kernel_size), window);
  }

  // One step computes a scale and a shift for each channel, and a second applies them.
  Steps BatchNorm() {
    if (node_.inputs.size() != 5 || !HasFloatInputs(5) || !HaveChannelCount(In(0), {In(1), In(2), In(3), In(4)}))
      return {};
    const int channels = Dims(In(0)).back();
    Step moments = MakeStep(StepKind::kFixedMoments, {In(1), In(2), In(3), In(4)});
    moments.outputs.clear();
    if (train_ && UsesBatchStatistics(node_)) {
      moments = MakeStep(StepKind::kBatchMoments, node_.inputs);
      moments.outputs = {Out(1), Out(2), Out(3), Out(4)};
      if (!HaveChannelCount(In(0), moments.outputs)) return {};
    }
    const uint32_t coefficients = values_.Add({2, channels});
    moments.outputs.insert(moments.outputs.begin(), coefficients);
    moments.label += "(statistics)";
    return {moments, MakeStep(StepKind::kScaleAndShift, {In(0), coefficients})};
  }

  Steps BatchNormGradient() {
    const bool usual =
        Attribute(attr::BatchNormGrad::is_training) && node_.name.find("FusedBatchNormGradCPU") == std::string::npos;
    if (!usual || !HasFloatInputs(5) || node_.outputs.size() != 3 || Dims(In(0)) != Dims(In(1))) return {};
    Step step = MakeStep(StepKind::kNormGradient, {In(0), In(1), In(2), In(3), In(4)});
    step.outputs = node_.outputs;
    return StepIf(HaveChannelCount(In(1), {In(2), In(3), In(4), Out(1), Out(2)}), step);
  }

  Steps Bias() {
    if (!HasFloatInputs(2) || !HaveChannelCount(In(0), {In(1)})) return {};
    return {MakeStep(StepKind::kBias, {In(0), In(1)})};
  }

  Steps BiasGradient() { return StepIf(HaveChannelCount(In(0), {Out()}), MakeStep(StepKind::kBiasGradient, {In(0)})); }

  // Only ReLU and ReLU6 become steps here, because they can be fused into layers. AddFormulas handles the others.
  Steps Activation() {
    const bool forward = node_.op == "Activation";
    if (node_.inputs.size() > 2 || !HasFloatInputs(forward ? 1 : 2) || Size(node_.inputs.back()) != Size(Out()))
      return {};
    Step step = MakeStep(forward ? StepKind::kClamp : StepKind::kClampGradient, node_.inputs);
    const auto field = forward ? attr::Activation::activation_type : attr::ActivationGrad::activation_type;
    if (!ReadClamp(field, step) || step.clamp == Clamp::kNone) return {};
    return {step};
  }

  Steps Elementwise() {
    Step step = MakeStep(StepKind::kElementwise, node_.inputs);
    if (node_.inputs.size() != 2 || !HasFloatInputs(2) || Size(In(0)) != Size(Out()) ||
        !ReadClamp(attr::AddFusion::activation_type, step))
      return {};
    const bool adds = node_.op == "AddFusion";
    // With one sample, a bias is as large as the result. The full sizes tell it from an input of the same shape.
    const bool is_broadcast = Size(In(1)) != Size(Out()) || values_.FullSize(In(1)) != values_.FullSize(Out());
    const bool is_bias = adds && is_broadcast && HaveChannelCount(In(0), {In(1)}) && !Dims(In(1)).empty() &&
                         Dims(In(1)).back() == Dims(Out()).back();
    if (is_bias) step.kind = StepKind::kBias;
    const bool same_sizes = Size(In(1)) == Size(Out());
    return StepIf(is_bias || (same_sizes && (adds || step.clamp == Clamp::kNone)), step);
  }

  Steps CrossEntropy() {
    const Shape dims = Dims(In(0));
    const bool fits = node_.inputs.size() == 2 && dims.size() == 2 && values_[In(1)].type == kInt32 &&
                      Size(In(1)) == static_cast<size_t>(dims[0]) &&
                      Size(Out()) == (Attribute(attr::SparseSoftmaxCrossEntropyWithLogits::is_grad) ? Size(In(0)) : 1);
    return StepIf(fits, MakeStep(StepKind::kCrossEntropy, node_.inputs));
  }

  // Whether the node meets what all rules assume: known shapes, no empty tensor, and a float first input and output.
  bool IsOrdinary() const {
    return HaveStaticSizes(values_, node_.inputs) && HaveStaticSizes(values_, {Out()}) && HasFloatInputs(1) &&
           values_[Out()].type == kFloat32;
  }

 private:
  uint32_t In(size_t position) const { return node_.inputs[position]; }
  uint32_t Out(size_t position = 0) const { return node_.outputs[position]; }
  Shape Dims(uint32_t id) const { return ShapeOf(values_[id]); }
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  size_t FullBatch(uint32_t images) const { return std::max<size_t>(values_.FullLength(images), Dims(images)[0]); }
  Shape Attribute(ListField field) const { return node_.attributes[field]; }
  template <class T>
  T Attribute(ScalarField<T> field) const {
    return node_.attributes[field];
  }
  Step MakeStep(StepKind kind, Ids inputs) const {
    return {kind, id_, std::move(inputs), {Out()}, std::string(node_.op)};
  }

  // Whether the first `count` inputs exist and are float32.
  bool HasFloatInputs(size_t count) const {
    return node_.inputs.size() >= count && std::all_of(node_.inputs.begin(), node_.inputs.begin() + count,
                                                       [&](uint32_t id) { return values_[id].type == kFloat32; });
  }

  // Whether each of the others has one element for each channel of x.
  bool HaveChannelCount(uint32_t x, const Ids &others) const {
    return values_[x].rank && std::all_of(others.begin(), others.end(),
                                          [&](uint32_t id) { return Size(id) == static_cast<size_t>(Dims(x).back()); });
  }

  // These three copy attributes into the step, and return whether our kernels support them.
  bool ReadClamp(ScalarField<int8_t> field, Step &step) const {
    step.clamp = static_cast<Clamp>(Attribute(field));
    return IsValid(step.clamp);
  }

  bool ReadBias(size_t channels, Step &step) const {
    step.has_bias = step.inputs.size() == 3;
    return step.inputs.size() == 2 || (step.has_bias && Size(In(2)) == channels);
  }

  // `input` and `output` are the images of the forward operation, and `size` is the window's.
  bool ReadWindow(uint32_t input, uint32_t output, const Shape &size, const WindowAttributes &attributes,
                  Step &step) const {
    // Kernels make padded copies of an image, so windows may not reach absurdly far beyond it.
    constexpr int64_t kMaxGrowth = 4, kSlack = 64;
    const Shape x = Dims(input), y = Dims(output);
    const Shape pads = attributes.pads.empty() ? Shape(4) : attributes.pads;
    if (x.size() != 4 || y.size() != 4 || x[0] != y[0] || pads.size() != 4 || attributes.dilation.size() < 2)
      return false;
    step.window = {static_cast<size_t>(x[0]), static_cast<size_t>(x[3]), static_cast<size_t>(y[3]), 1, {}, {},
                   FullBatch(output)};
    for (int i = 0; i < 2; ++i) {
      const int length = x[1 + i], stride = attributes.stride[i], dilation = attributes.dilation[i];
      const int64_t span = (y[1 + i] - 1L) * stride + (size[i] - 1L) * dilation + 1;
      if (std::min({size[i], stride, dilation}) < 1 || span > kMaxGrowth * length + kSlack || stride > span + kSlack)
        return false;
      const int pad = attributes.same_padding ? std::max<int>(span - length, 0) / 2 : pads[2 * i];
      if (pad < 0 || pad > span) return false;
      WindowAxis &axis = i == 0 ? step.window.y : step.window.x;
      axis = {length, y[1 + i], size[i], stride, dilation, pad};
    }
    return true;
  }

  // These two complete the step with its window, or return no steps if the shapes do not agree.
  Steps WithPool(Step step, uint32_t output, const Shape &size, const WindowAttributes &attributes) const {
    if (size.size() != 2 || attributes.stride.size() != 2 || !ReadWindow(In(0), output, size, attributes, step))
      return {};
    return StepIf(step.window.in_channels == step.window.out_channels, step);
  }

  Steps WithFilters(Step step, uint32_t input, uint32_t filters, uint32_t output,
                    const WindowAttributes &attributes) const {
    const Shape dims = Dims(filters);
    if (dims.size() != 4 || !ReadWindow(input, output, {dims[1], dims[2]}, attributes, step)) return {};
    Window &window = step.window;
    window.groups = window.in_channels / dims[3];
    const bool fits = window.groups * dims[3] == window.in_channels &&
                      window.out_channels == static_cast<size_t>(dims[0]) && window.out_channels % window.groups == 0;
    return StepIf(fits, step);
  }

  const Node &node_;
  const uint32_t id_;
  Values &values_;
  const bool train_;
};

const std::map<std::string_view, Steps (Lowering::*)()> kRules = {
    {"Reshape", &Lowering::View},
    {"Flatten", &Lowering::View},
    {"FlattenGrad", &Lowering::View},
    {"Squeeze", &Lowering::View},
    {"Unsqueeze", &Lowering::View},
    {"ExpandDims", &Lowering::View},
    {"Dropout", &Lowering::View},
    {"Transpose", &Lowering::Transpose},
    {"TileFusion", &Lowering::Tile},
    {"ReduceFusion", &Lowering::Reduce},
    {"Conv2DFusion", &Lowering::Convolution},
    {"Conv2DBackpropFilterFusion", &Lowering::ConvolutionGradient},
    {"Conv2DBackpropInputFusion", &Lowering::ConvolutionGradient},
    {"Conv2dTransposeFusion", &Lowering::TransposedConvolution},
    {"PadFusion", &Lowering::Pad},
    {"Gather", &Lowering::Gather},
    {"MatMulFusion", &Lowering::Matmul},
    {"MaxPoolFusion", &Lowering::MaxPool},
    {"MaxPoolGrad", &Lowering::MaxPoolGradient},
    {"FusedBatchNorm", &Lowering::BatchNorm},
    {"BatchNormGrad", &Lowering::BatchNormGradient},
    {"BiasAdd", &Lowering::Bias},
    {"BiasAddGrad", &Lowering::BiasGradient},
    {"Activation", &Lowering::Activation},
    {"ActivationGrad", &Lowering::Activation},
    {"AddFusion", &Lowering::Elementwise},
    {"SubFusion", &Lowering::Elementwise},
    {"MulFusion", &Lowering::Elementwise},
    {"SparseSoftmaxCrossEntropyWithLogits", &Lowering::CrossEntropy},
};

// Appends a step that packs the layer's weights, and one for its forward pass.
void AddForwardPass(const FusedPass &pass, Values &values, Steps &steps) {
  using namespace recurrent;
  const std::map<MSBridgeCellKind, std::string> labels{
      {kMSBridgeRnn, "RNN"}, {kMSBridgeGru, "GRU"}, {kMSBridgeLstm, "LSTM"}};
  const std::string &label = labels.at(pass.layer->cell.kind);
  Ids inputs = pass.layer->operands;
  const Ids weights{std::exchange(inputs[kInputWeights], kNoTensor), std::exchange(inputs[kStateWeights], kNoTensor)};
  const uint32_t packed = values.Add(Recurrent(*pass.layer, values).PackedShape());
  inputs.insert(inputs.begin(), packed);
  steps.push_back({StepKind::kPackRecurrent, pass.node, weights, {packed}, label + "(packing)"});
  steps.back().layer = pass.layer;
  steps.push_back({StepKind::kRecurrent, pass.node, Present(inputs), pass.outputs, label});
  steps.back().layer = pass.layer;
}

// Appends the step of a layer's backward pass, and makes its forward step write a tape.
void AddBackwardPass(const FusedPass &pass, Values &values, Steps &steps) {
  Step &forward = *std::find_if(steps.begin(), steps.end(), [&](const Step &step) {
    return step.kind == StepKind::kRecurrent && step.layer == pass.layer;
  });
  const uint32_t tape = values.Add(Recurrent(*pass.layer, values).TapeShape());
  forward.outputs.push_back(tape);
  Step backward{
      StepKind::kRecurrentGradient, pass.node, {forward.inputs[0], tape}, pass.outputs, forward.label + "Grad"};
  for (const Ids &ids : {Present(pass.layer->operands), Present(pass.layer->result_gradients)})
    backward.inputs.insert(backward.inputs.end(), ids.begin(), ids.end());
  backward.layer = pass.layer;
  steps.push_back(std::move(backward));
}

}  // namespace

Steps Lower(const Graph &graph, const Network &network, Values &values, Mode mode) {
  const FusedLayers &fused = network.fused_layers();
  const Ids &nodes = mode == Mode::kTraining ? fused.train_nodes() : fused.eval_nodes();
  std::vector<bool> is_read(values.size());
  for (uint32_t id : nodes) {
    const FusedPass *pass = fused.PassOf(id);
    for (uint32_t input : pass ? pass->inputs : graph.nodes[id].inputs) is_read[input] = true;
  }
  Steps steps;
  for (uint32_t id : nodes) {
    if (const FusedPass *pass = fused.PassOf(id)) {
      const auto add_steps = pass->is_backward ? AddBackwardPass : AddForwardPass;
      add_steps(*pass, values, steps);
      continue;
    }
    if (network.IsPrecomputed(id)) continue;
    const Node &node = graph.nodes[id];
    Lowering lowering(node, id, values, mode);
    const auto rule = kRules.find(node.op);
    Steps lowered;
    if (rule != kRules.end() && lowering.IsOrdinary()) lowered = (lowering.*rule->second)();
    // A rule may leave out an output, such as dropout's mask, only if nothing needs it.
    const auto is_missing = [&](uint32_t output) {
      const bool is_written = AnyOf(lowered, [&](const Step &step) { return Contains(step.outputs, output); });
      return !is_written && (is_read[output] || !values.IsTemporary(output));
    };
    if (lowered.empty() || AnyOf(node.outputs, is_missing))
      lowered = {{StepKind::kLibrary, id, node.inputs, node.outputs, std::string(node.op)}};
    steps.insert(steps.end(), lowered.begin(), lowered.end());
  }
  return steps;
}

}  // namespace bridge

#include "tuned/passes/lower.h"

#include <map>

#include "tuned/kernels/copying.h"

namespace bridge {
namespace {

constexpr int8_t kSame = 1, kValid = 2;

class Lowering {
 public:
  Lowering(const Node &node, uint32_t id, Values &values, bool train)
      : node_(node), id_(id), values_(values), train_(train) {}

  Steps View() {
    const bool same_data = node_.op != "Dropout" || !train_;
    return same_data && Size(In(0)) == Size(Out()) && values_.IsTemporary(Out()) ? Steps{Make(Kind::kView, {In(0)})}
                                                                                 : Steps{};
  }

  Steps Transpose() {
    const std::optional<Shape> order = node_.inputs.size() == 2 ? IntegersOf(values_, In(1)) : std::nullopt;
    Shape axes(Dims(In(0)).size());
    for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis] = axis;
    if (!order || !std::is_permutation(order->begin(), order->end(), axes.begin(), axes.end())) return {};
    return Permutation(Dims(In(0)), *order).moves_nothing() ? View() : Steps{Make(Kind::kTranspose, {In(0)})};
  }

  Steps Tile() {
    const Shape from = Dims(In(0)), to = Dims(Out());
    const bool broadcasts =
        std::equal(from.begin(), from.end(), to.begin(), to.end(), [](int a, int b) { return a == 1 || a == b; });
    return broadcasts && !Permutation::Broadcast(from, to).moves_nothing() ? Steps{Make(Kind::kBroadcast, {In(0)})}
                                                                           : Steps{};
  }

  Steps Pad() {
    const Shape widths = node_.inputs.size() == 2 ? IntegersOf(values_, In(1)).value_or(Shape{}) : Shape{};
    const bool plain =
        !widths.empty() && widths.size() == 2 * Dims(In(0)).size() && !Get(attr::PadFusion::padding_mode);
    return plain && *std::min_element(widths.begin(), widths.end()) >= 0 ? Steps{Make(Kind::kPad, node_.inputs)}
                                                                         : Steps{};
  }

  // As in a resize.
  Steps Pick() {
    if (node_.inputs.size() != 3) return {};
    const Shape places = IntegersOf(values_, In(1)).value_or(Shape{}), dims = Dims(In(0));
    const Shape axis = IntegersOf(values_, In(2)).value_or(Shape{});
    if (places.empty() || axis.size() != 1 || axis[0] < 1 || axis[0] >= static_cast<int>(dims.size())) return {};
    const auto [least, most] = std::minmax_element(places.begin(), places.end());
    return *least >= 0 && *most < dims[axis[0]] ? Steps{Make(Kind::kPick, node_.inputs)} : Steps{};
  }

  // A sum over the leading axes.
  Steps Reduce() {
    constexpr int8_t kSum = 4;
    Shape axes = node_.inputs.size() == 2 ? IntegersOf(values_, In(1)).value_or(Shape{}) : Shape{};
    std::sort(axes.begin(), axes.end());
    const bool leading =
        !axes.empty() && axes[0] == 0 && axes.back() + 1U == axes.size() && axes.size() < Dims(In(0)).size();
    const bool plain = Get(attr::ReduceFusion::mode) == kSum && !Get(attr::ReduceFusion::reduce_to_end);
    return leading && plain ? Steps{Make(Kind::kBiasGradient, {In(0)})} : Steps{};
  }

  Steps Convolution() {
    Step step = Make(Kind::kConvolution, node_.inputs);
    namespace conv = attr::Conv2DFusion;
    const Shape stride = Get(conv::stride), dilation = Get(conv::dilation);
    if (!Floats(node_.inputs.size()) || stride.size() != 2 || !ReadClamp(conv::activation_type, step) ||
        !ReadBias(Dims(Out()).back(), step))
      return {};
    const int8_t mode = Get(conv::pad_mode);
    return WithWindow(step, In(0), In(1), Out(), stride, dilation, mode == kValid ? Shape{} : Get(conv::pad_list),
                      mode == kSame);
  }

  // The library's gradients read the last two strides, the first two dilations, and the pads whatever the mode.
  Steps ConvolutionGradient() {
    const bool of_filters = node_.op == "Conv2DBackpropFilterFusion";
    namespace filters = attr::Conv2DBackpropFilterFusion;
    namespace input = attr::Conv2DBackpropInputFusion;
    const Shape stride = Get(of_filters ? filters::stride : input::stride);
    const Shape dilation = Get(of_filters ? filters::dilation : input::dilation);
    const Shape pads = Get(of_filters ? filters::pad_list : input::pad_list);
    if (!Floats(2) || stride.size() < 2) return {};
    const Step step = Make(of_filters ? Kind::kFilterGradient : Kind::kInputGradient, {In(0), In(1)});
    return WithWindow(step, of_filters ? In(1) : Out(), of_filters ? Out() : In(1), In(0),
                      {stride.end() - 2, stride.end()}, dilation, pads, false);
  }

  // It is the gradient of a convolution's input. That way needs several images, and whole vectors of channels.
  Steps TransposedConvolution() {
    namespace conv = attr::Conv2dTransposeFusion;
    Step step = Make(Kind::kInputGradient, node_.inputs);
    const Shape stride = Get(conv::stride), more = Get(conv::output_paddings);
    const bool plain =
        Get(conv::group) == 1 && !Get(conv::pad_mode) && more == Shape(more.size()) && stride.size() == 2;
    if (!plain || !Floats(node_.inputs.size()) || Dims(Out()).size() != 4 || Dims(Out())[0] < 4 ||
        Dims(Out())[3] < 16 || !ReadClamp(conv::activation_type, step) || !ReadBias(Dims(Out()).back(), step))
      return {};
    return WithWindow(step, Out(), In(1), In(0), stride, Get(conv::dilation), Get(conv::pad_list), false);
  }

  Steps Product() {
    Step step = Make(Kind::kProduct, node_.inputs);
    if (node_.inputs.size() < 2 || !Floats(node_.inputs.size())) return {};
    const Shape a = Dims(In(0)), b = Dims(In(1)), c = Dims(Out());
    if (a.size() < 2 || b.size() < 2 || c.size() < 2 || !ReadClamp(attr::MatMulFusion::activation_type, step) ||
        !ReadBias(c.back(), step))
      return {};
    const bool turn_a = Get(attr::MatMulFusion::transpose_a), turn_b = Get(attr::MatMulFusion::transpose_b);
    const size_t rows = a.end()[turn_a ? -1 : -2], depth = a.end()[turn_a ? -2 : -1],
                 columns = b.end()[turn_b ? -2 : -1];
    const size_t count = Size(Out()) / (rows * columns);
    const auto whole = [&](uint32_t id, size_t size) { return Size(id) == size || Size(id) == count * size; };
    const bool fits = b.end()[turn_b ? -1 : -2] == static_cast<int>(depth) && count * rows * columns == Size(Out());
    if (!fits || !whole(In(0), rows * depth) || !whole(In(1), depth * columns)) return {};
    const size_t a_count = Size(In(0)) / (rows * depth), b_count = Size(In(1)) / (depth * columns);
    const size_t joined = b_count == 1 && !turn_a ? count : 1;
    step.factors = {count / joined,
                    rows * joined,
                    depth,
                    columns,
                    Factor(a_count / joined, rows * joined, depth, turn_a),
                    Factor(b_count, depth, columns, turn_b)};
    return {step};
  }

  Steps MaxPool() {
    const bool forward = node_.op == "MaxPoolFusion";
    namespace pool = attr::MaxPoolFusion;
    namespace gradient = attr::MaxPoolGrad;
    const Shape size = Get(forward ? pool::kernel_size : gradient::kernel_size);
    const Shape stride = Get(forward ? pool::strides : gradient::strides);
    if (!Floats(forward ? 1 : 3) || size.size() != 2 || stride.size() != 2) return {};
    if (forward && (Get(pool::global) || Get(pool::activation_type))) return {};
    Step step = forward ? Make(Kind::kMaxPool, {In(0)}) : Make(Kind::kMaxPoolGradient, {In(0), In(2)});
    const bool same = Get(forward ? pool::pad_mode : gradient::pad_mode) == kSame;
    const bool fits =
        SetWindow(step, In(0), forward ? Out() : In(2), size, stride, {1, 1}, forward ? Get(pool::pad) : Shape{}, same);
    return fits && step.window.inputs == step.window.outputs ? Steps{step} : Steps{};
  }

  Steps BatchNorm() {
    if (node_.inputs.size() != 5 || !Floats(5) || !PerChannel(In(0), {In(1), In(2), In(3), In(4)})) return {};
    const bool batch = train_ && UsesBatchStatistics(node_);
    if (batch && !PerChannel(In(0), {Out(1), Out(2), Out(3), Out(4)})) return {};
    const uint32_t coefficients = values_.Add({2, Dims(In(0)).back()});
    Step moments =
        batch ? Make(Kind::kBatchMoments, node_.inputs) : Make(Kind::kFixedMoments, {In(1), In(2), In(3), In(4)});
    moments.outputs = batch ? Ids{coefficients, Out(1), Out(2), Out(3), Out(4)} : Ids{coefficients};
    moments.label += "(statistics)";
    return {moments, Make(Kind::kScaleAndShift, {In(0), coefficients})};
  }

  Steps BatchNormGradient() {
    const bool usual =
        Get(attr::BatchNormGrad::is_training) && node_.name.find("FusedBatchNormGradCPU") == std::string::npos;
    if (!usual || !Floats(5) || node_.outputs.size() != 3 || Dims(In(0)) != Dims(In(1))) return {};
    Step step = Make(Kind::kNormGradient, {In(0), In(1), In(2), In(3), In(4)});
    step.outputs = node_.outputs;
    return PerChannel(In(1), {In(2), In(3), In(4), Out(1), Out(2)}) ? Steps{step} : Steps{};
  }

  Steps Bias() { return Floats(2) && PerChannel(In(0), {In(1)}) ? Steps{Make(Kind::kBias, {In(0), In(1)})} : Steps{}; }

  Steps BiasGradient() { return PerChannel(In(0), {Out()}) ? Steps{Make(Kind::kBiasGradient, {In(0)})} : Steps{}; }

  Steps Activation() {
    const bool forward = node_.op == "Activation";
    if (node_.inputs.size() > 2 || !Floats(forward ? 1 : 2) || Size(node_.inputs.back()) != Size(Out())) return {};
    Step step = Make(forward ? Kind::kClamp : Kind::kClampGradient, node_.inputs);
    const auto kind = forward ? attr::Activation::activation_type : attr::ActivationGrad::activation_type;
    return ReadClamp(kind, step) && step.clamp != Clamp::kNone ? Steps{step} : Steps{};
  }

  Steps Elementwise() {
    Step step = Make(Kind::kElementwise, node_.inputs);
    if (node_.inputs.size() != 2 || !Floats(2) || Size(In(0)) != Size(Out()) ||
        !ReadClamp(attr::AddFusion::activation_type, step))
      return {};
    const bool adds = node_.op == "AddFusion";
    if (adds && Size(In(1)) != Size(Out()) && PerChannel(In(0), {In(1)}) && Dims(In(1)).size() &&
        Dims(In(1)).back() == Dims(Out()).back()) {
      step.kind = Kind::kBias;
      return {step};
    }
    return Size(In(1)) == Size(Out()) && (adds || step.clamp == Clamp::kNone) ? Steps{step} : Steps{};
  }

  Steps CrossEntropy() {
    const Shape dims = Dims(In(0));
    const bool fits = node_.inputs.size() == 2 && dims.size() == 2 && values_[In(1)].type == kInt32 &&
                      Size(In(1)) == static_cast<size_t>(dims[0]) &&
                      Size(Out()) == (Get(attr::SparseSoftmaxCrossEntropyWithLogits::is_grad) ? Size(In(0)) : 1);
    return fits ? Steps{Make(Kind::kCrossEntropy, node_.inputs)} : Steps{};
  }

  // The shapes are known, no tensor is empty, and the first input and output are float32.
  bool IsPlain() const {
    const auto plain = [&](uint32_t id) { return !values_.IsDynamic(id) && Size(id) > 0; };
    return std::all_of(node_.inputs.begin(), node_.inputs.end(), plain) && plain(Out()) && Floats(1) &&
           values_[Out()].type == kFloat32;
  }

 private:
  uint32_t In(size_t position) const { return node_.inputs[position]; }
  uint32_t Out(size_t position = 0) const { return node_.outputs[position]; }
  Shape Dims(uint32_t id) const { return ShapeOf(values_[id]); }
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  Shape Get(ListField field) const { return node_.attributes[field]; }
  template <class T>
  T Get(ScalarField<T> field) const {
    return node_.attributes[field];
  }
  Step Make(Kind kind, Ids inputs) const { return {kind, id_, std::move(inputs), {Out()}, std::string(node_.op)}; }

  bool Floats(size_t count) const {
    return node_.inputs.size() >= count && std::all_of(node_.inputs.begin(), node_.inputs.begin() + count,
                                                       [&](uint32_t id) { return values_[id].type == kFloat32; });
  }

  bool PerChannel(uint32_t x, const Ids &others) const {
    return values_[x].rank && std::all_of(others.begin(), others.end(),
                                          [&](uint32_t id) { return Size(id) == static_cast<size_t>(Dims(x).back()); });
  }

  bool ReadClamp(ScalarField<int8_t> field, Step &step) const {
    step.clamp = static_cast<Clamp>(Get(field));
    return step.clamp == Clamp::kNone || step.clamp == Clamp::kRelu || step.clamp == Clamp::kRelu6;
  }

  bool ReadBias(size_t channels, Step &step) const {
    step.has_bias = step.inputs.size() == 3;
    return step.inputs.size() == 2 || (step.has_bias && Size(In(2)) == channels);
  }

  bool SetWindow(Step &step, uint32_t input, uint32_t output, const Shape &size, const Shape &stride,
                 const Shape &dilation, Shape pads, bool same) const {
    const Shape x = Dims(input), y = Dims(output);
    if (pads.empty()) pads.resize(4);
    if (x.size() != 4 || y.size() != 4 || x[0] != y[0] || pads.size() != 4 || dilation.size() < 2) return false;
    step.window = {static_cast<size_t>(x[0]), static_cast<size_t>(x[3]), static_cast<size_t>(y[3]), 1, {}, {}};
    for (int i = 0; i < 2; ++i) {
      const int64_t span = (y[1 + i] - 1L) * stride[i] + (size[i] - 1L) * dilation[i] + 1;
      if (std::min({size[i], stride[i], dilation[i]}) < 1 || span > 4L * x[1 + i] + 64 || stride[i] > span + 64)
        return false;
      Axis &axis = i ? step.window.x : step.window.y;
      axis = {x[1 + i],  y[1 + i],    size[i],
              stride[i], dilation[i], same ? std::max<int>(span - x[1 + i], 0) / 2 : pads[2 * i]};
      if (axis.pad < 0 || axis.pad > span) return false;
    }
    return true;
  }

  Steps WithWindow(Step step, uint32_t input, uint32_t filters, uint32_t output, const Shape &stride,
                   const Shape &dilation, const Shape &pads, bool same) const {
    const Shape dims = Dims(filters);
    if (dims.size() != 4 || !SetWindow(step, input, output, {dims[1], dims[2]}, stride, dilation, pads, same))
      return {};
    Window &window = step.window;
    window.groups = window.inputs / dims[3];
    const bool fits = window.groups * dims[3] == window.inputs && window.outputs == static_cast<size_t>(dims[0]) &&
                      window.outputs % window.groups == 0;
    return fits ? Steps{step} : Steps{};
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
    {"Gather", &Lowering::Pick},
    {"MatMulFusion", &Lowering::Product},
    {"MaxPoolFusion", &Lowering::MaxPool},
    {"MaxPoolGrad", &Lowering::MaxPool},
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

}  // namespace

std::optional<Shape> IntegersOf(const Values &values, uint32_t id) {
  const lite::Tensor &tensor = values[id];
  if (tensor.type != kInt32 || !tensor.data || tensor.category > lite::kConstScalar) return std::nullopt;
  const int *numbers = static_cast<const int *>(tensor.data);
  return Shape(numbers, numbers + tensor.ElementsNum());
}

Steps Lower(const Graph &graph, const Network &network, Values &values, const Ids &nodes, bool train) {
  std::vector<bool> read(values.size());
  for (uint32_t id : nodes) {
    for (uint32_t input : graph.nodes[id].inputs) read[input] = true;
  }
  Steps steps;
  for (uint32_t id : nodes) {
    if (network.IsPrecomputed(id)) continue;
    const Node &node = graph.nodes[id];
    Lowering lowering(node, id, values, train);
    const auto rule = kRules.find(node.op);
    Steps lowered = rule != kRules.end() && lowering.IsPlain() ? (lowering.*rule->second)() : Steps{};
    const bool complete = std::all_of(node.outputs.begin(), node.outputs.end(), [&](uint32_t output) {
      const bool written =
          std::any_of(lowered.begin(), lowered.end(), [&](const Step &step) { return Contains(step.outputs, output); });
      return written || (!read[output] && values.IsTemporary(output));
    });
    if (lowered.empty() || !complete) lowered = {{Kind::kLibrary, id, node.inputs, node.outputs, std::string(node.op)}};
    steps.insert(steps.end(), lowered.begin(), lowered.end());
  }
  return steps;
}

}  // namespace bridge

// Translates steps into formulas, one at a time and in run order.
//
// A step that only moves data (a slice, transpose, broadcast or reshape) is also remembered as a strided view of its
// source. Later steps read through that view if it suits their kernel, and else read the step's own result.
#include <cmath>
#include <map>

#include "tuned/passes/passes.h"

namespace bridge {
namespace {

using MaybeView = std::optional<StridedView>;

constexpr int kBool = kMSDataTypeNumberTypeBool;
// Shorter runs of contiguous memory, or fewer channels, would leave most of a vector empty.
constexpr size_t kMinRun = 8, kMinChannels = 16;
constexpr size_t kMaxRowWidth = 1 << 20;

const std::map<std::string_view, Opcode> kUnary = {{"Neg", Opcode::kNegative},  {"Abs", Opcode::kAbsolute},
                                                   {"Square", Opcode::kSquare}, {"Sqrt", Opcode::kSqrt},
                                                   {"Erf", Opcode::kErf},       {"ExpFusion", Opcode::kExp}};
const std::map<std::string_view, Opcode> kBinary = {
    {"AddFusion", Opcode::kAdd},    {"SubFusion", Opcode::kSubtract}, {"MulFusion", Opcode::kMultiply},
    {"DivFusion", Opcode::kDivide}, {"RealDiv", Opcode::kDivide},     {"Maximum", Opcode::kMaximum},
    {"Minimum", Opcode::kMinimum},  {"Greater", Opcode::kGreater},    {"GreaterEqual", Opcode::kGreaterEqual}};
// These are the file format's activation types.
constexpr int kFileSigmoid = 2, kFileLeakyRelu = 5, kFileTanh = 10, kFileHardSwish = 12, kFileHardSigmoid = 13;
constexpr int kFileHardTanh = 16, kFileGelu = 19;
// The opcodes of each activation and of its gradient.
const std::map<int, std::pair<Opcode, Opcode>> kActivations = {
    {kFileSigmoid, {Opcode::kSigmoid, Opcode::kSigmoidGradient}},
    {kFileLeakyRelu, {Opcode::kLeakyRelu, Opcode::kLeakyReluGradient}},
    {kFileTanh, {Opcode::kTanh, Opcode::kTanhGradient}},
    {kFileHardSwish, {Opcode::kHardSwish, Opcode::kHardSwishGradient}},
    {kFileHardSigmoid, {Opcode::kHardSigmoid, Opcode::kHardSigmoidGradient}},
    {kFileGelu, {Opcode::kGelu, Opcode::kGeluGradient}}};

// Whether the view's innermost axis is contiguous or broadcast, and long enough for vectors.
bool IsVectorizable(const StridedView &view) {
  return view.axes.Inner().step <= 1 && (view.axes.size() <= 1 || view.axes.Inner().size >= kMinRun);
}

MaybeView Unchanged(const StridedView &view) { return view; }

// Returns the same matrices inside the view's source, or nothing if the kernels could not follow those strides.
std::optional<MatmulOperand> Through(const StridedView &view, MatmulOperand operand) {
  const int count = operand.count, rows = operand.rows, columns = operand.columns;
  const auto parts = view.axes.Split(operand.transposed ? Shape{count, columns, rows} : Shape{count, rows, columns});
  if (!parts) return std::nullopt;
  const Strides &down = (*parts)[operand.transposed ? 2 : 1], &across = (*parts)[operand.transposed ? 1 : 2];
  // The kernels need evenly spaced rows and columns, and one of the two contiguous.
  if (down.size() > 1 || across.size() > 1) return std::nullopt;
  operand.offset = view.offset;
  operand.matrices = (*parts)[0];
  if (!down.empty()) operand.row_step = down[0].step;
  if (!across.empty()) operand.column_step = across[0].step;
  return std::min(operand.row_step, operand.column_step) == 1 ? std::optional(operand) : std::nullopt;
}

class Translator {
 public:
  explicit Translator(Program &program)
      : graph_(program.graph), values_(program.values), owners_(Usage(program).owners) {}

  // Appends the step to `steps`, with a formula if it can have one.
  void Add(Step step) {
    step_ = &step;
    node_ = &graph_.nodes[step.node];
    for (uint32_t id : step.outputs) views_.erase(id);  // Logits that are overwritten no longer equal their source.
    if (ChangesState(graph_, step)) Append(overwritten_, WrittenInputs(*node_));
    if (step.outputs.size() == 1 && HaveStaticSizes(values_, step.outputs) && HaveStaticSizes(values_, step.inputs)) {
      if (step.kind == StepKind::kLibrary && node_->op == "Concat" && TryAddConcatCopies()) return;
      Translate();
    }
    steps.push_back(std::move(step));
  }

  Steps steps;

 private:
  uint32_t In(size_t position) const { return step_->inputs[position]; }
  uint32_t Out() const { return step_->outputs[0]; }
  size_t InputCount() const { return step_->inputs.size(); }
  Shape Dims(uint32_t id) const { return ShapeOf(values_[id]); }
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  bool InputIs(size_t position, int type) const { return values_[In(position)].type == type; }
  bool InputsAreFloats() const {
    return AllOf(step_->inputs, [&](uint32_t id) { return values_[id].type == kFloat32; });
  }
  Shape Integers(size_t position) const { return IntegerInput(values_, *node_, position); }

  // Returns transform(a view of the tensor) if the reader `accepts` that. It first tries the view into the tensor's
  // source, unless that has been overwritten since, and then the tensor's own memory.
  template <class Transform, class Accepts>
  MaybeView Read(uint32_t id, Transform transform, Accepts accepts) const {
    if (const auto known = views_.find(owners_[id]); known != views_.end() && !IsOverwritten(known->second.id)) {
      const MaybeView view = transform(known->second);
      if (view && accepts(*view)) return view;
    }
    const MaybeView view = transform(StridedView::Contiguous(values_, owners_[id]));
    return view && accepts(*view) ? view : std::nullopt;
  }

  bool IsOverwritten(uint32_t id) const { return values_.IsWritten(id) && Contains(overwritten_, id); }

  // Returns a view of the input at `position`, broadcast to the output's shape.
  MaybeView Operand(size_t position) const {
    const uint32_t id = In(position);
    const auto broadcast = [&](const StridedView &view) {
      return Size(id) == Size(Out()) ? view : view.Broadcast(Dims(id), Dims(Out()));
    };
    return Read(id, broadcast, IsVectorizable);
  }

  // Returns a view that repeats one row of the second input, which has a number for each channel, over the output.
  MaybeView PerChannel(size_t row) const {
    const size_t channels = Dims(Out()).back();
    if (channels < kMinChannels) return std::nullopt;
    return StridedView{owners_[In(1)], row * channels, {{Size(Out()) / channels, 0}, {channels, 1}}};
  }

  // Gives the step a formula, and makes its inputs the operands' tensors, unless an operand is missing.
  void SetFormula(Opcode opcode, const std::vector<MaybeView> &operands, float alpha = 0, float beta = 0) {
    Formula formula{opcode, {}, StridedView::Contiguous(values_, Out()), Size(Out()), alpha, beta};
    Ids inputs;
    for (const MaybeView &operand : operands) {
      if (!operand) return;
      formula.operands.push_back(*operand);
      inputs.push_back(operand->id);
    }
    step_->inputs = inputs;
    step_->formula = formula;
  }

  void SetClampedFormula(Opcode opcode, const std::vector<MaybeView> &operands, Clamp clamp) {
    SetFormula(opcode, operands);
    if (step_->formula) step_->formula->clamp = clamp;
  }

  // Does the same for a formula that reads its one input in contiguous rows of that width.
  void SetRowFormula(Opcode opcode, size_t width, float alpha = 0, size_t segment = 0) {
    if (width < kMinRun || width > kMaxRowWidth) return;
    const size_t size = Size(In(0));
    const auto has_whole_rows = [&](const StridedView &view) {
      return view.axes.Inner().step == 1 && view.axes.Inner().size % width == 0;
    };
    SetFormula(opcode, {Read(In(0), Unchanged, has_whole_rows)}, alpha);
    if (!step_->formula) return;
    step_->formula->size = size;
    step_->formula->width = width;
    step_->formula->segment = segment;
  }

  // Remembers the output as a view of the input. The step stays as a copy, for readers that cannot use the view.
  template <class Transform>
  void SetView(Transform transform) {
    const MaybeView view = Read(In(0), transform, [](const StridedView &) { return true; });
    if (view) views_.insert_or_assign(Out(), *view);
    SetFormula(Opcode::kCopy, {Read(In(0), transform, IsVectorizable)});
  }

  void SetBroadcastView() {
    SetView([&](const StridedView &view) { return view.Broadcast(Dims(In(0)), Dims(Out())); });
  }

  void Translate() {
    const Clamp clamp = step_->clamp;
    switch (step_->kind) {
      case StepKind::kMatmul:
        ReadThroughViews(0, step_->matmul.a);
        if (!step_->packed) ReadThroughViews(1, step_->matmul.b);
        return;
      case StepKind::kPack:
        if (step_->matmul.count) ReadThroughViews(0, step_->matmul.b);
        return;
      case StepKind::kTranspose:
        return SetView([&](const StridedView &view) { return view.Transposed(Dims(In(0)), Integers(1)); });
      case StepKind::kBroadcast:
        return SetBroadcastView();
      case StepKind::kBias:
        return SetClampedFormula(Opcode::kAdd, {Operand(0), PerChannel(0)}, clamp);
      case StepKind::kScaleAndShift:
        return SetClampedFormula(Opcode::kMultiplyAdd, {Operand(0), PerChannel(0), PerChannel(1)}, clamp);
      case StepKind::kAdd:
        return SetClampedFormula(Opcode::kAdd, {Operand(0), Operand(1)}, clamp);
      case StepKind::kClamp:
        return SetFormula(Opcode::kClamp, {Operand(0)}, clamp.low, clamp.high);
      case StepKind::kClampGradient: {
        // Seen from ReLU6's output, exactly 6 counts as clamped. That is wrong only for an input of exactly 6.
        const float high = step_->reads_clamped ? std::nextafter(clamp.high, 0.f) : clamp.high;
        return SetFormula(Opcode::kClampGradient, {Operand(0), Operand(1)}, clamp.low, high);
      }
      case StepKind::kTanh:
        return SetFormula(Opcode::kTanh, {Operand(0)});
      case StepKind::kBiasGradient:
        return TranslateSum(Size(In(0)) / Size(Out()), Size(Out()), kReduceSum);
      case StepKind::kLibrary:
        return TranslateNode();
      default:
        return;
    }
  }

  // Lets a matmul read an operand from the source of a slice or transpose, if its kernels can follow those strides.
  void ReadThroughViews(size_t position, MatmulOperand &operand) {
    const auto is_readable = [&](const StridedView &view) { return Through(view, operand).has_value(); };
    const MaybeView view = Read(In(position), Unchanged, is_readable);
    if (!view) return;
    operand = *Through(*view, operand);
    step_->inputs[position] = view->id;
  }

  // Translates a node that lowering left to the library's kernel.
  void TranslateNode() {
    const std::string_view op = node_->op;
    const int type = values_[Out()].type;
    if (type != kFloat32 && type != kBool) return;
    if (node_->Is({"Reshape", "Squeeze", "Unsqueeze"})) {
      if (InputIs(0, type) && Size(In(0)) == Size(Out())) SetView(Unchanged);
    } else if (op == "TileFusion") {
      if (InputIs(0, type)) SetBroadcastView();
    } else if (op == "SliceFusion") {
      if (InputIs(0, type)) TranslateSlice();
    } else if (kBinary.count(op)) {
      TranslateBinary(kBinary.at(op));
    } else if (type == kFloat32 && InputCount() > 0) {
      TranslateFloatNode();
    }
  }

  void TranslateFloatNode() {
    const std::string_view op = node_->op;
    if (op == "Cast" && InputIs(0, kBool)) return SetFormula(Opcode::kCopy, {Operand(0)});
    if (op == "Where") return TranslateWhere();
    if (op == "ReduceFusion" && InputIs(0, kFloat32)) return TranslateReduce();
    if (!InputsAreFloats() || Size(In(0)) != Size(Out())) return;
    if (op == "Activation" || op == "ActivationGrad") return TranslateActivation();
    if (op == "DropoutGrad") return TranslateDropoutGradient();
    if (op == "Softmax") return TranslateSoftmax();
    if (op == "ExpFusion" && !IsNaturalExp()) return;
    if (kUnary.count(op) && InputCount() == 1) SetFormula(kUnary.at(op), {Operand(0)});
  }

  // The operator computes base ^ (scale * x + shift), where a base of -1 stands for e.
  bool IsNaturalExp() const {
    namespace exp = attr::ExpFusion;
    const FlatTable &attributes = node_->attributes;
    return attributes[exp::base] == -1 && attributes[exp::scale] == 1 && attributes[exp::shift] == 0;
  }

  void TranslateSlice() {
    const Shape axes = node_->attributes[attr::SliceFusion::axes];
    const bool lists_all_axes =
        !axes.empty() && axes[0] == 0 && axes.size() == Dims(In(0)).size() && std::is_sorted(axes.begin(), axes.end());
    if (lists_all_axes)
      SetView([&](const StridedView &view) { return view.Sliced(Dims(In(0)), Integers(1), Dims(Out())); });
  }

  void TranslateBinary(Opcode opcode) {
    const bool has_activation = node_->Is({"AddFusion", "SubFusion", "MulFusion", "DivFusion"});
    const auto clamp = ClampOf(has_activation ? node_->attributes[attr::AddFusion::activation_type] : kNoActivation);
    const bool compares = opcode == Opcode::kGreater || opcode == Opcode::kGreaterEqual;
    if (InputCount() == 2 && InputsAreFloats() && clamp && values_[Out()].type == (compares ? kBool : kFloat32))
      SetClampedFormula(opcode, {Operand(0), Operand(1)}, *clamp);
  }

  void TranslateWhere() {
    if (InputCount() != 3 || !InputIs(0, kBool) || !InputIs(1, kFloat32) || !InputIs(2, kFloat32)) return;
    const auto is_scalar_or_full = [&](uint32_t id) { return Size(id) == 1 || Size(id) == Size(Out()); };
    if (AllOf(step_->inputs, is_scalar_or_full)) SetFormula(Opcode::kSelect, {Operand(0), Operand(1), Operand(2)});
  }

  void TranslateDropoutGradient() {
    if (InputCount() != 2 || Size(In(1)) != Size(Out())) return;
    const float keep = node_->attributes[attr::DropoutGrad::keep_prob];
    if (keep > 0 && keep < 1) SetFormula(Opcode::kScaledMultiply, {Operand(0), Operand(1)}, 1 / keep);
  }

  void TranslateSoftmax() {
    const Shape axes = node_->attributes[attr::Softmax::axis], dims = Dims(Out());
    const bool is_last_axis = axes.size() == 1 && !dims.empty() && (axes[0] == -1 || axes[0] + 1U == dims.size());
    if (is_last_axis) SetRowFormula(Opcode::kSoftmax, dims.back());
  }

  // The gradient's node has its type and alpha in the same fields as the activation's.
  void TranslateActivation() {
    namespace activation = attr::Activation;
    const FlatTable &attributes = node_->attributes;
    const bool forward = node_->op == "Activation";
    if (InputCount() != (forward ? 1 : 2) || Size(step_->inputs.back()) != Size(Out())) return;
    if (forward && attributes[activation::activation_type] == kFileHardTanh) {
      const float low = attributes[activation::min_val], high = attributes[activation::max_val];
      if (low < high && low != std::numeric_limits<float>::min())
        return SetFormula(Opcode::kClamp, {Operand(0)}, low, high);
    }
    const auto opcodes = kActivations.find(attributes[activation::activation_type]);
    if (opcodes == kActivations.end() || (forward && attributes[activation::approximate])) return;
    const auto [function, gradient] = opcodes->second;
    const float alpha = attributes[activation::alpha];
    if (forward) return SetFormula(function, {Operand(0)}, alpha);
    const bool has_dy_second = function == Opcode::kSigmoid || function == Opcode::kTanh;
    SetFormula(gradient, {Operand(has_dy_second ? 1 : 0), Operand(has_dy_second ? 0 : 1)}, alpha);
  }

  // Handles a sum or a mean over neighbouring axes.
  void TranslateReduce() {
    const int8_t mode = node_->attributes[attr::ReduceFusion::mode];
    const Shape axes = Integers(1), dims = Dims(In(0));
    if ((mode != kReduceMean && mode != kReduceSum) || node_->attributes[attr::ReduceFusion::reduce_to_end] ||
        axes.empty())
      return;
    size_t count = 1, width = 1;
    const int rank = dims.size();
    for (int axis = 0; axis < rank; ++axis) {
      if (AnyOf(axes, [&](int listed) { return listed == axis || listed == axis - rank; })) {
        if (dims[axis] > 1 && width > 1) return;  // A kept axis lies between two reduced ones.
        count *= dims[axis];
      } else if (count > 1) {
        width *= dims[axis];
      }
    }
    if (Size(Out()) * count == Size(In(0))) TranslateSum(count, width, mode);
  }

  // Handles a sum or a mean over the middle axis of an input of the shape [any, count, width].
  void TranslateSum(size_t count, size_t width, int8_t mode) {
    if (count == 1 && Size(In(0)) == Size(Out())) return SetView(Unchanged);
    if (step_->kind == StepKind::kBiasGradient && width < kMinChannels) return;
    const float divisor = mode == kReduceMean ? count : 1;
    if (width == 1) return SetRowFormula(Opcode::kRowSum, count, divisor);
    SetRowFormula(Opcode::kColumnSum, width, divisor, /*segment=*/count);
  }

  // Appends, in place of a concatenation, a step for each input that copies it into its slice of the output.
  bool TryAddConcatCopies() {
    const Shape dims = Dims(Out());
    const int64_t rank = dims.size();
    int64_t axis = node_->attributes[attr::Concat::axis];
    if (axis < 0) axis += rank;
    if (!InputsAreFloats() || values_[Out()].type != kFloat32 || axis < 0 || axis >= rank) return false;
    Steps copies;
    Shape starts(rank);
    for (uint32_t id : step_->inputs) {
      const MaybeView to = StridedView::Contiguous(values_, Out()).Sliced(dims, starts, Dims(id));
      const MaybeView from = Read(id, Unchanged, IsVectorizable);
      if (!to || !IsVectorizable(*to) || !from) return false;
      Step &copy = copies.emplace_back(Step{StepKind::kLibrary, step_->node, {from->id}, {Out()}, step_->label});
      copy.formula = {Opcode::kCopy, {*from}, *to, Size(id)};
      starts[axis] += Dims(id)[axis];
    }
    steps.insert(steps.end(), copies.begin(), copies.end());
    return true;
  }

  const Graph &graph_;
  Values &values_;
  const Ids owners_;                       // See Usage.
  Ids overwritten_;                        // The weights and states that the steps so far have changed.
  std::map<uint32_t, StridedView> views_;  // Where the elements of each data-moving step's result lie in its source.
  Step *step_ = nullptr;                   // The step that is being translated.
  const Node *node_ = nullptr;
};

}  // namespace

void AddFormulas(Program &program) {
  Translator translator(program);
  for (Step &step : program.steps) translator.Add(std::move(step));
  program.steps = std::move(translator.steps);
}

}  // namespace bridge

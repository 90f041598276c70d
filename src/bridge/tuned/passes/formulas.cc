#include "tuned/passes/formulas.h"

#include <cmath>
#include <map>

#include "session/roles.h"
#include "tuned/passes/lower.h"

namespace bridge {
namespace {

constexpr int kBool = kMSDataTypeNumberTypeBool;
// Shorter runs of memory leave most of a vector empty.
constexpr size_t kLeastRun = 8, kLeastChannels = 16, kLongestRow = 1 << 20;

const std::map<std::string_view, Code> kUnary = {{"Neg", Code::kNegative},  {"Abs", Code::kAbsolute},
                                                 {"Square", Code::kSquare}, {"Sqrt", Code::kSqrt},
                                                 {"Erf", Code::kErf},       {"ExpFusion", Code::kExp}};
const std::map<std::string_view, Code> kBinary = {
    {"AddFusion", Code::kAdd},    {"SubFusion", Code::kSubtract}, {"MulFusion", Code::kMultiply},
    {"DivFusion", Code::kDivide}, {"RealDiv", Code::kDivide},     {"Maximum", Code::kMaximum},
    {"Minimum", Code::kMinimum},  {"Greater", Code::kGreater},    {"GreaterEqual", Code::kGreaterEqual}};
// By the file's activation type: the function and its gradient.
const std::map<int, std::pair<Code, Code>> kActivations = {{2, {Code::kSigmoid, Code::kSigmoidGradient}},
                                                           {5, {Code::kLeaky, Code::kLeakyGradient}},
                                                           {10, {Code::kTanh, Code::kTanhGradient}},
                                                           {12, {Code::kHardSwish, Code::kHardSwishGradient}},
                                                           {13, {Code::kHardSigmoid, Code::kHardSigmoidGradient}},
                                                           {19, {Code::kGelu, Code::kGeluGradient}}};
constexpr int kHardTanh = 16;

bool IsSmooth(const Strided &view) {
  return view.axes.Inner().step <= 1 && (view.axes.size() <= 1 || view.axes.Inner().size >= kLeastRun);
}

class Translator {
 public:
  Translator(const Graph &graph, Values &values) : graph_(graph), values_(values), roots_(values.size()) {
    std::iota(roots_.begin(), roots_.end(), 0);
  }

  void Add(Step step) {
    step_ = &step;
    node_ = &graph_.nodes[step.node];
    if (step.kind == Kind::kView) roots_[Out()] = roots_[In(0)];
    if (step.kind == Kind::kLibrary || step.kind == Kind::kBatchMoments) {
      for (uint32_t id : WrittenInputs(*node_)) overwritten_.push_back(id);
    }
    if (IsPlain()) {
      if (step.kind == Kind::kProduct || step.kind == Kind::kPack) ReadFactors(step);
      if (step.kind == Kind::kLibrary && node_->op == "Concat" && AddParts()) return;
      Translate();
    }
    steps.push_back(std::move(step));
  }

  Steps steps;

 private:
  uint32_t In(size_t position) const { return step_->inputs[position]; }
  uint32_t Out() const { return step_->outputs[0]; }
  size_t Count() const { return step_->inputs.size(); }
  Shape Dims(uint32_t id) const { return ShapeOf(values_[id]); }
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  bool Has(int type, size_t first = 0, size_t end = -1) const {
    return std::all_of(step_->inputs.begin() + first, step_->inputs.begin() + std::min(end, Count()),
                       [&](uint32_t id) { return values_[id].type == type; });
  }
  Shape Integers(size_t position) const {
    return position < node_->inputs.size() ? IntegersOf(values_, node_->inputs[position]).value_or(Shape{}) : Shape{};
  }

  bool IsPlain() const {
    const auto plain = [&](uint32_t id) { return !values_.IsDynamic(id) && Size(id) > 0; };
    return step_->outputs.size() == 1 && plain(Out()) && std::all_of(step_->inputs.begin(), step_->inputs.end(), plain);
  }

  // What `derive` makes of the tensor: of what that was made from if the result `suits`, or else of its own memory.
  template <class Derive, class Suits>
  std::optional<Strided> Read(uint32_t id, Derive derive, Suits suits) const {
    const auto known = views_.find(roots_[id]);
    if (known != views_.end() && !(values_.IsWritten(known->second.id) && Contains(overwritten_, known->second.id))) {
      if (const std::optional<Strided> view = derive(known->second); view && suits(*view)) return view;
    }
    const std::optional<Strided> view = derive(Strided::Whole(values_, roots_[id]));
    return view && suits(*view) ? view : std::nullopt;
  }

  std::optional<Strided> Operand(uint32_t id) const {
    const auto broadcast = [&](const Strided &view) {
      return Size(id) == Size(Out()) ? view : view.Broadcast(Dims(id), Dims(Out()));
    };
    return Read(id, broadcast, IsSmooth);
  }

  // One of several lists of numbers, each with one for every channel.
  std::optional<Strided> Channels(uint32_t id, int list = 0) const {
    const int channels = Dims(Out()).back();
    if (channels < static_cast<int>(kLeastChannels)) return std::nullopt;
    Strided view{roots_[id], static_cast<size_t>(list * channels), {}};
    view.axes.Append({Size(Out()) / channels, 0});
    view.axes.Append({static_cast<size_t>(channels), 1});
    return view;
  }

  Formula *Set(Code code, const std::vector<std::optional<Strided>> &operands, float first = 0, float second = 0) {
    Formula formula{code, {}, Strided::Whole(values_, Out()), Size(Out()), first, second};
    Ids inputs;
    for (const std::optional<Strided> &operand : operands) {
      if (!operand) return nullptr;
      formula.operands.push_back(*operand);
      inputs.push_back(operand->id);
    }
    step_->inputs = inputs;
    return &step_->formula.emplace(formula);
  }

  void SetClamped(Code code, const std::vector<std::optional<Strided>> &operands, Clamp clamp) {
    if (Formula *formula = Set(code, operands)) formula->clamp = clamp;
  }

  void Translate() {
    const Clamp clamp = step_->clamp;
    const Bounds bounds(clamp);
    switch (step_->kind) {
      case Kind::kTranspose:
        return Move([&](const Strided &view) { return view.Transposed(Dims(In(0)), Integers(1)); });
      case Kind::kBroadcast:
        return Move([&](const Strided &view) { return view.Broadcast(Dims(In(0)), Dims(Out())); });
      case Kind::kBias:
        return SetClamped(Code::kAdd, {Operand(In(0)), Channels(In(1))}, clamp);
      case Kind::kScaleAndShift:
        return SetClamped(Code::kMultiplyAdd, {Operand(In(0)), Channels(In(1)), Channels(In(1), 1)}, clamp);
      case Kind::kElementwise:
        return SetClamped(kBinary.at(node_->op), {Operand(In(0)), Operand(In(1))}, clamp);
      case Kind::kClamp:
        Set(Code::kClamp, {Operand(In(0))}, bounds.low, bounds.high);
        return;
      case Kind::kClampGradient:
        // An output of exactly 6 was clamped, unless the input was exactly 6.
        Set(Code::kClampGradient, {Operand(In(0)), Operand(In(1))}, bounds.low,
            step_->reads_clamped ? std::nextafter(bounds.high, 0.f) : bounds.high);
        return;
      case Kind::kTanh:
        Set(Code::kTanh, {Operand(In(0))});
        return;
      case Kind::kBiasGradient:
        return Sum(Size(In(0)) / Size(Out()), Size(Out()), false);
      case Kind::kLibrary:
        return TranslateNode();
      default:
        return;
    }
  }

  void TranslateNode() {
    const std::string_view op = node_->op;
    const int type = values_[Out()].type;
    if (type != kFloat32 && type != kBool) return;
    if (node_->Is({"Reshape", "Squeeze", "Unsqueeze"}) && Has(type, 0, 1) && Size(In(0)) == Size(Out()))
      return Move([](const Strided &view) { return std::optional(view); });
    if (op == "TileFusion" && Has(type, 0, 1))
      return Move([&](const Strided &view) { return view.Broadcast(Dims(In(0)), Dims(Out())); });
    if (op == "SliceFusion" && Has(type, 0, 1)) {
      const Shape axes = node_->attributes[attr::SliceFusion::axes];
      if (axes.size() == Dims(In(0)).size() && std::is_sorted(axes.begin(), axes.end()) && !axes.empty() && !axes[0])
        Move([&](const Strided &view) { return view.Sliced(Dims(In(0)), Integers(1), Dims(Out())); });
    } else if (const auto binary = kBinary.find(op); binary != kBinary.end()) {
      const bool fuses = op.find("Fusion") != op.npos, compares = binary->second >= Code::kGreater;
      const auto clamp = static_cast<Clamp>(fuses ? node_->attributes[attr::AddFusion::activation_type] : 0);
      const bool known = clamp == Clamp::kNone || clamp == Clamp::kRelu || clamp == Clamp::kRelu6;
      if (Count() == 2 && Has(kFloat32) && known && compares == (type == kBool))
        SetClamped(binary->second, {Operand(In(0)), Operand(In(1))}, clamp);
    } else if (type == kFloat32) {
      TranslateReal();
    }
  }

  void TranslateReal() {
    const std::string_view op = node_->op;
    if (op == "Cast" && Has(kBool, 0, 1)) Set(Code::kCopy, {Operand(In(0))});
    if (op == "Where" && Count() == 3 && Has(kBool, 0, 1) && Has(kFloat32, 1)) {
      const auto flat = [&](uint32_t id) { return Size(id) == 1 || Size(id) == Size(Out()); };
      if (std::all_of(step_->inputs.begin(), step_->inputs.end(), flat))
        Set(Code::kSelect, {Operand(In(0)), Operand(In(1)), Operand(In(2))});
    }
    if (step_->formula || !Has(kFloat32, 0, 1)) return;
    if (op == "ReduceFusion") return Reduce();
    if (!Has(kFloat32) || Size(In(0)) != Size(Out())) return;
    if (op == "Activation" || op == "ActivationGrad") return Activation();
    if (op == "DropoutGrad" && Count() == 2 && Size(In(1)) == Size(Out())) {
      const float keep = node_->attributes[attr::DropoutGrad::keep_prob];
      if (keep > 0 && keep < 1) Set(Code::kScaledProduct, {Operand(In(0)), Operand(In(1))}, 1 / keep);
    }
    if (op == "Softmax") {
      const Shape axes = node_->attributes[attr::Softmax::axis], dims = Dims(Out());
      const bool last = axes.size() == 1 && !dims.empty() && (axes[0] == -1 || axes[0] + 1U == dims.size());
      if (Formula *formula = last ? Along(Code::kSoftmax, dims.back()) : nullptr) formula->width = dims.back();
    }
    namespace exp = attr::ExpFusion;
    const FlatTable &attributes = node_->attributes;
    if (op == "ExpFusion" && (attributes[exp::base] != -1 || attributes[exp::scale] != 1 || attributes[exp::shift]))
      return;
    if (kUnary.count(op) && Count() == 1) Set(kUnary.at(op), {Operand(In(0))});
  }

  void Activation() {
    namespace own = attr::Activation;
    const FlatTable &attributes = node_->attributes;
    const bool forward = node_->op == "Activation";
    if (Count() != (forward ? 1 : 2) || Size(step_->inputs.back()) != Size(Out())) return;
    if (forward && attributes[own::activation_type] == kHardTanh) {
      const float low = attributes[own::min_val], high = attributes[own::max_val];
      if (low < high && low != std::numeric_limits<float>::min()) Set(Code::kClamp, {Operand(In(0))}, low, high);
    }
    const auto found = kActivations.find(attributes[own::activation_type]);
    if (found == kActivations.end() || (forward && attributes[own::approximate])) return;
    const auto [function, gradient] = found->second;
    const bool turned = function == Code::kSigmoid || function == Code::kTanh;
    forward ? Set(function, {Operand(In(0))}, attributes[own::alpha])
            : Set(gradient, {Operand(In(turned)), Operand(In(!turned))}, attributes[own::alpha]);
  }

  // A formula that reads its input in rows of that width.
  Formula *Along(Code code, size_t width) {
    const size_t size = Size(In(0));
    const auto in_rows = [&](const Strided &view) {
      return view.axes.Inner().step == 1 && view.axes.Inner().size % width == 0;
    };
    const auto view = Read(In(0), [](const Strided &view) { return std::optional(view); }, in_rows);
    Formula *formula = width >= kLeastRun && width <= kLongestRow ? Set(code, {view}) : nullptr;
    if (formula) formula->size = size;
    return formula;
  }

  // Of each `count` rows of that width, or with a width of 1 of each `count` neighbours.
  void Sum(size_t count, size_t width, bool mean) {
    if (count == 1 && Size(In(0)) == Size(Out())) return Move([](const Strided &view) { return std::optional(view); });
    if (step_->kind == Kind::kBiasGradient && width < kLeastChannels) return;
    Formula *formula = width == 1 ? Along(Code::kRowSum, count) : Along(Code::kColumnSum, width);
    if (!formula) return;
    formula->first = mean ? count : 1;
    formula->width = width == 1 ? count : width;
    formula->segment = width == 1 ? 0 : count;
  }

  void Reduce() {
    constexpr int8_t kMean = 0, kSum = 4;
    const int8_t mode = node_->attributes[attr::ReduceFusion::mode];
    const Shape axes = Integers(1), dims = Dims(In(0));
    if ((mode != kMean && mode != kSum) || node_->attributes[attr::ReduceFusion::reduce_to_end] || axes.empty()) return;
    size_t count = 1, width = 1;
    for (int axis = 0, rank = dims.size(); axis < rank; ++axis) {
      const bool reduced =
          std::count(axes.begin(), axes.end(), axis) || std::count(axes.begin(), axes.end(), axis - rank);
      if (reduced && dims[axis] > 1 && width > 1) return;
      if (reduced || count > 1) (reduced ? count : width) *= dims[axis];
    }
    if (Size(Out()) * count == Size(In(0))) Sum(count, width, mode == kMean);
  }

  // A step that only moves numbers. It stays for those readers that need its result in memory of its own.
  template <class Derive>
  void Move(Derive derive) {
    const auto any = Read(In(0), derive, [](const Strided &) { return true; });
    if (any) views_.insert_or_assign(Out(), *any);
    Set(Code::kCopy, {Read(In(0), derive, IsSmooth)});
  }

  bool AddParts() {
    const Shape dims = Dims(Out());
    const int64_t given = node_->attributes[attr::Concat::axis], axis = given < 0 ? given + dims.size() : given;
    if (!Has(kFloat32) || values_[Out()].type != kFloat32 || axis < 0 || axis >= static_cast<int64_t>(dims.size()))
      return false;
    Steps parts;
    Shape starts(dims.size());
    for (uint32_t id : step_->inputs) {
      const auto to = Strided::Whole(values_, Out()).Sliced(dims, starts, Dims(id));
      const auto from = Read(id, [](const Strided &view) { return std::optional(view); }, IsSmooth);
      if (!to || !IsSmooth(*to) || !from) return false;
      Step &part = parts.emplace_back(Step{Kind::kLibrary, step_->node, {from->id}, {Out()}, step_->label});
      part.formula = {Code::kCopy, {*from}, *to, Size(id)};
      starts[axis] += Dims(id)[axis];
    }
    steps.insert(steps.end(), parts.begin(), parts.end());
    return true;
  }

  void ReadFactors(Step &step) const {
    for (size_t position = 0; position < (step.kind == Kind::kPack || step.packed ? 1U : 2U); ++position) {
      if (step.kind == Kind::kPack && !step.factors.count) return;
      Factor &factor = position || step.kind == Kind::kPack ? step.factors.b : step.factors.a;
      const auto as_factor = [&](const Strided &view) { return factor.Through(view); };
      const auto view = Read(In(position), [](const Strided &view) { return std::optional(view); }, as_factor);
      if (!view) continue;
      factor = *as_factor(*view);
      step.inputs[position] = view->id;
    }
  }

  const Graph &graph_;
  Values &values_;
  Ids roots_, overwritten_;  // The first has the tensor whose memory each is.
  std::map<uint32_t, Strided> views_;
  Step *step_ = nullptr;
  const Node *node_ = nullptr;
};

}  // namespace

void AddFormulas(const Graph &graph, Values &values, Steps &steps) {
  Translator translator(graph, values);
  for (Step &step : steps) translator.Add(std::move(step));
  steps = std::move(translator.steps);
}

}  // namespace bridge

#include "tuned/kernels/masked_loss.h"

#include <cmath>
#include <numeric>

#include "api/failure.h"
#include "tuned/passes/lower.h"

namespace bridge {
namespace {

enum Input { kLogits, kLabels, kWeights, kIgnored, kLeast, kZero, kRows };

const Pattern kCounted{"NotEqual", {"labels", "ignored"}};
const Pattern kKnown{"Where", {kCounted, "labels", "first"}};
const Pattern kShare{"DivFusion", {"weights", {"Maximum", {{"ReduceFusion", {Pattern{"Cast", {kCounted}}}}, "least"}}}};
const Pattern kPicked{"Gather", {{"LogSoftmax", {Pattern("logits")}}, {"AddFusion", {kKnown, "starts"}}}};
const Pattern kLoss{"ReduceFusion",
                    {Pattern{"MulFusion", {{"Where", {kCounted, {"Neg", {kPicked}}, "zero"}}, kShare}}}};
const Pattern kGradient{"MulFusion",
                        {{"SparseSoftmaxCrossEntropyWithLogits", {"logits", kKnown}},
                         {"MulFusion", {{"Where", {kCounted, kShare, "zero"}}, "rows"}}}};

// Whether each matched step has the sizes and attributes that the patterns mean.
bool Fits(const Graph &graph, const Values &values, const Match &match, const Shape &logits) {
  constexpr int8_t kSum = 4;
  const int rows = logits[0];
  return std::all_of(match.steps.begin(), match.steps.end(), [&](const Step *step) {
    const Node &node = graph.nodes[step->node];
    const Shape first = ShapeOf(values[step->inputs[0]]);
    const int size = values[step->outputs[0]].ElementsNum();
    if (node.op == "ReduceFusion")
      return size == 1 && node.attributes[attr::ReduceFusion::mode] == kSum &&
             !node.attributes[attr::ReduceFusion::reduce_to_end];
    if (node.op == "LogSoftmax") return first == logits && std::abs(node.attributes[attr::LogSoftmax::axis]) == 1;
    if (node.op == "SparseSoftmaxCrossEntropyWithLogits") return first == logits && size > rows;
    if (node.op == "Cast" && values[step->outputs[0]].type != kFloat32) return false;
    if (node.op == "Gather" && first.size() != 1) return false;
    if (node.op == "MulFusion" && first == logits) return ShapeOf(values[step->inputs[1]]) == Shape{rows, 1};
    return size == (node.op == "Maximum" ? 1 : rows);
  });
}

float Largest(const float *row, int count) {
  int at = 0;
  float largest = row[0];
  if (count >= kLanes) {
    Lanes lanes = Load(row);
    for (at = kLanes; at + kLanes <= count; at += kLanes) lanes = Load(row + at) > lanes ? Load(row + at) : lanes;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, lanes[lane]);
  }
  for (; at < count; ++at) largest = std::max(largest, row[at]);
  return largest;
}

float Sum(const float *row, int count) {
  int at = 0;
  double total = 0;
  while (at + kLanes <= count) {  // In blocks, or a large vocabulary would lose its small terms.
    Lanes lanes = {};
    for (const int end = std::min(count, at + 512); at + kLanes <= end; at += kLanes) lanes += Load(row + at);
    for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  }
  return std::accumulate(row + at, row + count, total);
}

// Each row's exponentials, relative to its largest. `result` may be `logits`.
void Exponentials(const float *logits, float *result, float *largest, size_t rows, int classes) {
  for (size_t row = 0; row < rows; ++row) {
    const float shift = largest[row] = Largest(logits + row * classes, classes);
    for (size_t i = row * classes; i < (row + 1) * classes; ++i) result[i] = logits[i] - shift;
  }
  const size_t size = rows * classes;
  int unusual = 0;
  for (size_t i = 0; i < size; ++i) unusual |= !(result[i] > -1e30f);
  if (!unusual) return void(ExpFp32(result, result, size));
  for (size_t i = 0; i < size; ++i) result[i] = std::exp(result[i]);  // The library's makes a number of NaN.
}

}  // namespace

std::optional<Step> MaskedLossFor(const Graph &graph, const Values &values, const Matcher &matcher, const Step &loss,
                                  const std::vector<Step *> &candidates, const Step *&gradient) {
  Match match;
  if (loss.label != kLoss.op || loss.outputs.empty() || !matcher.Matches(kLoss, loss.outputs[0], match))
    return std::nullopt;
  const auto size = [&](const char *name) { return values[match.tensors.at(name)].ElementsNum(); };
  const auto is = [&](const char *name, int type, int count) {
    return values[match.tensors.at(name)].type == type && size(name) == count;
  };
  const int rows = size("labels"), classes = rows ? size("logits") / rows : 0;
  Shape starts(rows);
  for (int row = 0; row < rows; ++row) starts[row] = row * classes;
  if (classes < 2 || !is("logits", kFloat32, rows * classes) || !is("labels", kInt32, rows) ||
      !is("weights", kFloat32, rows) || !is("ignored", kInt32, 1) || !is("least", kFloat32, 1) ||
      !is("zero", kFloat32, 1) || IntegersOf(values, match.tensors["first"]) != Shape{0} ||
      IntegersOf(values, match.tensors["starts"]) != starts || !Fits(graph, values, match, {rows, classes}))
    return std::nullopt;
  Step step{Kind::kMaskedLoss, loss.node, {}, loss.outputs, "CrossEntropy"};
  for (const char *name : {"logits", "labels", "weights", "ignored", "least", "zero"})
    step.inputs.push_back(match.tensors[name]);
  for (const Step *candidate : candidates) {
    Match both = match;
    if (!matcher.Matches(kGradient, candidate->outputs[0], both) || !Fits(graph, values, both, {rows, classes}))
      continue;
    const uint32_t factor = both.tensors["rows"];
    if (!values.IsFrozen(factor) || values[factor].type != kFloat32 || values[factor].ElementsNum() != 1) continue;
    step.inputs.push_back(factor);
    step.outputs.push_back(candidate->outputs[0]);
    step.label += "+gradient";
    gradient = candidate;
    break;
  }
  return step;
}

void OverwriteLogits(const Values &values, Steps &steps) {
  constexpr int kManyClasses = 1024;
  for (size_t at = 0; at < steps.size(); ++at) {
    const Step &loss = steps[at];
    if (loss.kind != Kind::kMaskedLoss || loss.outputs.size() < 2) continue;
    const uint32_t logits = loss.inputs[kLogits];
    const auto makes = [&](const Step &step) { return step.kind != Kind::kView && Contains(step.outputs, logits); };
    const auto reads = [&](const Step &step) { return &step != &loss && Contains(step.inputs, logits); };
    if (values[logits].ElementsNum() < kManyClasses * values[loss.inputs[kLabels]].ElementsNum() ||
        !values.IsTemporary(loss.outputs[1]) || std::none_of(steps.begin(), steps.end(), makes) ||
        std::any_of(steps.begin(), steps.end(), reads))
      continue;
    const Step view{Kind::kView, loss.node, {logits}, {loss.outputs[1]}, "Reshape"};
    steps[at].outputs[1] = logits;
    steps.insert(steps.begin() + at + 1, view);
  }
}

void MaskedLoss(ThreadPool &pool, const Tensors &inputs, const Tensors &outputs) {
  const size_t rows = inputs[kLabels]->ElementsNum(), classes = inputs[kLogits]->ElementsNum() / rows;
  const float *logits = Floats(*inputs[kLogits]), *weights = Floats(*inputs[kWeights]), zero = *Floats(*inputs[kZero]);
  const int *labels = static_cast<const int *>(inputs[kLabels]->data);
  const int ignored = *static_cast<const int *>(inputs[kIgnored]->data);
  size_t count = 0;
  for (size_t row = 0; row < rows; ++row) {
    count += labels[row] != ignored;
    Require(labels[row] == ignored || static_cast<size_t>(labels[row]) < classes, kMSStatusLiteInputParamInvalid,
            "a label is none of the classes");
  }
  const bool trains = outputs.size() > 1;
  const float divisor = std::max<float>(count, *Floats(*inputs[kLeast]));
  const float scale = trains ? *Floats(*inputs[kRows]) / rows : 0;
  float *losses = pool.Shared(2 * rows + (trains ? 0 : rows * classes)), *picked = losses + rows;
  float *chances = trains ? Floats(*outputs[1]) : picked + rows;
  for (size_t row = 0; row < rows; ++row) picked[row] = logits[row * classes + (labels[row] != ignored) * labels[row]];
  const size_t block = std::max<size_t>(1, 2048 / classes);
  pool.Split(rows, block, 8 * MovingCost(rows * classes), [&](size_t first, size_t end, Scratch &) {
    for (size_t row = first; row < end; ++row) {
      float *own = chances + row * classes;
      if ((row - first) % block == 0)
        Exponentials(logits + row * classes, own, losses + row, std::min(block, end - row), classes);
      const bool counts = labels[row] != ignored;
      const float total = Sum(own, classes), share = weights[row] / divisor;
      const size_t label = counts ? labels[row] : 0;
      losses[row] = (counts ? losses[row] - picked[row] + std::log(total) : zero) * share;
      if (!trains) continue;
      const float factor = (counts ? share : zero) * scale, inverse = factor / total, hit = own[label] / total - 1;
      for (size_t i = 0; i < classes; ++i) own[i] *= inverse;
      own[label] = hit * factor;
    }
  });
  *Floats(*outputs[0]) = Sum(losses, rows);
}

}  // namespace bridge

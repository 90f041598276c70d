// The patterns of the masked cross-entropy and its gradient, as the package's compiler writes them, and their checks.
#include "tuned/passes/loss_fusion.h"

#include "tuned/kernels/masked_loss.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

const Pattern kIsCounted{"NotEqual", {"labels", "ignored"}};
// Ignored labels are replaced by class 0, so that they are valid indices.
const Pattern kSafeLabels{"Where", {kIsCounted, "labels", "class_0"}};
// weights / max(the number of counted labels, min_count)
const Pattern kMeanWeights{"DivFusion",
                           {"weights", {"Maximum", {{"ReduceFusion", {Pattern{"Cast", {kIsCounted}}}}, "min_count"}}}};
// Each label's log-probability is gathered from the flattened matrix.
const Pattern kLogProbabilities{"Gather",
                                {{"LogSoftmax", {Pattern("logits")}}, {"AddFusion", {kSafeLabels, "row_starts"}}}};
const Pattern kLoss{
    "ReduceFusion",
    {Pattern{"MulFusion", {{"Where", {kIsCounted, {"Neg", {kLogProbabilities}}, "zero"}}, kMeanWeights}}}};
// The library's gradient is that of a plain mean, so the file multiplies it by the number of rows.
const Pattern kGradient{"MulFusion",
                        {{"SparseSoftmaxCrossEntropyWithLogits", {"logits", kSafeLabels}},
                         {"MulFusion", {{"Where", {kIsCounted, kMeanWeights, "zero"}}, "row_count"}}}};

// Whether each matched step has the sizes and attributes that the patterns assume. `logits` is {rows, classes}.
bool HasExpectedShapes(const Graph &graph, const Values &values, const Match &match, const Shape &logits) {
  const int rows = logits[0];
  return AllOf(match.steps, [&](const Step *step) {
    const Node &node = graph.nodes[step->node];
    const Shape input = ShapeOf(values[step->inputs[0]]);
    const int size = values[step->outputs[0]].ElementsNum();
    if (node.op == "ReduceFusion")
      return size == 1 && node.attributes[attr::ReduceFusion::mode] == kReduceSum &&
             !node.attributes[attr::ReduceFusion::reduce_to_end];
    if (node.op == "LogSoftmax") return input == logits && std::abs(node.attributes[attr::LogSoftmax::axis]) == 1;
    if (node.op == "SparseSoftmaxCrossEntropyWithLogits") return input == logits && size > rows;
    if (node.op == "Cast" && values[step->outputs[0]].type != kFloat32) return false;
    if (node.op == "Gather" && input.size() != 1) return false;
    if (node.op == "MulFusion" && input == logits) return ShapeOf(values[step->inputs[1]]) == Shape{rows, 1};
    return size == (node.op == "Maximum" ? 1 : rows);
  });
}

// Whether the tensors that kLoss names have the types, sizes and values that the kernel assumes.
bool HasExpectedInputs(const Values &values, const Match &match, int rows, int classes) {
  const auto is = [&](const char *name, int type, int size) {
    const lite::Tensor &tensor = values[match.tensors.at(name)];
    return tensor.type == type && tensor.ElementsNum() == size;
  };
  Shape row_starts(rows);
  for (int row = 0; row < rows; ++row) row_starts[row] = row * classes;
  return is("logits", kFloat32, rows * classes) && is("labels", kInt32, rows) && is("weights", kFloat32, rows) &&
         is("ignored", kInt32, 1) && is("min_count", kFloat32, 1) && is("zero", kFloat32, 1) &&
         IntegersOf(values, match.tensors.at("class_0")) == Shape{0} &&
         IntegersOf(values, match.tensors.at("row_starts")) == row_starts;
}

}  // namespace

std::optional<FusedLoss> MatchMaskedLoss(const Graph &graph, const Values &values, const Matcher &matcher,
                                         const Step &loss, const std::vector<Step *> &candidates) {
  Match match;
  if (loss.label != kLoss.op || loss.outputs.empty() || !matcher.Matches(kLoss, loss.outputs[0], match))
    return std::nullopt;
  const int rows = values[match.tensors["labels"]].ElementsNum();
  const int classes = rows ? values[match.tensors["logits"]].ElementsNum() / rows : 0;
  if (classes < 2 || !HasExpectedInputs(values, match, rows, classes) ||
      !HasExpectedShapes(graph, values, match, {rows, classes}))
    return std::nullopt;

  Step step{StepKind::kMaskedLoss, loss.node, {}, loss.outputs, "CrossEntropy"};
  for (const char *name : {"logits", "labels", "weights", "ignored", "min_count", "zero"})  // As in MaskedLossInput.
    step.inputs.push_back(match.tensors[name]);
  for (const Step *candidate : candidates) {
    Match both = match;  // The gradient must read the same tensors as the loss.
    if (!matcher.Matches(kGradient, candidate->outputs[0], both)) continue;
    if (!HasExpectedShapes(graph, values, both, {rows, classes})) continue;
    const uint32_t row_count = both.tensors["row_count"];
    if (!values.IsFrozen(row_count) || values[row_count].type != kFloat32 || values[row_count].ElementsNum() != 1)
      continue;
    step.inputs.push_back(row_count);
    step.outputs.push_back(candidate->outputs[0]);
    step.label += "+gradient";
    return FusedLoss{step, candidate};
  }
  return FusedLoss{step};
}

void OverwriteLogits(const Values &values, Steps &steps) {
  constexpr int kManyClasses = 1024;
  for (size_t index = 0; index < steps.size(); ++index) {
    const Step &loss = steps[index];
    if (loss.kind != StepKind::kMaskedLoss || loss.outputs.size() < 2) continue;
    const uint32_t logits = loss.inputs[MaskedLossInput::kLogits], labels = loss.inputs[MaskedLossInput::kLabels];
    const uint32_t gradient = loss.outputs[1];
    if (values[logits].ElementsNum() < kManyClasses * values[labels].ElementsNum()) continue;
    const auto computes_logits = [&](const Step &step) {
      return step.kind != StepKind::kView && Contains(step.outputs, logits);
    };
    const auto also_reads_logits = [&](const Step &step) { return &step != &loss && Contains(step.inputs, logits); };
    if (!values.IsTemporary(gradient) || !AnyOf(steps, computes_logits) || AnyOf(steps, also_reads_logits)) continue;
    // The kernel writes to the logits, and the gradient's tensor becomes a view of them.
    const Step view{StepKind::kView, loss.node, {logits}, {gradient}, "Reshape"};
    steps[index].outputs[1] = logits;
    steps.insert(steps.begin() + index + 1, view);
  }
}

}  // namespace bridge

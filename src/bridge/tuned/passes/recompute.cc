// Chooses the forward results that are not worth keeping, and inserts copies of their steps into the backward pass.
// The originals then die early, which shrinks the arena. It runs after AddFormulas, so most copies join a chain.
#include "tuned/passes/recompute.h"

#include <map>

#include "tuned/kernels/chain.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// Smaller results are kept. A convolution's input must be larger still, since recomputing it takes a pass of its own.
constexpr size_t kMinFloats = 1 << 15, kMinFloatsForConvolution = 1 << 18;

struct Policy {
  bool includes_matmuls;  // Attention, softmaxes, copies and the inputs of matmuls are recomputed too.
  size_t max_depth;       // The most steps that are repeated in a row.
  size_t min_size_ratio;  // An input may be kept just for this if the result is so many times larger.
};
constexpr Policy kUsualPolicy{false, 4, 8};
// A model with borrowed weights has a frozen base. It is large for its device, and its dense layers dwarf the rest of
// the work, so more recomputation costs little.
constexpr Policy kLowMemoryPolicy{true, 8, 2};

Policy PolicyFor(const Values &values) {
  for (uint32_t id = 0; id < values.size(); ++id) {
    if (values.IsBorrowed(id)) return kLowMemoryPolicy;
  }
  return kUsualPolicy;
}

class Recomputer {
 public:
  // Chooses what to recompute.
  Recomputer(const Graph &graph, Values &values, const Steps &steps)
      : graph_(graph), values_(values), policy_(PolicyFor(values)), producers_(values.size()) {
    std::vector<bool> backward_reads(values.size()), must_keep(values.size());
    for (const Step &step : steps) {
      if (!IsBackward(step)) continue;
      for (size_t position = 0; position < step.inputs.size(); ++position) {
        const uint32_t id = step.inputs[position];
        backward_reads[id] = true;
        if (!MayReadRecomputed(step, position)) must_keep[id] = true;
      }
    }
    std::vector<size_t> depths(values.size());
    for (const Step &step : steps) {
      if (IsBackward(step) || !IsCheap(step)) continue;
      const uint32_t id = step.outputs[0];
      if (must_keep[id] || Size(id) < kMinFloats || !values.IsTemporary(id) || values[id].type != kFloat32) continue;
      const auto is_available = [&](uint32_t input) {
        const bool is_small = policy_.min_size_ratio * Size(input) <= Size(id);
        return producers_[input] || backward_reads[input] || is_small || !values.IsTemporary(input);
      };
      size_t depth = 0;
      for (uint32_t input : step.inputs) depth = std::max(depth, depths[input] + 1);
      if (!AllOf(step.inputs, is_available) || depth > policy_.max_depth) continue;
      producers_[id] = &step;
      depths[id] = depth;
    }
  }

  // Appends the step to `steps`, after the steps that recompute its inputs.
  void Add(Step step) {
    if (IsBackward(step)) {
      for (size_t position = 0; position < step.inputs.size(); ++position) RecomputeInput(step, position);
      // Copies are shared by neighbouring light steps. Keeping one across a layer would cost the memory again.
      const bool is_light = step.formula || step.kind == StepKind::kView || IsRecomputableAttention(step);
      if (!is_light) copies_.clear();
    }
    steps.push_back(std::move(step));
  }

  Steps steps;

 private:
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  bool IsBackward(const Step &step) const { return graph_.nodes[step.node].name.rfind("Gradients", 0) == 0; }

  // Attention is recognised as a batch of matmuls of which neither operand is a weight.
  bool IsRecomputableAttention(const Step &step) const {
    return policy_.includes_matmuls && step.kind == StepKind::kMatmul && step.matmul.count > 1 && !step.packed &&
           AllOf(step.inputs, [&](uint32_t id) { return values_.IsTemporary(id); });
  }

  // Whether the forward step is cheap enough to run twice.
  bool IsCheap(const Step &step) const {
    if (!step.formula) return IsRecomputableAttention(step) && Size(step.outputs[0]) > Size(step.inputs[0]);
    const Opcode opcode = step.formula->opcode;
    if (opcode == Opcode::kCopy || opcode == Opcode::kSoftmax)
      return policy_.includes_matmuls && step.formula->size == Size(step.outputs[0]);
    // Recomputing the end of a residual block would bring all the blocks before it along.
    const bool ends_residual_block =
        opcode == Opcode::kAdd && step.kind == StepKind::kElementwise && step.clamp != Clamp::kNone;
    return opcode < Opcode::kSoftmax && !ends_residual_block;
  }

  // Whether it is worth recomputing that input for this backward step.
  bool MayReadRecomputed(const Step &step, size_t position) const {
    if (step.formula) return true;
    if (step.kind == StepKind::kMatmul) return policy_.includes_matmuls;
    return step.kind == StepKind::kFilterGradient && position == 1 && Size(step.inputs[1]) >= kMinFloatsForConvolution;
  }

  // If that input was chosen, points the step at a fresh copy of it, and appends the steps that compute the copy.
  void RecomputeInput(Step &step, size_t position) {
    const uint32_t id = step.inputs[position];
    if (!producers_[id]) return;
    if (!copies_.count(id)) {
      Step repeat = *producers_[id];
      for (size_t input = 0; input < repeat.inputs.size(); ++input) RecomputeInput(repeat, input);
      copies_[id] = values_.Add(ShapeOf(values_[id]));
      repeat.outputs = {copies_[id]};
      if (repeat.formula) repeat.formula->result.id = copies_[id];
      steps.push_back(repeat);
    }
    step.inputs[position] = copies_[id];
    if (step.kind == StepKind::kFilterGradient) step.original_x = id;
    if (step.formula) step.formula->operands[position].id = copies_[id];
  }

  const Graph &graph_;
  Values &values_;
  const Policy policy_;
  std::vector<const Step *> producers_;  // For each tensor that is recomputed, its forward step. Null for the others.
  std::map<uint32_t, uint32_t> copies_;  // The current copy of each such tensor.
};

}  // namespace

void Recompute(const Graph &graph, Values &values, Steps &steps) {
  Recomputer recomputer(graph, values, steps);
  for (const Step &step : steps) recomputer.Add(step);
  steps = std::move(recomputer.steps);
}

Steps WithoutStoredCopies(const Values &values, size_t optional_steps, Steps steps) {
  std::vector<size_t> read_counts(values.size());
  for (const Step &step : steps) {
    for (uint32_t id : step.inputs) ++read_counts[id];
  }
  for (auto gradient = steps.begin(); gradient != steps.end(); ++gradient) {
    if (!gradient->original_x || read_counts[gradient->inputs[1]] != 1) continue;
    const auto last_writer = [&](uint32_t id) {
      const auto writes_it = [id](const Step &step) { return Contains(step.outputs, id); };
      return std::find_if(std::make_reverse_iterator(gradient), steps.rend(), writes_it);
    };
    const uint32_t copy = gradient->inputs[1];
    const auto chain = last_writer(copy), dy = last_writer(gradient->inputs[0]), x = last_writer(*gradient->original_x);
    if (std::max({chain, dy, x}) == steps.rend() || !chain->chain || chain->outputs.size() < 2) continue;
    auto leaner = std::make_shared<Chain>(*chain->chain);
    if (!leaner->TryDiscard(values[copy])) continue;
    chain->chain = leaner;
    chain->outputs.erase(std::find(chain->outputs.begin(), chain->outputs.end(), copy));
    gradient->inputs[1] = *gradient->original_x;
    const auto earliest = std::min(gradient, std::max({dy.base(), x.base(), steps.begin() + optional_steps}));
    const auto reads_dy = [&](const Step &step) { return Contains(step.inputs, gradient->inputs[0]); };
    std::rotate(std::find_if(earliest, gradient, reads_dy), gradient, gradient + 1);
  }
  return steps;
}

}  // namespace bridge

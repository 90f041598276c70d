// Chooses the forward results that are not worth keeping, and inserts copies of their steps into the backward pass.
// The originals then die early, which shrinks the arena. It runs after AddFormulas, so most copies join a chain.
#include <map>
#include <utility>

#include "tuned/kernels/chain.h"
#include "tuned/passes/passes.h"

namespace bridge {
namespace {

// Smaller results are kept. A convolution's input must be larger still, since recomputing it takes a pass of its own.
constexpr size_t kMinFloats = 1 << 15, kMinFloatsForConvolution = 1 << 18;

class Recomputer {
 public:
  explicit Recomputer(Program &program) : program_(program), values_(program.values), producers_(values_.size()) {
    for (uint32_t id = 0; id < values_.size(); ++id) saves_more_ |= values_.IsBorrowed(id);
  }

  void Run() {
    const Steps steps = std::exchange(program_.steps, {});
    Choose(steps);
    for (Step step : steps) {
      if (IsBackward(step)) {
        for (size_t position = 0; position < step.inputs.size(); ++position) RecomputeInput(step, position);
        // Copies are shared by neighbouring light steps. Keeping one across a layer would cost the memory again.
        if (!step.formula && step.kind != StepKind::kView && !IsRecomputableAttention(step)) copies_.clear();
      }
      program_.steps.push_back(std::move(step));
    }
  }

 private:
  void Choose(const Steps &steps) {
    const size_t max_depth = saves_more_ ? 8 : 4;  // The most steps that are repeated in a row.
    // An input may be kept just for this if the result is so many times larger.
    const size_t min_size_ratio = saves_more_ ? 2 : 8;
    std::vector<bool> backward_reads(values_.size()), must_keep(values_.size());
    for (const Step &step : steps) {
      for (size_t position = 0; position < step.inputs.size() && IsBackward(step); ++position) {
        backward_reads[step.inputs[position]] = true;
        if (!MayReadRecomputed(step, position)) must_keep[step.inputs[position]] = true;
      }
    }
    std::vector<size_t> depths(values_.size());
    for (const Step &step : steps) {
      if (IsBackward(step) || !IsCheap(step)) continue;
      const uint32_t id = step.outputs[0];
      if (must_keep[id] || Size(id) < kMinFloats || !values_.IsTemporary(id) || values_[id].type != kFloat32) continue;
      const auto is_available = [&](uint32_t input) {
        const bool is_small = min_size_ratio * Size(input) <= Size(id);
        return producers_[input] || backward_reads[input] || is_small || !values_.IsTemporary(input);
      };
      size_t depth = 0;
      for (uint32_t input : step.inputs) depth = std::max(depth, depths[input] + 1);
      if (!AllOf(step.inputs, is_available) || depth > max_depth) continue;
      producers_[id] = &step;
      depths[id] = depth;
    }
  }

  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  bool IsBackward(const Step &step) const { return program_.graph.nodes[step.node].name.rfind("Gradients", 0) == 0; }

  // Attention is recognised as a batch of matmuls of which neither operand is a weight.
  bool IsRecomputableAttention(const Step &step) const {
    return saves_more_ && step.kind == StepKind::kMatmul && step.matmul.count > 1 && !step.packed &&
           AllOf(step.inputs, [&](uint32_t id) { return values_.IsTemporary(id); });
  }

  // Whether the forward step is cheap enough to run twice.
  bool IsCheap(const Step &step) const {
    if (!step.formula) return IsRecomputableAttention(step) && Size(step.outputs[0]) > Size(step.inputs[0]);
    const Opcode opcode = step.formula->opcode;
    if (opcode == Opcode::kCopy || opcode == Opcode::kSoftmax)
      return saves_more_ && step.formula->size == Size(step.outputs[0]);
    // Recomputing the end of a residual block would bring all the blocks before it along.
    const bool ends_residual_block = step.kind == StepKind::kAdd && step.clamp != kNoClamp;
    return opcode < Opcode::kSoftmax && !ends_residual_block;
  }

  // Whether it is worth recomputing that input for this backward step.
  bool MayReadRecomputed(const Step &step, size_t position) const {
    if (step.formula) return true;
    if (step.kind == StepKind::kMatmul) return saves_more_;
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
      program_.steps.push_back(repeat);
    }
    step.inputs[position] = copies_[id];
    if (step.kind == StepKind::kFilterGradient) step.original_x = id;
    if (step.formula) step.formula->operands[position].id = copies_[id];
  }

  Program &program_;
  Values &values_;
  // A model with borrowed weights has a frozen base. It is large for its device, and its dense layers dwarf the rest of
  // the work. So attention, softmaxes, copies and the inputs of matmuls are recomputed too.
  bool saves_more_ = false;
  std::vector<const Step *> producers_;  // For each tensor that is recomputed, its forward step. Null for the others.
  std::map<uint32_t, uint32_t> copies_;  // The current copy of each such tensor.
};

}  // namespace

void Recompute(Program &program) { Recomputer(program).Run(); }

Program WithoutStoredCopies(Program program, size_t optional_steps) {
  const Ids read_counts = Usage(program).read_counts;
  Steps &steps = program.steps;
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
    if (!leaner->TryDiscard(program.values[copy])) continue;
    chain->chain = leaner;
    chain->outputs.erase(std::find(chain->outputs.begin(), chain->outputs.end(), copy));
    gradient->inputs[1] = *gradient->original_x;
    const auto earliest = std::min(gradient, std::max({dy.base(), x.base(), steps.begin() + optional_steps}));
    const auto reads_dy = [&](const Step &step) { return Contains(step.inputs, gradient->inputs[0]); };
    std::rotate(std::find_if(earliest, gradient, reads_dy), gradient, gradient + 1);
  }
  return program;
}

}  // namespace bridge

// Classifies each step by what its results depend on, and splits off those that depend on one sample at a time.
#include "tuned/passes/frozen_prefix.h"

#include <set>

#include "tuned/kernels/recurrent.h"
#include "tuned/passes/axes.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// Below this many multiplications for each cached number, computing it again costs about as much as caching it.
constexpr double kMinWorkPerFeature = 32;

// What a tensor depends on: frozen constants alone, also the sample that each element belongs to, or anything else. A
// step's results have at least the highest dependence of its inputs.
enum class Dependence { kFrozen, kSample, kAnything };

// Follows the samples of a batch from step to step.
class SampleTracer {
 public:
  SampleTracer(const Graph &graph, const Values &values, const Ids &sample_inputs, size_t batch_size)
      : graph_(graph),
        values_(values),
        batch_size_(batch_size),
        dependences_(values.size(), Dependence::kAnything),
        run_lengths_(values.size()) {
    for (size_t id = 0; id < values.size(); ++id) {
      if (values.IsFrozen(id)) dependences_[id] = Dependence::kFrozen;
    }
    for (uint32_t id : sample_inputs) {
      if (!IsBatchFirst(id)) continue;
      dependences_[id] = Dependence::kSample;
      run_lengths_[id] = Size(id) / batch_size;
    }
  }

  // Returns what the step's results depend on. Call it for each step, in run order.
  Dependence Trace(const Step &step) {
    if (!IsPure(step, graph_.nodes[step.node]) || !HaveStaticSizes(values_, step.inputs) ||
        !HaveStaticSizes(values_, step.outputs))
      return Dependence::kAnything;
    Dependence dependence = Dependence::kFrozen;
    for (uint32_t id : step.inputs) dependence = std::max(dependence, dependences_[id]);
    for (uint32_t id : step.outputs) {
      run_lengths_[id] = dependence == Dependence::kAnything ? 0 : OutputRunLength(step, id);
      if (!run_lengths_[id] && dependence == Dependence::kSample) dependence = Dependence::kAnything;
    }
    for (uint32_t id : step.outputs) dependences_[id] = dependence;
    return dependence;
  }

  BatchedTensor Describe(uint32_t id) const { return {id, run_lengths_[id]}; }

  // Returns the shape of one sample's part of the tensor. Axes of length 1 are left out, since with one sample any of
  // them could be the batch.
  Shape SampleShape(uint32_t id) const {
    Shape dims = ShapeOf(values_[id]);
    const int axis = run_lengths_[id] ? BatchAxis(id) : kNoAxis;
    if (axis != kNoAxis) dims[axis] /= batch_size_;
    dims.erase(std::remove(dims.begin(), dims.end(), 1), dims.end());
    return dims;
  }

 private:
  size_t Size(uint32_t id) const { return values_[id].ElementsNum(); }
  size_t AxisStride(uint32_t id, size_t axis) const { return StrideOf(values_[id].dims, values_[id].rank, axis); }
  bool IsBatchFirst(uint32_t id) const {
    return values_[id].rank && Size(id) && static_cast<size_t>(values_[id].dims[0]) == batch_size_;
  }

  // Returns the axis that contains the batch, or kNoAxis if a reshape has spread the batch over several.
  int BatchAxis(uint32_t id) const {
    for (size_t axis = 0; axis < values_[id].rank; ++axis) {
      const size_t stride = AxisStride(id, axis), extent = stride * values_[id].dims[axis];
      if (run_lengths_[id] % stride == 0 && extent % (run_lengths_[id] * batch_size_) == 0) return axis;
    }
    return kNoAxis;
  }

  // Returns the output's run length (see BatchedTensor), or 0 if the step may mix samples or treat them differently.
  size_t OutputRunLength(const Step &step, uint32_t output) const {
    const Node &node = graph_.nodes[step.node];
    const lite::Tensor &result = values_[output];
    const uint32_t first = step.inputs[0];
    if (batch_size_ == 1) return Size(output);
    if (step.kind == StepKind::kView) return run_lengths_[first];
    // Each sample gets its own copy of a constant, such as a class token.
    if (step.kind == StepKind::kBroadcast && !run_lengths_[first] && values_[first].dims[0] == 1 &&
        IsBatchFirst(output))
      return Size(output) / batch_size_;

    // All batched inputs must put their samples in the same places of the output.
    size_t run_length = 0;
    int output_axis = kNoAxis;
    for (size_t position = 0; position < step.inputs.size(); ++position) {
      const uint32_t id = step.inputs[position];
      if (!run_lengths_[id]) continue;
      const int axis = BatchAxis(id);
      if (axis == kNoAxis) return 0;
      output_axis = OutputAxis(step, node, values_, position, axis, output);
      if (output_axis < 0 || static_cast<size_t>(output_axis) >= result.rank) return 0;
      if (result.dims[output_axis] != values_[id].dims[axis]) return 0;
      const size_t length = run_lengths_[id] / AxisStride(id, axis) * AxisStride(output, output_axis);
      if (run_length && length != run_length) return 0;
      run_length = length;
    }
    return run_length && !HasConstantVaryingAlong(step, output, output_axis) ? run_length : 0;
  }

  // Whether an input without samples varies along that output axis. A sample's result would then depend on its index.
  bool HasConstantVaryingAlong(const Step &step, uint32_t output, int output_axis) const {
    for (size_t position = 0; position < step.inputs.size(); ++position) {
      const uint32_t id = step.inputs[position];
      if (run_lengths_[id]) continue;
      for (size_t axis = 0; axis < values_[id].rank; ++axis) {
        if (values_[id].dims[axis] > 1 &&
            OutputAxis(step, graph_.nodes[step.node], values_, position, axis, output) == output_axis)
          return true;
      }
    }
    return false;
  }

  const Graph &graph_;
  const Values &values_;
  const size_t batch_size_;
  std::vector<Dependence> dependences_;
  std::vector<size_t> run_lengths_;  // It is 0 for a tensor that is not divided among the samples.
};

// Returns the steps of the `wanted` dependence, with the frozen steps that feed them. Marks their inputs in `needed`.
Steps SelectSteps(const Steps &steps, const std::vector<Dependence> &dependences, Dependence wanted,
                  std::vector<bool> &needed) {
  Steps reversed;
  for (size_t index = steps.size(); index-- > 0;) {
    const Step &step = steps[index];
    const bool feeds =
        dependences[index] == Dependence::kFrozen && AnyOf(step.outputs, [&](uint32_t id) { return needed[id]; });
    if (dependences[index] != wanted && !feeds) continue;
    for (uint32_t id : step.inputs) needed[id] = true;
    reversed.push_back(step);
  }
  return {reversed.rbegin(), reversed.rend()};
}

// Returns the multiplications of a convolution, or a dense or recurrent layer, and 0 for any other step.
double Multiplications(const Step &step, const Node &node, const Values &values) {
  if (step.kind == StepKind::kConvolution) return step.window.multiplications();
  if (step.layer) return step.kind == StepKind::kRecurrent ? Recurrent(*step.layer, values).multiplications() : 0;
  const lite::Tensor &output = values[step.outputs[0]];
  if (!node.Is({"MatMulFusion", "FullConnection"}) || !output.rank) return 0;
  return 1.0 * values[step.inputs[0]].ElementsNum() * output.dims[output.rank - 1];
}

// Returns the graph's inputs that reach a frozen layer. That leaves out labels and sample weights, which must not
// become part of a sample's key in the cache.
Ids InputsOfFrozenLayers(const Graph &graph, const Values &values, const Steps &steps) {
  std::vector<bool> changes(values.size());
  std::vector<const Step *> frozen_steps;
  for (const Step &step : steps) {
    if (AnyOf(step.inputs, [&](uint32_t id) { return changes[id] || values.IsWritten(id); })) {
      for (uint32_t id : step.outputs) changes[id] = true;
    } else {
      frozen_steps.push_back(&step);
    }
  }
  std::vector<bool> needed(values.size());
  const auto is_needed = [&](uint32_t id) { return needed[id]; };
  std::reverse(frozen_steps.begin(), frozen_steps.end());
  for (const Step *step : frozen_steps) {
    if (!Multiplications(*step, graph.nodes[step->node], values) && !AnyOf(step->outputs, is_needed)) continue;
    for (uint32_t id : step->inputs) needed[id] = true;
  }
  Ids inputs;
  std::copy_if(graph.inputs.begin(), graph.inputs.end(), std::back_inserter(inputs), is_needed);
  return inputs;
}

// Whether that input of the node does no more than give the output its shape.
bool GivesOnlyShape(const Node &node, size_t position) {
  if (position == 1) return node.Is({"Reshape", "TileFusion"});
  return position == 2 && node.Is({"SliceFusion", "StridedSlice"});
}

// Fills in what tells this prefix from one that computes something else at other sizes.
void Identify(const Graph &graph, const Values &values, const SampleTracer &tracer, const Steps &steps,
              FrozenPrefix &prefix) {
  for (uint32_t id : graph.inputs) {
    const Shape dims = ShapeOf(values[id]);
    const auto is_that_input = [&](const BatchedTensor &input) { return input.id == id; };
    if (AnyOf(prefix.inputs, is_that_input) && !dims.empty())
      prefix.sample_shapes.AddShape({dims.begin() + 1, dims.end()});
  }
  for (const BatchedTensor &feature : prefix.features) prefix.structure.AddNumber(feature.id);
  std::set<uint32_t> constants;
  for (const Step &step : steps) {
    const Node &node = graph.nodes[step.node];
    Ids inputs = step.kind == StepKind::kLibrary ? Ids{} : step.inputs;  // A fused step reads those of several nodes.
    for (size_t position = 0; !step.layer && position < node.inputs.size(); ++position) {
      if (!GivesOnlyShape(node, position)) inputs.push_back(node.inputs[position]);
    }
    for (uint32_t id : inputs) {
      if (!values.IsFrozen(id)) continue;
      if (graph.tensors[id].constant()) {
        constants.insert(id);
      } else {
        prefix.structure.AddTensor(values[id]);  // It was computed from shapes.
      }
    }
    for (uint32_t id : step.outputs) prefix.structure.AddShape(tracer.SampleShape(id));
  }
  prefix.constants.assign(constants.begin(), constants.end());
}

}  // namespace

FrozenPrefix TakeFrozenPrefix(const Graph &graph, const Values &values, Steps &steps, Steps &prefix_steps) {
  FrozenPrefix prefix;
  if (graph.inputs.empty() || !values[graph.inputs[0]].rank) return prefix;
  prefix.batch_size = values[graph.inputs[0]].dims[0];
  SampleTracer tracer(graph, values, InputsOfFrozenLayers(graph, values, steps), prefix.batch_size);
  std::vector<Dependence> dependences;
  for (const Step &step : steps) dependences.push_back(tracer.Trace(step));

  std::vector<bool> prefix_needs(values.size()), rest_needs(values.size());
  for (size_t id = 0; id < values.size(); ++id) rest_needs[id] = !values.IsTemporary(id);
  Steps per_sample = SelectSteps(steps, dependences, Dependence::kSample, prefix_needs);
  Steps rest = SelectSteps(steps, dependences, Dependence::kAnything, rest_needs);
  for (uint32_t id : graph.inputs) {
    if (prefix_needs[id]) prefix.inputs.push_back(tracer.Describe(id));
  }
  double multiplications = 0, feature_count = 0;
  for (size_t index = 0; index < steps.size(); ++index) {
    if (dependences[index] != Dependence::kSample) continue;
    multiplications += Multiplications(steps[index], graph.nodes[steps[index].node], values);
    for (uint32_t id : steps[index].outputs) {
      if (!rest_needs[id]) continue;
      prefix.features.push_back(tracer.Describe(id));
      feature_count += values[id].ElementsNum();
    }
  }
  if (multiplications > kMinWorkPerFeature * feature_count) {
    Identify(graph, values, tracer, per_sample, prefix);
    // Features that were cached at one batch size serve every other, and must not change a run's bits.
    for (Step &step : per_sample) step.batch_invariant = true;
    prefix_steps = std::move(per_sample);
    steps = std::move(rest);
  }
  return prefix;
}

}  // namespace bridge

// Adds up the buffers that grow with a model. The formulas follow the kernels, and allowances cover the small buffers.
#include <set>

#include "tuned/kernels/matmul.h"
#include "tuned/kernels/winograd.h"
#include "tuned/plan.h"

namespace bridge {
namespace {

constexpr size_t kBytesPerThread = 768 << 10;  // For its stack, and a matmul's packed blocks.
constexpr size_t kBytesPerStep = 2 << 10;      // For its task or its kernel.
constexpr size_t kCodeBytes = 2 << 20;         // For the pages of code that a first run reads.

// The floats that one step needs in ThreadPool::Workspace or the library's workspace, and in each thread's Scratch.
struct WorkingFloats {
  size_t shared = 0, per_thread = 0;
};

size_t SizeOf(const Values &values, uint32_t id) { return HasShape(values[id]) ? values[id].ElementsNum() : 0; }

// A matmul with a small result may compute its transpose, and one that is also deep sums several partial results.
WorkingFloats ForMatmul(size_t rows, size_t depth, size_t columns) {
  constexpr size_t kMaxOtherParts = 7;
  if (rows * columns > kMaxSpareResult) return {};
  const size_t other_parts = depth < 2 * std::max(rows, columns) ? 0 : std::min(depth / kDepthBlock, kMaxOtherParts);
  return {other_parts * rows * columns, rows * columns};
}

WorkingFloats ForConvolution(const Step &step, const Values &values) {
  // These are the thresholds at which kernels/convolution.cc changes its method.
  constexpr size_t kFewImages = 6, kShortFilterRow = 32, kSmallImage = 100, kLongBand = 120;
  const Window &window = step.window;
  const size_t window_floats = window.taps() * window.group_inputs();
  const size_t filters = window.out_channels * window_floats;
  if (window.pointwise() && step.kind == StepKind::kFilterGradient)
    return ForMatmul(window.out_channels, window.batch * window.input_pixels(), window.in_channels);
  if (window.depthwise() || window.pointwise()) return {filters};
  const size_t padded_image = window.y.padded() * window.x.padded() * window.group_inputs();
  const size_t copies = padded_image + window.x.output * window_floats;
  const bool few_images = window.batch < kFewImages;
  if (step.kind == StepKind::kFilterGradient) {
    if (!SumsByTaps(window)) return {filters, copies};
    return {window.floats() / window.groups};
  }
  const size_t packed = step.packed || HasFrozenFilters(step, values) ? 0 : filters;
  const bool forward = step.kind == StepKind::kConvolution;
  if (!forward || HasFrozenFilters(step, values)) {
    const auto winograd = Winograd::For(window, forward ? Direction::kForward : Direction::kBackward);
    if (winograd) return {packed ? winograd->PackedFloats() : 0, winograd->ScratchFloats()};
  }
  if (!forward) return {packed};
  if (few_images && window.output_pixels() <= kSmallImage)
    return {packed, padded_image + std::min(window.batch * window.output_pixels(), kLongBand) * window_floats};
  return {packed, window.x.filter * window.group_inputs() < kShortFilterRow ? copies : 0};
}

WorkingFloats ForStep(const Step &step, const Node &node, const Values &values) {
  const auto input = [&](size_t position) { return SizeOf(values, step.inputs[position]); };
  switch (step.kind) {
    case StepKind::kConvolution:
    case StepKind::kInputGradient:
    case StepKind::kFilterGradient:
      return ForConvolution(step, values);
    case StepKind::kMatmul:
      return ForMatmul(step.matmul.rows, step.matmul.depth, step.matmul.columns);
    case StepKind::kCrossEntropy:
      return {input(0)};
    case StepKind::kRecurrentGradient:
      return {2 * input(0)};
    case StepKind::kLibrary:
      if (step.inputs.size() < 2) return {};
      if (node.Is({"MatMulFusion", "FullConnection", "Conv2dTransposeFusion"})) return {input(0) + input(1)};
      return {node.Is({"Conv2DFusion", "Conv2DBackpropInputFusion"}) ? input(1) : 0};
    default:
      return {};
  }
}

// The library's kernel for a broadcast keeps the offsets of each row in its three tensors.
size_t OffsetTableBytes(const Step &step, const Node &node, const Values &values) {
  if (step.kind != StepKind::kLibrary || !node.Broadcasts() || step.inputs.size() != 2) return 0;
  const lite::Tensor &output = values[step.outputs[0]];
  const size_t size = SizeOf(values, step.outputs[0]);
  const size_t smaller = std::min(SizeOf(values, step.inputs[0]), SizeOf(values, step.inputs[1]));
  return smaller <= 1 || smaller >= size ? 0 : size / output.dims[output.rank - 1] * 3 * sizeof(size_t);
}

}  // namespace

MSBridgeMemory EstimateOutsideArena(const Steps &steps, const TaskContext &context) {
  const Values &values = context.values;
  WorkingFloats most;
  size_t kept_bytes = 0;
  // The pages of an input or an output take memory only from their first use.
  std::set<uint32_t> persistent(context.graph.inputs.begin(), context.graph.inputs.end());
  for (const Step &step : steps) {
    const Node &node = context.graph.nodes[step.node];
    const WorkingFloats floats = ForStep(step, node, values);
    most = {std::max(most.shared, floats.shared), std::max(most.per_thread, floats.per_thread)};
    const bool has_filters = step.kind == StepKind::kConvolution || step.kind == StepKind::kInputGradient;
    if (has_filters && HasFrozenFilters(step, values)) kept_bytes += PackedFloats(step, values) * sizeof(float);
    kept_bytes += OffsetTableBytes(step, node, values);
    for (uint32_t id : step.outputs) {
      if (!values.IsTemporary(id) && !IsConstant(values[id])) persistent.insert(id);
    }
  }
  MSBridgeMemory memory{};
  memory.workspace = most.shared * sizeof(float);
  memory.workspace += context.pool.size() * (most.per_thread * sizeof(float) + kBytesPerThread);
  memory.lasting = kept_bytes + steps.size() * kBytesPerStep + kCodeBytes;
  for (uint32_t id : persistent) memory.lasting += HasShape(values[id]) ? values[id].Size() : 0;
  return memory;
}

}  // namespace bridge

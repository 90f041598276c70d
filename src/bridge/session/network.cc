// Sets up the library's kernel for each node, and keeps the kernels consistent with weights that training changes.
#include "session/network.h"

#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

// Some kernels copy their last inputs, such as a bias, when they are built, and never read the originals again. Returns
// the index of the first such input, or the number of inputs if there is none.
size_t FirstCopiedInput(const Node &node, const Tensors &inputs, bool tuned) {
  // This kernel refreshes its copies after the steps that it has run, but knows nothing of those of a tuned plan.
  if (UsesBatchStatistics(node) && !tuned) return inputs.size();
  if (inputs.size() >= 2 && IsGroupedConvolution(node, ShapeOf(*inputs[1]))) return 1;
  if (node.Is({"Conv2DFusion", "Conv2dTransposeFusion", "MatMulFusion", "FullConnection"})) return 2;
  if (node.Is({"ScaleFusion", "BatchNorm", "FusedBatchNorm"})) return 1;
  return node.inputs.size();
}

// Whether the node reads a tensor's shape, or computes integers from constant integers.
bool ComputesShapesOnly(const Node &node, const Values &values) {
  const auto is_float = [&](uint32_t id) { return values[id].type == kFloat32; };
  const auto is_float_or_varies = [&](uint32_t id) { return is_float(id) || !IsConstant(values[id]); };
  return node.Is({"Shape", "Size", "Rank"}) ||
         !(AnyOf(node.inputs, is_float_or_varies) || AnyOf(node.outputs, is_float));
}

// Runs such a node, and turns its outputs into constants.
void Precompute(const Node &node, Kernel &kernel, Values &values) {
  kernel.Build();
  for (uint32_t output : node.outputs) values.MakePersistent(output);
  // The Shape kernel reads none of its input's data, but insists that there is some.
  lite::Tensor &input = values[node.inputs[0]];
  const bool needs_dummy_data = !input.data;
  if (needs_dummy_data) Borrow(input, values[node.outputs[0]].data);
  kernel.Run();
  if (needs_dummy_data) Borrow(input, nullptr);
  for (uint32_t output : node.outputs) values[output].category = lite::kConstTensor;
}

}  // namespace

bool IsUpdate(const Node &node, const Values &values) {
  // An assignment to a single number advances a counter.
  if (node.op == "Assign") return values[node.inputs[0]].ElementsNum() > 1;
  return AsOptimizer(node) || node.op == "AdamWeightDecay";
}

Network::Network(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites, Values &values,
                 KernelContext &context)
    : graph_(graph),
      values_(values),
      context_(context),
      fused_layers_(graph, roles, composites),
      nodes_(graph.nodes.size()) {
  // A fused layer's kernel reads the weights that its nodes would have decoded.
  for (uint32_t id : fused_layers_.skipped_nodes()) {
    const Node &node = graph.nodes[id];
    if (node.quantization == kNotQuantized) continue;
    values.Create(node.inputs);
    DecodeWeights(context, node, values.At(node.inputs));
    PrepareConstantInputs(id);
  }
  while (const FusedPass *misfit = TrySetUp(/*build_now=*/true)) fused_layers_.Drop(misfit->layer);
  uint64_t dropout_count = 0;
  for (size_t id = 0; id < nodes_.size(); ++id) {
    const Node &node = graph.nodes[id];
    if (node.op == "Dropout" && node.outputs.size() == 2) nodes_[id].dropout_layer = dropout_count++;
    if (nodes_[id].kernel || nodes_[id].optimizer) nodes_[id].is_update = IsUpdate(node, values);
    for (uint32_t written : WrittenInputs(node)) {
      if (!IsUpdate(node, values) && graph.tensors[written].producer == kNoProducer)
        backups_.emplace_back(&values[written], std::vector<char>(values[written].Size()));
    }
  }
}

// Sets up the nodes in run order, which infers their shapes. If a fused pass does not fit those, it stops and returns
// that. Otherwise it returns null.
const FusedPass *Network::TrySetUp(bool build_now) {
  for (uint32_t id : fused_layers_.train_nodes()) {
    if (const FusedPass *pass = fused_layers_.PassOf(id)) {
      if (!pass->TryInferShapes(values_)) return pass;
    } else if (!AsOptimizer(graph_.nodes[id])) {
      AddKernel(id, build_now);
    } else if (!nodes_[id].optimizer) {
      AddOptimizer(id);
    }
  }
  return nullptr;
}

void Network::AddSkippedKernels() {
  if (has_skipped_kernels_) return;
  for (uint32_t id : fused_layers_.skipped_nodes()) {
    const Node &node = graph_.nodes[id];
    const Shape fused_shape = ShapeOf(values_[node.outputs[0]]);
    AddKernel(id, /*build_now=*/false);
    // The readers of a layer's output have been set up for the shape that its pass gave it.
    const lite::Tensor &output = values_[node.outputs[0]];
    if (fused_layers_.PassOf(id) && (output.type != kFloat32 || ShapeOf(output) != fused_shape))
      node.Fail(kMSStatusLiteGraphFileError, "does not compute what its composite says");
  }
  has_skipped_kernels_ = true;
  SetMode(train_);
}

void Network::AddOptimizer(uint32_t id) {
  const Node &node = graph_.nodes[id];
  values_.Create(node.inputs);
  values_.Create(node.outputs);
  // Accumulated gradients are applied after a run, when temporary tensors are gone. So the other inputs must persist.
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i != AsOptimizer(node)->gradient) values_.MakePersistent(node.inputs[i]);
  }
  nodes_[id].optimizer = std::make_unique<Optimizer>(context_, node, values_.At(node.inputs), values_.At(node.outputs));
  for (uint32_t output : node.outputs) values_.MakePersistent(output);
  optimizers_.push_back(nodes_[id].optimizer.get());
}

void Network::UpdateShapes(bool has_shapes) {
  has_skipped_kernels_ = false;
  for (uint32_t id : fused_layers_.skipped_nodes()) nodes_[id].kernel.reset();
  if (has_shapes) {
    for (uint32_t id : fused_layers_.train_nodes()) {
      const NodeState &state = nodes_[id];
      if (!state.kernel) continue;
      state.kernel->Discard();
      if (state.precomputed || state.kernel->dynamic()) AddKernel(id, /*build_now=*/false);
    }
  } else if (const FusedPass *misfit = TrySetUp(/*build_now=*/false)) {
    graph_.nodes[misfit->node].Fail(kMSStatusLiteInferError,
                                    "is in a layer that does not fit the shapes of its inputs");
  }
  SetMode(train_);
}

// Without `build_now`, the kernel is built when it first runs.
void Network::AddKernel(uint32_t id, bool build_now) {
  const Node &node = graph_.nodes[id];
  NodeState &state = nodes_[id];
  values_.Create(node.inputs);
  values_.Create(node.outputs);
  state.kernel = std::make_unique<Kernel>(context_, node, values_.At(node.inputs), values_.At(node.outputs));
  PrepareConstantInputs(id);
  if (state.kernel->dynamic()) {
    for (uint32_t output : node.outputs) values_.SetDynamic(output);
    return;
  }
  for (uint32_t output : node.outputs) values_.GrowToFit(output);
  // The tuned plan seldom needs this kernel, and building it would pack the filters once more.
  if (context_.inference_only && node.op == "Conv2DFusion") return;
  state.precomputed = ComputesShapesOnly(node, values_);
  if (state.precomputed) return Precompute(node, *state.kernel, values_);
  if (build_now) state.kernel->Build();
  // Building has shown that the node can run. A tuned plan seldom needs the kernel.
  if (context_.tuned) state.kernel->Discard();
}

// Makes the node's constant inputs safe for its kernel, which assumes that constants never change.
void Network::PrepareConstantInputs(uint32_t id) {
  const Node &node = graph_.nodes[id];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const uint32_t input = node.inputs[i];
    // A weight that was decoded from int8 or float16 is in the library's memory, which has no padding for over-reads.
    if (values_[input].data && values_[input].owns_data) values_.MakePersistent(input);
    // On a large image, a transposed convolution copies its filters as it is built, even computed ones.
    if (i == 1 && node.op == "Conv2dTransposeFusion" && !values_.IsFrozen(input))
      nodes_[id].copies_trained_input = true;
    if (!values_.IsWritten(input)) continue;
    if (i >= FirstCopiedInput(node, values_.At(node.inputs), context_.tuned)) nodes_[id].copies_trained_input = true;
    // An element-wise kernel would broadcast a constant once and keep the result, so the weight poses as an input.
    if (node.Broadcasts()) values_[input].category = lite::kGraphInput;
  }
}

void Network::SetMode(bool train) {
  train_ = train;
  for (NodeState &state : nodes_) {
    if (state.kernel) state.kernel->SetMode(train);
  }
}

void Network::BeginStep(bool accumulate) {
  has_updated_ = false;
  for (auto &[tensor, bytes] : backups_) std::copy_n(static_cast<char *>(tensor->data), bytes.size(), bytes.begin());
  if (!accumulate) return;
  for (Optimizer *optimizer : optimizers_) optimizer->ReserveSum();
}

void Network::UndoStep() {
  for (auto &[tensor, bytes] : backups_) std::copy(bytes.begin(), bytes.end(), static_cast<char *>(tensor->data));
}

// Does what the library's kernel does in train mode. The outputs are the scaled result and a mask of ones and zeros.
void Network::RunSeededDropout(const Node &node, uint64_t layer) {
  // Hash the three numbers, one after another, into the seed of this mask's stream.
  const uint64_t stream = SplitMix64(SplitMix64(SplitMix64(*dropout_seed_, 0), step_count_), layer);
  // Each element draws a 32-bit number, and is kept if that is at most `largest_kept`.
  constexpr uint64_t kPossibleDraws = 1ULL << 32;
  const float keep_probability = node.attributes[attr::Dropout::keep_prob];
  const uint64_t kept_draws = static_cast<double>(keep_probability) * kPossibleDraws;
  const uint32_t largest_kept = std::clamp<uint64_t>(kept_draws, 1, kPossibleDraws) - 1;
  const float scale = keep_probability > 0 ? 1 / keep_probability : 0;
  const lite::Tensor &x = values_[node.inputs[0]];
  float *y = static_cast<float *>(values_[node.outputs[0]].MutableData());
  float *mask = static_cast<float *>(values_[node.outputs[1]].MutableData());
  if (!y || !mask) throw std::bad_alloc();
  BRIDGE_WIDEST(ApplyDropout)(stream, largest_kept, scale, Floats(x), y, mask, x.ElementsNum());
}

void Network::Run(uint32_t id, bool accumulate, const Hooks &hooks) {
  const Node &node = graph_.nodes[id];
  const auto call_hook = [&](const lite::KernelCallBack &hook) {
    if (hook)
      hook(values_.At(node.inputs), values_.At(node.outputs), {std::string(node.name), std::string(node.op), 0});
  };
  NodeState &state = nodes_[id];
  call_hook(hooks.before);
  if (state.is_update) NoteUpdate();
  if (state.optimizer) {
    state.optimizer->Run(accumulate);
  } else if (train_ && IsSeededDropout(id)) {
    RunSeededDropout(node, *state.dropout_layer);
  } else if (!state.precomputed) {
    if (state.copies_trained_input) state.kernel->Build();
    state.kernel->Run();
  }
  call_hook(hooks.after);
}

void Network::DiscardKernelsReading(const Ids &tensors) {
  std::vector<bool> changed(values_.size());
  for (uint32_t id : tensors) changed[id] = true;
  for (size_t id = 0; id < nodes_.size(); ++id) {
    const bool reads_one = AnyOf(graph_.nodes[id].inputs, [&](uint32_t input) { return bool{changed[input]}; });
    if (reads_one && nodes_[id].kernel) nodes_[id].kernel->Discard();
  }
}

}  // namespace bridge

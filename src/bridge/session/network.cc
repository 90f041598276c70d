// Sets up the library's kernel for each node, and keeps the kernels consistent with weights that training changes.
#include "session/network.h"

#include "session/undo.h"

namespace bridge {
namespace {

// Some kernels copy their last inputs, such as a bias, when they are built, and never read the originals again. Returns
// the index of the first such input, or the number of inputs if there is none.
size_t FirstCopiedInput(const Node &node, const Tensors &inputs) {
  if (IsGroupedConvolution(node, inputs)) return 1;
  if (node.Is({"Conv2DFusion", "Conv2dTransposeFusion", "MatMulFusion", "FullConnection"})) return 2;
  if (node.Is({"ScaleFusion", "BatchNorm", "FusedBatchNorm"}) && !UsesBatchStatistics(node)) return 1;
  return node.inputs.size();
}

}  // namespace

Network::Network(const Graph &graph, const Roles &roles, const std::vector<Composite> &composites, Values &values,
                 KernelContext &kernel_context)
    : graph_(graph), values_(values), fused_layers_(graph, roles, composites), nodes_(graph.nodes.size()) {
  // A fused layer's kernel reads the weights that its nodes would have decoded.
  for (uint32_t id : fused_layers_.skipped_nodes()) {
    const Node &node = graph.nodes[id];
    if (node.quantization == kNotQuantized) continue;
    values.Create(node.inputs);
    Kernel::DecodeWeights(kernel_context, node, values.At(node.inputs));
    PrepareConstantInputs(id);
  }
  while (const FusedPass *misfit = TrySetUp(kernel_context, /*build_now=*/true)) fused_layers_.Drop(misfit->layer);
  uint64_t dropout_count = 0;
  for (size_t id = 0; id < nodes_.size(); ++id) {
    const Node &node = graph.nodes[id];
    if (node.op == "Dropout" && node.outputs.size() == 2) nodes_[id].dropout_layer = dropout_count++;
    if (nodes_[id].kernel || nodes_[id].optimizer) nodes_[id].is_update = IsUpdate(node, values);
  }
}

// Sets up the nodes in run order, which infers their shapes. If a fused pass does not fit those, it stops and returns
// that. Otherwise it returns null.
const FusedPass *Network::TrySetUp(KernelContext &kernel_context, bool build_now) {
  for (uint32_t id : fused_layers_.train_nodes()) {
    if (const FusedPass *pass = fused_layers_.PassOf(id)) {
      if (!pass->TryInferShapes(values_)) return pass;
    } else if (!AsOptimizer(graph_.nodes[id])) {
      AddKernel(id, kernel_context, build_now);
    } else if (!nodes_[id].optimizer) {
      AddOptimizer(id, kernel_context);
    }
  }
  return nullptr;
}

void Network::AddSkippedKernels(KernelContext &kernel_context) {
  if (has_skipped_kernels_) return;
  for (uint32_t id : fused_layers_.skipped_nodes()) {
    const Node &node = graph_.nodes[id];
    const Shape fused_shape = ShapeOf(values_[node.outputs[0]]);
    AddKernel(id, kernel_context, /*build_now=*/false);
    // The readers of a layer's output have been set up for the shape that its pass gave it.
    const lite::Tensor &output = values_[node.outputs[0]];
    if (fused_layers_.PassOf(id) && (output.type != kFloat32 || ShapeOf(output) != fused_shape))
      throw Failure(kMSStatusLiteGraphFileError, node.Describe() + " does not compute what its composite says");
  }
  has_skipped_kernels_ = true;
  SetMode(train_);
}

void Network::DropSkippedKernels() {
  has_skipped_kernels_ = false;
  for (uint32_t id : fused_layers_.skipped_nodes()) nodes_[id].kernel.reset();
}

void Network::AddOptimizer(uint32_t id, KernelContext &kernel_context) {
  const Node &node = graph_.nodes[id];
  values_.Create(node.inputs);
  values_.Create(node.outputs);
  // Accumulated gradients are applied after a run, when temporary tensors are gone. So the other inputs must persist.
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i != AsOptimizer(node)->gradient) values_.MakePersistent(node.inputs[i]);
  }
  nodes_[id].optimizer =
      std::make_unique<Optimizer>(kernel_context, node, values_.At(node.inputs), values_.At(node.outputs));
  for (uint32_t output : node.outputs) values_.MakePersistent(output);
  optimizers_.push_back(nodes_[id].optimizer.get());
}

void Network::UpdateShapes(KernelContext &kernel_context) {
  DropSkippedKernels();
  if (const FusedPass *misfit = TrySetUp(kernel_context, /*build_now=*/false)) {
    throw Failure(kMSStatusLiteInferError,
                  "the layer of " + graph_.nodes[misfit->node].Describe() + " does not fit the shapes of its inputs");
  }
  SetMode(train_);
}

void Network::AdoptShapes(KernelContext &kernel_context) {
  DropSkippedKernels();
  for (uint32_t id : fused_layers_.train_nodes()) {
    NodeState &state = nodes_[id];
    if (!state.kernel) continue;
    if (state.precomputed || state.kernel->dynamic()) {
      AddKernel(id, kernel_context, /*build_now=*/false);
    } else {
      state.kernel->Discard();
    }
  }
  SetMode(train_);
}

void Network::AddKernel(uint32_t id, KernelContext &kernel_context, bool build_now) {
  const Node &node = graph_.nodes[id];
  NodeState &state = nodes_[id];
  values_.Create(node.inputs);
  values_.Create(node.outputs);
  state.kernel = std::make_unique<Kernel>(kernel_context, node, values_.At(node.inputs), values_.At(node.outputs));
  PrepareConstantInputs(id);
  if (state.kernel->dynamic()) {
    for (uint32_t output : node.outputs) values_.SetDynamic(output);
    return;
  }
  for (uint32_t output : node.outputs) values_.GrowToFit(output);
  // The tuned plan seldom needs this kernel, and building it would pack the filters once more.
  if (kernel_context.inference_only && node.op == "Conv2DFusion") return;
  state.precomputed = ComputesShapesOnly(node);
  if (state.precomputed) {
    Precompute(id);
    return;
  }
  if (build_now) state.kernel->Build();
  // Building has shown that the node can run. A tuned plan seldom needs the kernel.
  if (kernel_context.tuned) state.kernel->Discard();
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
    if (i >= FirstCopiedInput(node, values_.At(node.inputs))) nodes_[id].copies_trained_input = true;
    // An element-wise kernel would broadcast a constant once and keep the result, so the weight poses as an input.
    if (node.Broadcasts()) values_[input].category = lite::kGraphInput;
  }
}

// Runs a node that only computes with shapes, and turns its outputs into constants.
void Network::Precompute(uint32_t id) {
  const Node &node = graph_.nodes[id];
  Kernel &kernel = *nodes_[id].kernel;
  kernel.Build();
  for (uint32_t output : node.outputs) values_.MakePersistent(output);
  // The Shape kernel reads none of its input's data, but insists that there is some.
  lite::Tensor &input = values_[node.inputs[0]];
  const bool needs_dummy_data = !input.data;
  if (needs_dummy_data) Borrow(input, values_[node.outputs[0]].data);
  kernel.Run();
  if (needs_dummy_data) Borrow(input, nullptr);
  for (uint32_t output : node.outputs) values_[output].category = lite::kConstTensor;
}

// Whether the node reads a tensor's shape, or computes integers from constant integers.
bool Network::ComputesShapesOnly(const Node &node) const {
  if (node.Is({"Shape", "Size", "Rank"})) return true;
  const auto is_integer = [&](uint32_t id) { return values_[id].type != kFloat32; };
  const auto is_constant_integer = [&](uint32_t id) { return is_integer(id) && IsConstant(values_[id]); };
  return std::all_of(node.inputs.begin(), node.inputs.end(), is_constant_integer) &&
         std::all_of(node.outputs.begin(), node.outputs.end(), is_integer);
}

void Network::SetMode(bool train) {
  train_ = train;
  for (NodeState &state : nodes_) {
    if (state.kernel) state.kernel->SetMode(train);
  }
}

void Network::BeginStep(bool accumulate) {
  has_updated_ = false;
  if (!accumulate) return;
  for (Optimizer *optimizer : optimizers_) optimizer->ReserveSum();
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
  if (state.optimizer && accumulate) {
    state.optimizer->Accumulate();
  } else if (state.optimizer) {
    state.optimizer->Update();
  } else if (train_ && IsSeededDropout(id)) {
    const MaskKey key{mask_key_->seed, mask_key_->step, *state.dropout_layer};
    SeededDropout(key, node.attributes[attr::Dropout::keep_prob], values_[node.inputs[0]], values_.At(node.outputs));
  } else if (!state.precomputed) {
    if (state.copies_trained_input) state.kernel->Build();
    state.kernel->Run();
  }
  call_hook(hooks.after);
}

void Network::DiscardBatchNormKernels() {
  for (size_t id = 0; id < nodes_.size(); ++id) {
    if (UsesBatchStatistics(graph_.nodes[id])) nodes_[id].kernel->Discard();
  }
}

void Network::DiscardKernelsReading(const Ids &tensors) {
  std::vector<bool> changed(values_.size());
  for (uint32_t id : tensors) changed[id] = true;
  for (size_t id = 0; id < nodes_.size(); ++id) {
    const Ids &inputs = graph_.nodes[id].inputs;
    Kernel *kernel = nodes_[id].kernel.get();
    if (kernel && std::any_of(inputs.begin(), inputs.end(), [&](uint32_t input) { return changed[input]; }))
      kernel->Discard();
  }
}

}  // namespace bridge

#include "session/network.h"

#include "session/undo.h"

namespace bridge {
namespace {

// From which input on the node's kernel works from copies that it made when it was built.
size_t FirstCopiedInput(const Node &node, const Tensors &inputs) {
  if (IsGroupedConvolution(node, inputs)) return 1;
  if (node.Is({"Conv2DFusion", "Conv2dTransposeFusion", "MatMulFusion", "FullConnection"})) return 2;
  if (node.Is({"ScaleFusion", "BatchNorm", "FusedBatchNorm"}) && !UsesBatchStatistics(node)) return 1;
  return node.inputs.size();
}

}  // namespace

Network::Network(const Graph &graph, const Roles &roles, Values &values, Backend &backend)
    : graph_(graph), values_(values), steps_(graph.nodes.size()) {
  for (uint32_t id : roles.train_nodes) {
    if (AsOptimizer(graph.nodes[id])) {
      AddOptimizer(id, backend);
    } else {
      AddKernel(id, backend, true);
    }
  }
  uint64_t layers = 0;
  for (size_t id = 0; id < steps_.size(); ++id) {
    const Node &node = graph.nodes[id];
    if (node.op == "Dropout" && node.outputs.size() == 2) steps_[id].dropout_layer = layers++;
    if (steps_[id].kernel || steps_[id].optimizer) steps_[id].updates = IsUpdate(node, values);
  }
}

void Network::AddOptimizer(uint32_t id, Backend &backend) {
  const Node &node = graph_.nodes[id];
  // A virtual batch is applied after its last step, when temporary tensors are gone.
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i != AsOptimizer(node)->gradient) values_.Keep(node.inputs[i]);
  }
  steps_[id].optimizer = std::make_unique<Optimizer>(backend, node, values_.At(node.inputs), values_.At(node.outputs));
  for (uint32_t output : node.outputs) values_.Keep(output);
  optimizers_.push_back(steps_[id].optimizer.get());
}

void Network::FollowSizes(const Ids &nodes, Backend &backend) {
  for (uint32_t id : nodes) {
    if (!steps_[id].optimizer) AddKernel(id, backend, false);
  }
  SetMode(train_);
}

void Network::AddKernel(uint32_t id, Backend &backend, bool build) {
  const Node &node = graph_.nodes[id];
  Step &step = steps_[id];
  step.kernel = std::make_unique<Kernel>(backend, node, values_.At(node.inputs), values_.At(node.outputs));
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    // A weight that was decoded from int8 or float16 is in the library's memory, which has no slack behind it.
    if (values_[node.inputs[i]].data && values_[node.inputs[i]].owns_data) values_.Keep(node.inputs[i]);
    if (!values_.IsWritten(node.inputs[i])) continue;
    step.copies_trained_input |= i >= FirstCopiedInput(node, values_.At(node.inputs));
    // Such a kernel would broadcast a constant once and keep the result.
    if (node.Broadcasts()) values_[node.inputs[i]].category = lite::kGraphInput;
  }
  if (step.kernel->dynamic()) {
    for (uint32_t output : node.outputs) values_.SetDynamic(output);
    return;
  }
  for (uint32_t output : node.outputs) values_.Refit(output);
  // The tuned plan seldom needs it, and it would pack the filters once more.
  if (backend.only_predicts && node.op == "Conv2DFusion") return;
  step.precomputed = ComputesShapesOnly(node);
  if (build || step.precomputed) step.kernel->Build();
  // That has shown that it can run. A tuned plan seldom needs it, and an unrolled layer has thousands.
  if (backend.tuned && !step.precomputed) step.kernel->Discard();
  if (!step.precomputed) return;
  for (uint32_t output : node.outputs) values_.Keep(output);
  lite::Tensor &first = values_[node.inputs[0]];
  // Shape reads none of its input's data, but insists that there is some.
  const bool borrowed = !first.data;
  if (borrowed) Borrow(first, values_[node.outputs[0]].data);
  step.kernel->Run();
  if (borrowed) Borrow(first, nullptr);
  for (uint32_t output : node.outputs) values_[output].category = lite::kConstTensor;
}

bool Network::ComputesShapesOnly(const Node &node) const {
  if (node.Is({"Shape", "Size", "Rank"})) return true;
  const auto integral = [&](uint32_t id) { return values_[id].type != kFloat32; };
  const auto known = [&](uint32_t id) { return integral(id) && values_[id].category <= lite::kConstScalar; };
  return std::all_of(node.inputs.begin(), node.inputs.end(), known) &&
         std::all_of(node.outputs.begin(), node.outputs.end(), integral);
}

void Network::SetMode(bool train) {
  train_ = train;
  for (Step &step : steps_) {
    if (step.kernel) step.kernel->SetMode(train);
  }
}

void Network::BeginStep(bool accumulate) {
  has_updated_ = false;
  if (!accumulate) return;
  for (Optimizer *optimizer : optimizers_) optimizer->ReserveSum();
}

void Network::Run(uint32_t id, bool accumulate, const Hooks &hooks) {
  const Node &node = graph_.nodes[id];
  const auto notify = [&](const lite::KernelCallBack &hook) {
    if (hook) hook(values_.At(node.inputs), values_.At(node.outputs), {node.name, std::string(node.op), 0});
  };
  Step &step = steps_[id];
  notify(hooks.before);
  if (step.updates) NoteUpdate();
  if (step.optimizer) {
    accumulate ? step.optimizer->Accumulate() : step.optimizer->Update();
  } else if (step.dropout_layer && masks_ && train_ && !step.kernel->dynamic()) {
    SeededDropout({masks_->seed, masks_->step, *step.dropout_layer}, node.attributes[attr::Dropout::keep_prob],
                  values_[node.inputs[0]], values_.At(node.outputs));
  } else if (!step.precomputed) {
    if (step.copies_trained_input) step.kernel->Build();
    step.kernel->Run();
  }
  notify(hooks.after);
}

void Network::ReloadBatchNorms() {
  for (size_t id = 0; id < steps_.size(); ++id) {
    if (UsesBatchStatistics(graph_.nodes[id])) steps_[id].kernel->Discard();
  }
}

void Network::Reload(const Ids &tensors) {
  std::vector<bool> changed(values_.size());
  for (uint32_t id : tensors) changed[id] = true;
  for (size_t id = 0; id < steps_.size(); ++id) {
    const Ids &inputs = graph_.nodes[id].inputs;
    Kernel *kernel = steps_[id].kernel.get();
    if (kernel && std::any_of(inputs.begin(), inputs.end(), [&](uint32_t input) { return changed[input]; }))
      kernel->Discard();
  }
}

}  // namespace bridge

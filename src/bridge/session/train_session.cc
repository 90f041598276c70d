// Runs a training model's steps on the plain or the tuned path, recovers from a failed step, and applies the caller's
// changes to shapes, weights and the learning rate.
#include "session/train_session.h"

#include <malloc.h>

#include <cmath>
#include <thread>
#include <unordered_map>
#include <utility>

namespace bridge {
namespace {

// Planning a larger graph frees enough memory to be worth returning to the system.
constexpr size_t kManyNodes = 4096;
// Beside the full batch, there are the last batches of training and of validation, and a single sample.
constexpr size_t kMaxSavedSizes = 3;

KernelContext NewKernelContext(const Context &context, const Graph &graph, bool inference_only) {
  // A tuned plan has threads of its own. The library's threads spin between jobs, which is costly when cores are
  // scarce.
  const bool tuned = context.IsTuningEnabled();
  const int threads = tuned ? 1 : context.ThreadCount();
  const auto library_context = context.ToLibraryContext(threads, /*allow_float16=*/false);
  Require(library_context->Init() == 0, kMSStatusLiteThreadPoolError, "the library could not start its threads");
  // The library's new thread allocates as it starts, and a failure there ends the process. So let it run first.
  std::this_thread::yield();
  return {library_context, threads, graph.version, {}, inference_only, tuned};
}

// Points each constant for which the context has other memory at that memory.
Graph WithBorrowedConstants(Graph graph, const Context &context) {
  for (TensorSpec &tensor : graph.tensors) {
    const auto entry = context.borrowed.find(tensor.name);
    if (!tensor.constant() || entry == context.borrowed.end()) continue;
    tensor.data = entry->second.data;
    tensor.shared_owner = entry->second.owner;
    tensor.borrowed = !tensor.shared_owner;
  }
  return graph;
}

// Looks up the composites' tensors by their names. A variant of a model may lack some. A composite is then left out if
// that is an operand, and loses its backward pass if that is a result's gradient.
std::vector<Composite> FindComposites(const Graph &graph, const std::vector<NamedComposite> &listed) {
  // The graph may have far more tensors than the composites name, so only those names go into the table.
  std::unordered_map<std::string_view, uint32_t> ids_by_name;
  for (const NamedComposite &entry : listed) {
    for (const auto *names : {&entry.operands, &entry.results, &entry.result_gradients, &entry.operand_gradients}) {
      for (const std::string &name : *names) ids_by_name[name] = kNoTensor;
    }
  }
  for (size_t id = 0; id < graph.tensors.size(); ++id) {
    const auto entry = ids_by_name.find(graph.tensors[id].name);
    if (entry != ids_by_name.end() && !entry->first.empty()) entry->second = id;
  }
  const auto find_all = [&](const std::vector<std::string> &names) {
    Ids ids;
    for (const std::string &name : names) ids.push_back(ids_by_name.at(name));
    return ids;
  };
  const auto lacks_any = [&](const std::vector<std::string> &names) {
    return AnyOf(names, [&](const std::string &name) { return !name.empty() && ids_by_name.at(name) == kNoTensor; });
  };

  std::vector<Composite> composites;
  for (const NamedComposite &entry : listed) {
    if (lacks_any(entry.operands)) continue;
    composites.push_back({entry.kind, entry.is_dense, entry.cell, find_all(entry.operands), find_all(entry.results),
                          find_all(entry.result_gradients), find_all(entry.operand_gradients), entry.batch_axis});
    Ids &gradients = composites.back().operand_gradients;
    if (lacks_any(entry.result_gradients)) gradients.assign(gradients.size(), kNoTensor);
  }
  return composites;
}

// Whether an allocation might fail during a plan's first run. The estimate is generous: no step of a plan needs more
// than a few times its largest tensor for a workspace.
bool MayRunOutOfMemory(const Graph &graph, const Values &values, size_t threads) {
  constexpr size_t kHeapPerThread = 128 << 20;  // glibc reserves that much for a thread's heap.
  constexpr size_t kModelCopies = 4;
  constexpr size_t kTensorsPerWorkspace = 16;
  size_t largest_bytes = 0;
  for (size_t id = 0; id < values.size(); ++id) {
    if (HasShape(values[id])) largest_bytes = std::max(largest_bytes, values[id].Size());
  }
  const size_t bytes_per_thread = kHeapPerThread + kTensorsPerWorkspace * largest_bytes;
  return !HasHeadroom(kModelCopies * graph.bytes.size() + threads * bytes_per_thread);
}

// Whether that constant may be a convolution's filters, or belong to a batch norm that is folded into filters.
bool IsPackedIntoFilters(const Graph &graph, uint32_t id) {
  return AnyOf(graph.nodes, [&](const Node &node) {
    return Contains(node.inputs, id) && node.inputs[0] != id &&
           node.Is({"Conv2DFusion", "Conv2DBackpropInputFusion", "Conv2dTransposeFusion", "FusedBatchNorm"});
  });
}

}  // namespace

TrainSession::TrainSession(Graph graph, const Context &context, const TrainConfig &config)
    : graph_(BypassRepairs(WithBorrowedConstants(std::move(graph), context))),
      roles_(graph_, config),
      composites_(context.IsTuningEnabled() ? FindComposites(graph_, context.composites) : std::vector<Composite>()),
      kernel_context_(NewKernelContext(context, graph_, config.inference_only)),
      values_(graph_),
      network_(graph_, roles_, composites_, values_, kernel_context_),
      pool_(context.ThreadCount()),
      task_context_{graph_, composites_, values_, pool_, arena_} {
  for (uint32_t id : roles_.train_outputs) values_.MakePersistent(id);
  for (uint32_t id : roles_.eval_outputs) values_.MakePersistent(id);
  values_.RecordFullShapes();
}

// Plans the memory for running `nodes` in order. The tensors in `alive` can be read afterwards.
Layout TrainSession::PlanMemory(const Ids &nodes, const Ids &alive) const {
  Layout layout;
  for (uint32_t id : nodes) layout.Add(values_, graph_.nodes[id].inputs, graph_.nodes[id].outputs);
  layout.Finish(alive);
  return layout;
}

// Points the temporary tensors into the arena as `layout` says. What eval mode's plan kept in the arena is then lost.
void TrainSession::Bind(const Layout &layout) {
  if (bound_layout_ == &layout) return;
  bound_layout_ = nullptr;  // In case binding throws.
  if (plans_.tuned[kEvaluation]) plans_.tuned[kEvaluation]->InvalidatePrecomputed();
  layout.Bind(values_, arena_);
  bound_layout_ = &layout;
}

void TrainSession::Run(const Hooks &hooks) {
  step_was_partial_ = false;
  Require(has_valid_shapes_, kMSStatusLiteError, "the last change of the model's sizes has failed");
  profile_.text.clear();
  const bool train = train_mode();
  try {
    if (train) network_.BeginStep(accumulates_gradients());
    // Callbacks must see the file's own nodes, which a tuned plan has rewritten.
    if (kernel_context_.tuned && !hooks.before && !hooks.after) {
      RunTuned();
    } else {
      RunPlain(hooks);
    }
    if (train && accumulates_gradients() && ++accumulated_steps_ == steps_per_update_) FlushVirtualBatch();
    if (train) network_.EndStep();
  } catch (...) {
    step_was_partial_ = train && network_.has_updated();
    if (train) network_.UndoStep();
    DropPlans();
    ForgetPackedFilters();  // Some may be half packed.
    throw;
  }
}

Plan &TrainSession::CurrentPlan() {
  if (plans_.tuned[mode()] && !plans_.tuned[mode()]->Suits(task_context_.memory_budget)) DropPlans();
  std::unique_ptr<Plan> &plan = plans_.tuned[mode()];
  if (!plan) {
    plan = std::make_unique<Plan>(task_context_, network_, values_, mode());
    // glibc would keep what the planning has freed.
    if (network_.fused_layers().train_nodes().size() > kManyNodes) malloc_trim(0);
  }
  return *plan;
}

MSBridgeMemory TrainSession::PlanWithin(size_t budget, bool has_hooks) {
  Require(has_valid_shapes_, kMSStatusLiteError, "the last change of the model's sizes has failed");
  task_context_.memory_budget = budget;
  if (kernel_context_.tuned && !has_hooks) return CurrentPlan().memory();
  const size_t arena_size = CurrentLayout().arena_size();
  Steps steps;
  for (uint32_t id : plain_nodes())
    steps.push_back({StepKind::kLibrary, id, graph_.nodes[id].inputs, graph_.nodes[id].outputs, ""});
  MSBridgeMemory memory = EstimateOutsideArena(steps, task_context_);
  memory.arena = arena_size;
  return memory;
}

void TrainSession::ReleaseMemory() {
  bound_layout_ = nullptr;
  saved_plans_.clear();
  arena_ = {};
  kernel_context_.workspace = {};
  pool_.ReleaseMemory();
  held_.arena = held_.workspace = 0;
  ++release_count_;
  malloc_trim(0);
}

// Buffers only grow. So two plans that each fit the budget could together exceed it, as could the feature cache.
void TrainSession::StayInBudget(const MSBridgeMemory &need) {
  const size_t budget = task_context_.memory_budget;
  const auto with_need = [&] {
    return MSBridgeMemory{std::max(arena_.size(), need.arena), std::max(held_.workspace, need.workspace),
                          std::max(held_.lasting, need.lasting)};
  };
  const bool holds_spare = arena_.size() > need.arena || held_.workspace > need.workspace;
  if (holds_spare && TotalOf(with_need()) > budget) ReleaseMemory();
  held_ = with_need();
  feature_cache_.SetRoom(budget - std::min(budget, TotalOf(held_)));
}

void TrainSession::RunTuned() {
  Plan &plan = CurrentPlan();
  StayInBudget(plan.memory());
  Bind(plan.layout());
  plan.layout().BindViews(values_);
  // A plan allocates during its first run, and updates each weight as early as it can. A failed allocation could thus
  // leave a partial step. So if memory is short, the plan first runs without its updates. It does so twice, since only
  // the second run finds all buffers in place.
  if (plan.allocated_at != release_count_ && train_mode() && MayRunOutOfMemory(graph_, values_, pool_.size())) {
    constexpr int kDryRuns = 2;
    for (int run = 0; run < kDryRuns; ++run) {
      plan.DryRun();
      network_.UndoStep();
    }
  }
  plan.Run(accumulates_gradients(), feature_cache_, profile_);
  plan.allocated_at = release_count_;
}

void TrainSession::SetUpAllNodes() {
  try {
    network_.AddSkippedKernels();
  } catch (...) {
    has_valid_shapes_ = false;
    DropPlans();
    throw;
  }
}

const Layout &TrainSession::CurrentLayout() {
  SetUpAllNodes();
  std::optional<Layout> &layout = plans_.plain[mode()];
  if (!layout) layout = PlanMemory(plain_nodes());
  return *layout;
}

void TrainSession::RunPlain(const Hooks &hooks) {
  Bind(CurrentLayout());
  for (uint32_t id : plain_nodes()) {
    const Node &node = graph_.nodes[id];
    profile_.Time(node.op, node.name, [&] { network_.Run(id, accumulates_gradients(), hooks); });
  }
}

// Drops all plans and layouts. The next run makes them again.
void TrainSession::DropPlans() {
  bound_layout_ = nullptr;
  plans_ = {};
  saved_plans_.clear();
  values_.Reset();
}

// Frees the packed filters, and the features that were computed with them.
void TrainSession::ForgetPackedFilters() {
  for (auto &[output, packed] : task_context_.frozen_filters) packed = {};  // Tasks point to these entries.
  feature_cache_.Reset(feature_cache_.budget());
}

void TrainSession::ResizeTensor(uint32_t id, const lite::Tensor &source) {
  const TensorSpec &spec = graph_.tensors[id];
  lite::Tensor &target = values_[id];
  const bool fits = source.data && source.type == spec.type && source.type == target.type && source.Size() &&
                    source.Size() <= NewTensor(spec.type, spec.dims)->Size();
  const bool is_resizable = target.data && spec.producer == kNoProducer && !spec.borrowed && !values_.IsWritten(id);
  if (!fits || !is_resizable)
    throw Failure(kMSStatusLiteParamInvalid, "tensor '" + source.name + "' cannot take that shape or type");
  if (spec.constant() && spec.type == kFloat32 && !task_context_.frozen_filters.empty()) {
    const bool changes = ShapeOf(source) != ShapeOf(target) || memcmp(source.data, target.data, source.Size()) != 0;
    if (changes && IsPackedIntoFilters(graph_, id)) ForgetPackedFilters();
  }
  SetShape(target, ShapeOf(source));
  memmove(target.data, source.data, source.Size());
}

// Returns a digest of all that `SetShapes` may have changed, apart from the inputs' data.
Digest TrainSession::DigestOfSizes() const {
  Digest digest;
  for (uint32_t id : graph_.inputs) digest.AddShape(ShapeOf(values_[id]));
  for (uint32_t id : resized_constants_) digest.AddTensor(values_[id]);
  return digest;
}

void TrainSession::SetShapes(const Tensors &tensors) {
  has_valid_shapes_ = false;
  bound_layout_ = nullptr;
  try {
    std::unordered_map<std::string_view, const lite::Tensor *> sources_by_name;
    for (const lite::Tensor *tensor : tensors) sources_by_name[tensor->name] = tensor;
    const Ids targets = Filter(IdRange(graph_.tensors.size()),
                               [&](uint32_t id) { return sources_by_name.count(graph_.tensors[id].name); });
    for (uint32_t id : targets) {
      if (graph_.tensors[id].constant()) resized_constants_.insert(id);
    }
    if (plans_.plain[kEvaluation] || plans_.plain[kTraining] || plans_.tuned[kEvaluation] || plans_.tuned[kTraining]) {
      plans_.sizes = DigestOfSizes();
      plans_.tensors = values_.Save();
      saved_plans_.push_front(std::exchange(plans_, {}));
    }
    for (uint32_t id : targets) ResizeTensor(id, *sources_by_name[graph_.tensors[id].name]);
    const Digest sizes = DigestOfSizes();
    const auto saved = std::find_if(saved_plans_.begin(), saved_plans_.end(),
                                    [&](const Plans &candidate) { return candidate.sizes == sizes; });
    const bool is_known = saved != saved_plans_.end();
    if (is_known) {
      plans_ = std::move(*saved);
      saved_plans_.erase(saved);
      values_.Restore(std::move(plans_.tensors));
    }
    network_.UpdateShapes(/*has_shapes=*/is_known);
    if (saved_plans_.size() > kMaxSavedSizes) saved_plans_.pop_back();
  } catch (...) {
    DropPlans();
    throw;
  }
  has_valid_shapes_ = true;
}

void TrainSession::KeepPredictions(bool keep) {
  if (task_context_.keeps_predictions == keep) return;
  task_context_.keeps_predictions = keep;
  saved_plans_.clear();
  if (plans_.tuned[kTraining]) DropPlans();
}

void TrainSession::SetLearningRate(float learning_rate) {
  Require(learning_rate >= 0 && std::isfinite(learning_rate), kMSStatusLiteParamInvalid,
          "the learning rate must be finite and not negative");
  for (Optimizer *optimizer : network_.optimizers()) optimizer->SetLearningRate(learning_rate);
}

void TrainSession::FlushVirtualBatch() {
  accumulated_steps_ = 0;
  for (Optimizer *optimizer : network_.optimizers()) optimizer->ApplySum();
}

void TrainSession::SetupVirtualBatch(int multiplier, float learning_rate) {
  Require(std::isfinite(learning_rate), kMSStatusLiteParamInvalid, "the learning rate must be finite");
  FlushVirtualBatch();
  // The learning rate that was set before is kept only when accumulation starts.
  const bool stops = multiplier <= 1;
  if (stops || accumulates_gradients()) {
    for (Optimizer *optimizer : network_.optimizers()) {
      optimizer->ResetLearningRate();
      if (stops) optimizer->ReleaseSum();
    }
  }
  steps_per_update_ = std::max(multiplier, 1);
  if (accumulates_gradients()) SetLearningRate(learning_rate < 0 ? LearningRate() / steps_per_update_ : learning_rate);
}

Tensors TrainSession::FloatConstants() const {
  Tensors weights;
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    if (graph_.tensors[id].constant() && values_[id].type == kFloat32) weights.push_back(&values_[id]);
  }
  return weights;
}

void TrainSession::UpdateConstants(const Tensors &weights) {
  Require(!weights.empty(), kMSStatusLiteInputParamInvalid, "there are no weights to update");
  std::unordered_map<std::string_view, uint32_t> constants;
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    if (graph_.tensors[id].constant()) constants.emplace(graph_.tensors[id].name, id);
  }
  Ids targets;
  for (const lite::Tensor *weight : weights) {
    const auto refuse = [&](const char *what) {
      return Failure(kMSStatusLiteParamInvalid, "weight '" + weight->name + "' " + what);
    };
    const auto entry = constants.find(weight->name);
    if (entry == constants.end()) throw refuse("is not in the model");
    const lite::Tensor &target = values_[entry->second];
    if (!weight->data) throw refuse("has no data");
    if (weight->type != kFloat32 || target.type != kFloat32) throw refuse("is not float32");
    if (ShapeOf(*weight) != ShapeOf(target)) throw refuse("has another shape in the model");
    targets.push_back(entry->second);
  }
  for (size_t i = 0; i < weights.size(); ++i) memmove(values_[targets[i]].data, weights[i]->data, weights[i]->Size());
  network_.DiscardKernelsReading(targets);
  if (plans_.tuned[kEvaluation]) plans_.tuned[kEvaluation]->InvalidatePrecomputed();
  if (AnyOf(targets, [&](uint32_t id) { return !values_.IsWritten(id); })) ForgetPackedFilters();
}

void TrainSession::Evaluate(const Ids &nodes, const Ids &results) {
  if (nodes.empty()) return;
  bound_layout_ = nullptr;
  PlanMemory(nodes, results).Bind(values_, arena_);
  const bool train = train_mode();
  network_.SetMode(/*train=*/false);
  try {
    for (uint32_t id : nodes) network_.Run(id, /*accumulate=*/false, Hooks{});
  } catch (...) {
    network_.SetMode(train);
    throw;
  }
  network_.SetMode(train);
}

}  // namespace bridge

#include "session/train_session.h"

#include <malloc.h>

#include <cmath>
#include <thread>
#include <unordered_map>
#include <utility>

#include "session/headroom.h"

namespace bridge {
namespace {

constexpr size_t kManyNodes = 4096;

Backend NewBackend(const Context &context, const Graph &graph, bool only_predicts) {
  // A tuned plan has threads of its own. The library's spin between jobs, which is costly when cores are scarce.
  const int threads = context.Tunes() ? 1 : context.ThreadCount();
  Backend backend{context.ForLibrary(threads, false), threads, graph.version, {}, only_predicts, context.Tunes()};
  Require(backend.context->Init() == 0, kMSStatusLiteThreadPoolError, "the library could not start its threads");
  // The library's new thread allocates as it starts, and a failure there ends the process. So it goes first.
  std::this_thread::yield();
  return backend;
}

Graph WithBorrowedConstants(Graph graph, const Context &context) {
  for (TensorSpec &tensor : graph.tensors) {
    const auto found = context.borrowed.find(tensor.name);
    tensor.borrowed = tensor.constant() && found != context.borrowed.end();
    if (tensor.borrowed) tensor.data = found->second;
  }
  return graph;
}

}  // namespace

TrainSession::TrainSession(Graph graph, const Context &context, const TrainConfig &config)
    : graph_(BypassRepairs(WithBorrowedConstants(std::move(graph), context))),
      roles_(config.only_predicts ? Roles(graph_) : Roles(graph_, config.loss_names)),
      backend_(NewBackend(context, graph_, config.only_predicts)),
      values_(graph_),
      network_(graph_, roles_, values_, backend_),
      undo_(graph_, values_),
      tuned_(context.Tunes()),
      pool_(context.ThreadCount()),
      task_context_{graph_, values_, pool_} {
  for (uint32_t id : roles_.train_outputs) values_.Keep(id);
  for (uint32_t id : roles_.eval_outputs) values_.Keep(id);
}

Layout TrainSession::LayOut(const Ids &nodes, const Ids &alive) const {
  Layout layout;
  for (uint32_t id : nodes) layout.Add(values_, graph_.nodes[id].inputs, graph_.nodes[id].outputs);
  layout.Finish(alive);
  return layout;
}

void TrainSession::Bind(const Layout &layout) {
  if (bound_ == &layout) return;
  bound_ = nullptr;
  if (plans_[0]) plans_[0]->InvalidatePrecomputed();
  layout.Bind(values_, arena_);
  bound_ = &layout;
}

void TrainSession::Run(const Hooks &hooks) {
  step_was_partial_ = false;
  Require(sized_, kMSStatusLiteError, "the last change of the model's sizes has failed");
  profile_.text.clear();
  if (train_) undo_.Save();
  try {
    network_.BeginStep(train_ && multiplier_ > 1);
    // Callbacks see the file's own nodes.
    tuned_ && !hooks.before && !hooks.after ? RunTuned() : RunPlain(hooks);
    if (train_ && multiplier_ > 1 && ++accumulated_ == multiplier_) FlushVirtualBatch();
  } catch (...) {
    Recover();
    throw;
  }
  if (train_) network_.CountStep();
}

void TrainSession::Recover() {
  step_was_partial_ = network_.has_updated();
  if (train_) undo_.Restore();
  kernels_outdated_ |= train_;
  // A plan may hold filters that were half packed.
  if (tuned_) DropPlans();
}

// The bound is generous: no step of a plan needs more than a few times its largest tensor for a workspace.
bool TrainSession::MayRunOutOfMemory() const {
  constexpr size_t kForEachThread = 128 << 20;  // glibc reserves that much for a thread's heap.
  size_t largest = 0;
  for (size_t id = 0; id < values_.size(); ++id) {
    if (HasShape(values_[id])) largest = std::max(largest, values_[id].Size());
  }
  return !HasHeadroom(4 * graph_.bytes.size() + pool_.size() * (kForEachThread + 16 * largest));
}

void TrainSession::RunTuned() {
  std::unique_ptr<Plan> &plan = plans_[train_];
  const bool is_new = !plan;
  if (is_new) {
    plan = train_ ? PlanTraining(task_context_, network_, values_, roles_.train_nodes)
                  : PlanEvaluation(task_context_, network_, values_, roles_.eval_nodes);
    if (graph_.nodes.size() > kManyNodes) malloc_trim(0);  // glibc would keep what the planning has freed.
  }
  Bind(plan->layout());
  plan->layout().BindViews(values_);
  kernels_outdated_ |= train_;
  // A plan allocates as it first runs, and updates each weight early. The second rehearsal finds all buffers in place.
  const int rehearsals = is_new && train_ && MayRunOutOfMemory() ? 2 : 0;
  for (int turn = 0; turn < rehearsals; ++turn) {
    plan->DryRun();
    undo_.Restore();
  }
  plan->Run(multiplier_ > 1, feature_cache_, profile_);
}

void TrainSession::RunPlain(const Hooks &hooks) {
  const Ids &nodes = train_ ? roles_.train_nodes : roles_.eval_nodes;
  std::optional<Layout> &layout = layouts_[train_];
  if (!layout) layout = LayOut(nodes);
  Bind(*layout);
  if (std::exchange(kernels_outdated_, false)) network_.ReloadBatchNorms();
  for (uint32_t id : nodes) {
    const Profile::Timer timer(profile_, graph_.nodes[id].op, graph_.nodes[id].name);
    network_.Run(id, multiplier_ > 1, hooks);
  }
}

void TrainSession::Resize(const Tensors &, const std::vector<Shape> &) {
  throw Failure(kMSStatusLiteNotSupport, "a training graph has fixed shapes: export it for inference and resize that");
}

void TrainSession::DropPlans() {
  bound_ = nullptr;
  for (auto &plan : plans_) plan.reset();
  for (auto &layout : layouts_) layout.reset();
  task_context_.frozen_filters.clear();
  feature_cache_.Reset(feature_cache_.budget());
  values_.Reset();
}

void TrainSession::SetSizes(const Tensors &tensors) {
  std::unordered_map<std::string_view, const lite::Tensor *> given;
  for (const lite::Tensor *tensor : tensors) given[tensor->name] = tensor;
  sized_ = false;
  DropPlans();
  for (size_t id = 0; id < graph_.tensors.size(); ++id) {
    const TensorSpec &spec = graph_.tensors[id];
    const auto found = given.find(spec.name);
    if (found == given.end()) continue;
    const lite::Tensor &source = *found->second;
    lite::Tensor &target = values_[id];
    const bool fits = source.data && source.type == spec.type && source.type == target.type && source.Size() &&
                      source.Size() <= NewTensor(spec.type, spec.dims)->Size();
    if (!fits || !target.data || spec.producer != kNoProducer || spec.borrowed || values_.IsWritten(id))
      throw Failure(kMSStatusLiteParamInvalid, "tensor '" + spec.name + "' cannot take that shape or type");
    target.rank = source.rank;
    std::copy_n(source.dims, source.rank, target.dims);
    memmove(target.data, source.data, source.Size());
  }
  network_.FollowSizes(roles_.train_nodes, backend_);
  sized_ = true;
}

void TrainSession::KeepPredictions(bool keep) {
  if (std::exchange(task_context_.keeps_predictions, keep) != keep && plans_[1]) DropPlans();
}

void TrainSession::SetTrainMode(bool train) {
  network_.SetMode(train);
  train_ = train;
}

float TrainSession::LearningRate() const {
  return network_.optimizers().empty() ? 0 : network_.optimizers()[0]->learning_rate();
}

void TrainSession::SetLearningRate(float rate) {
  Require(rate >= 0 && std::isfinite(rate), kMSStatusLiteParamInvalid,
          "the learning rate must be finite and not negative");
  for (Optimizer *optimizer : network_.optimizers()) optimizer->SetRate(rate);
}

void TrainSession::FlushVirtualBatch() {
  accumulated_ = 0;
  for (Optimizer *optimizer : network_.optimizers()) optimizer->Flush();
}

// As upstream: gradients are summed, a negative rate divides the current one, and leaving restores the file's.
void TrainSession::SetupVirtualBatch(int multiplier, float rate) {
  Require(std::isfinite(rate), kMSStatusLiteParamInvalid, "the learning rate must be finite");
  FlushVirtualBatch();
  if (multiplier <= 1 || multiplier_ > 1) {
    for (Optimizer *optimizer : network_.optimizers()) {
      optimizer->ResetRate();
      if (multiplier <= 1) optimizer->ReleaseSum();
    }
  }
  multiplier_ = std::max(multiplier, 1);
  if (multiplier_ > 1) SetLearningRate(rate < 0 ? LearningRate() / multiplier_ : rate);
}

void TrainSession::ScaleGradients(float factor) {
  Require(std::isfinite(factor), kMSStatusLiteParamInvalid, "the factor must be finite");
  for (Optimizer *optimizer : network_.optimizers()) optimizer->Scale(factor);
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
    const auto found = constants.find(weight->name);
    if (found == constants.end()) throw refuse("is not in the model");
    const lite::Tensor &target = values_[targets.emplace_back(found->second)];
    if (!weight->data) throw refuse("has no data");
    if (weight->type != kFloat32 || target.type != kFloat32) throw refuse("is not float32");
    if (ShapeOf(*weight) != ShapeOf(target)) throw refuse("has another shape in the model");
  }
  for (size_t i = 0; i < weights.size(); ++i) memmove(values_[targets[i]].data, weights[i]->data, weights[i]->Size());
  network_.Reload(targets);
  if (plans_[0]) plans_[0]->InvalidatePrecomputed();
  if (std::all_of(targets.begin(), targets.end(), [&](uint32_t id) { return values_.IsWritten(id); })) return;
  for (auto &[output, packed] : task_context_.frozen_filters) packed = {};
  feature_cache_.Reset(feature_cache_.budget());
}

void TrainSession::Evaluate(const Ids &nodes, const Ids &results) {
  if (nodes.empty()) return;
  bound_ = nullptr;
  LayOut(nodes, results).Bind(values_, arena_);
  network_.SetMode(false);
  try {
    for (uint32_t id : nodes) network_.Run(id, false, {});
  } catch (...) {
    network_.SetMode(train_);
    throw;
  }
  network_.SetMode(train_);
}

}  // namespace bridge

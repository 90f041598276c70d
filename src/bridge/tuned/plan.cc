#include "tuned/plan.h"

#include "session/undo.h"
#include "tuned/kernels/cross_entropy.h"
#include "tuned/kernels/masked_loss.h"
#include "tuned/kernels/updates.h"
#include "tuned/passes/fusion.h"
#include "tuned/passes/int8_weights.h"
#include "tuned/passes/lower.h"
#include "tuned/passes/packing.h"
#include "tuned/passes/rewrite.h"

namespace bridge {

Plan::Plan(TaskContext &context, Network &network, Values &values, const Ids &nodes, bool train)
    : graph_(context.graph), pool_(context.pool), network_(network), values_(values) {
  Steps rest = Lower(graph_, network, values, nodes, train), opening;
  ReadCodes(graph_, values, rest);
  Rewrite(graph_, values, train, rest);
  if (!context.keeps_predictions) OverwriteLogits(values, rest);
  if (train) {
    opening = front_.emplace(graph_, values, rest).TakeSteps();
    PackOnce(graph_, values, false, opening);
  }
  PackOnce(graph_, values, !train, rest);
  if (!train) opening = TakeConstantSteps(graph_, values, rest);
  Fuse(graph_, values, {}, rest);
  UpdateEarly(graph_, values, rest);
  std::vector<bool> wanted(values.size());
  for (size_t at = 0; train && at < front_->features.size(); ++at) wanted[front_->features[at].id] = true;
  for (size_t at = 0; !train && at < rest.size(); ++at) {
    for (uint32_t id : rest[at].inputs) wanted[id] = true;
  }
  Fuse(graph_, values, wanted, opening);
  Ids lasting;
  const auto add = [&](Steps &steps, bool lasts) {
    for (Step &step : steps) {
      for (uint32_t id : step.outputs) {
        if (lasts && id < wanted.size() && wanted[id]) lasting.push_back(id);
      }
      if (step.kind == Kind::kView) {
        layout_.AddView(values, step.inputs[0], step.outputs[0]);
        continue;
      }
      layout_.Add(values, step.inputs, step.outputs);
      Task task = MakeTask(step, context);
      steps_.push_back(
          {task ? std::move(task) : NodeTask(step), step.node, step.label, IsUpdate(graph_.nodes[step.node], values)});
    }
  };
  add(opening, !train);
  opening_ = steps_.size();
  add(rest, false);
  layout_.Finish(lasting);
}

Task Plan::NodeTask(const Step &step) {
  return [this, step] { RunNode(step); };
}

void Plan::RunNode(const Step &step) {
  const uint32_t node = step.node;
  if (step.kind == Kind::kCrossEntropy && CrossEntropy(pool_, graph_.nodes[node], values_[step.inputs[0]],
                                                       values_[step.inputs[1]], values_[step.outputs[0]]))
    return;
  if (Optimizer *optimizer = accumulate_ ? nullptr : network_.optimizer(node)) {
    optimizer->BeginUpdate();
    network_.NoteUpdate();
    if (Update(pool_, graph_.nodes[node], optimizer->inputs(), optimizer->learning_rate())) return;
  }
  network_.Run(node, accumulate_, {});
}

void Plan::DryRun() {
  const FlushToZero flush;
  pool_.set_least_cost(pace_.least_cost());
  for (const Ready &step : steps_) {
    if (!step.updates) step.task();
  }
}

void Plan::Run(bool accumulate, FeatureCache &cache, Profile &profile) {
  const FlushToZero flush;
  accumulate_ = accumulate;
  pool_.set_least_cost(pace_.least_cost());
  using Clock = std::chrono::steady_clock;
  const auto start = pool_.has_helpers() ? Clock::now() : Clock::time_point();
  const auto run = [&](size_t first, size_t end) {
    for (size_t index = first; index < end; ++index) {
      std::optional<Profile::Timer> timer;
      if (profile.enabled) timer.emplace(profile, steps_[index].label, graph_.nodes[steps_[index].node].name);
      steps_[index].task();
    }
  };
  const bool caches = front_ && opening_ && cache.budget();
  if (!(caches ? cache.Recall(*front_, values_) : prepared_)) {
    run(0, opening_);
    if (caches) cache.Remember(*front_, values_);
  }
  prepared_ = !front_;
  run(opening_, steps_.size());
  if (pool_.has_helpers()) pace_.Record(Clock::now() - start);
}

std::unique_ptr<Plan> PlanTraining(TaskContext &context, Network &network, Values &values, const Ids &nodes) {
  return std::make_unique<Plan>(context, network, values, nodes, true);
}

std::unique_ptr<Plan> PlanEvaluation(TaskContext &context, Network &network, Values &values, const Ids &nodes) {
  return std::make_unique<Plan>(context, network, values, nodes, false);
}

}  // namespace bridge

#include "tuned/plan.h"

#include "tuned/cross_entropy.h"
#include "tuned/lower.h"
#include "tuned/rewrite.h"
#include "tuned/updates.h"

namespace bridge {

Plan::Plan(TaskContext &context, Network &network, Values &values, const Ids &nodes, bool train)
    : graph_(context.graph),
      pool_(context.pool),
      network_(network),
      values_(values),
      steps_(Lower(graph_, network, values, nodes, train)) {
  Rewrite(graph_, values, steps_);
  if (train) front_.emplace(graph_, values, steps_);
  for (const Step &step : steps_) {
    tasks_.push_back(MakeTask(step, context));
    if (step.kind == Kind::kView) {
      layout_.AddView(values, step.inputs[0], step.outputs[0]);
    } else {
      layout_.Add(values, step.inputs, step.outputs);
    }
  }
  layout_.Finish();
}

void Plan::RunNode(const Step &step, bool accumulate) {
  const uint32_t node = step.node;
  if (step.kind == Kind::kCrossEntropy && CrossEntropy(pool_, graph_.nodes[node], values_[step.inputs[0]],
                                                       values_[step.inputs[1]], values_[step.outputs[0]]))
    return;
  if (Optimizer *optimizer = accumulate ? nullptr : network_.optimizer(node)) {
    optimizer->BeginUpdate();
    if (Update(pool_, graph_.nodes[node], optimizer->inputs(), optimizer->rate())) return;
  }
  network_.Run(node, accumulate, {});
}

void Plan::Run(bool accumulate, FeatureCache &cache, Profile &profile) {
  const FlushToZero flush;
  const auto run = [&](size_t first, size_t end) {
    for (size_t index = first; index < end; ++index) {
      const Step &step = steps_[index];
      if (step.kind == Kind::kView) continue;
      const Profile::Timer timer(profile, step.label, graph_.nodes[step.node].name);
      tasks_[index] ? tasks_[index]() : RunNode(step, accumulate);
    }
  };
  const size_t cached = front_ && cache.budget() ? front_->steps : 0;
  if (cached && !cache.Recall(*front_, values_)) {
    run(0, cached);
    cache.Remember(*front_, values_);
  }
  run(cached, steps_.size());
}

}  // namespace bridge

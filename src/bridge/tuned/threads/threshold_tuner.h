// Finds, by timing a plan's runs, the cost above which a job is best shared between threads. No result depends on it.
//
// Passing data to another core costs little if the two share a cache, and much if not. On a virtual or a busy machine
// that changes from second to second. So the tuner works in rounds: some turns with the current threshold, then a few
// with a challenger, which takes over if it is faster. Rounds grow longer while the current threshold keeps winning.
#pragma once

#include "tuned/threads/thread_pool.h"

namespace bridge {

class ThresholdTuner {
 public:
  // Returns the threshold for the next run.
  double threshold() const { return kThresholds[turns_ < current_turns_ ? current_ : challenger_]; }

  // Takes the time of the run that has just ended.
  void Record(std::chrono::duration<double> time) {
    double &best = turns_ < current_turns_ ? current_time_ : challenger_time_;
    if (turns_ + kTimedTurns >= current_turns_) best = std::min(best, time.count());
    turn_time_ += time.count();
    if (turn_time_ < kMinTurnTime) return;
    turn_time_ = 0;
    if (++turns_ < current_turns_ + kTimedTurns) return;
    const bool challenger_wins = challenger_time_ < 0.97 * current_time_;
    const size_t untried = 3 - current_ - challenger_;  // The indices 0, 1 and 2 add up to 3.
    if (challenger_wins) current_ = challenger_;
    challenger_ = untried;
    current_turns_ = challenger_wins ? kMinTurns : std::min(2 * current_turns_, kMaxTurns);
    turns_ = 0;
    current_time_ = challenger_time_ = kNotTimed;
  }

 private:
  static constexpr double kHugeJobCost = 500e3, kThresholds[] = {kLargeJobCost, kSmallJobCost, kHugeJobCost};
  // Times are in seconds. A turn has as many runs as it takes for a sleeping worker to wake and to fill its cache.
  static constexpr double kMinTurnTime = 400e-6, kNotTimed = 1e9;
  static constexpr size_t kTimedTurns = 2, kMinTurns = 3, kMaxTurns = 48;

  size_t current_ = 0, challenger_ = 1;           // Indices into kThresholds.
  size_t turns_ = 0, current_turns_ = kMinTurns;  // This round's turns so far, and those with the current threshold.
  double turn_time_ = 0, current_time_ = kNotTimed, challenger_time_ = kNotTimed;  // The last two are of the best runs.
};

}  // namespace bridge

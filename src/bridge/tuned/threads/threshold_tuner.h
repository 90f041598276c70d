// Finds, by timing a plan's runs, the cost above which a job is best shared between threads. No result depends on it.
//
// Passing data to another core costs little if the two share a cache, and much if not. On a virtual or a busy machine
// that changes from second to second. So the tuner works in rounds: some runs with the current threshold, then a few
// with a challenger, which takes over if it is faster. Rounds grow longer while the current threshold keeps winning.
#pragma once

#include <algorithm>
#include <chrono>

#include "tuned/threads/thread_pool.h"

namespace bridge {

class ThresholdTuner {
 public:
  // Returns the threshold for the next run.
  double threshold() const { return kThresholds[runs_ < current_runs_ ? current_ : challenger_]; }

  // Takes the time of the run that has just ended.
  void Record(std::chrono::nanoseconds time) {
    ++runs_;
    if (runs_ > current_runs_) {
      challenger_time_ = std::min(challenger_time_, time);
    } else if (runs_ + kTimedRuns > current_runs_) {
      current_time_ = std::min(current_time_, time);
    }
    if (runs_ == current_runs_ + kTimedRuns) EndRound();
  }

 private:
  void EndRound() {
    const bool challenger_wins = 33 * challenger_time_ < 32 * current_time_;  // It must be 3% faster.
    const size_t untried = 3 - current_ - challenger_;                        // The indices 0, 1 and 2 add up to 3.
    if (challenger_wins) current_ = challenger_;
    challenger_ = untried;
    current_runs_ = challenger_wins ? kMinRuns : std::min(2 * current_runs_, kMaxRuns);
    runs_ = 0;
    current_time_ = challenger_time_ = kNotTimed;
  }

  static constexpr double kHugeJobCost = 500e3;
  static constexpr double kThresholds[] = {kLargeJobCost, kSmallJobCost, kHugeJobCost};
  static constexpr size_t kTimedRuns = 2, kMinRuns = 3, kMaxRuns = 48;
  static constexpr auto kNotTimed = std::chrono::nanoseconds::max() / 64;  // It can be multiplied without overflow.

  size_t current_ = 0, challenger_ = 1;  // Indices into kThresholds.
  size_t runs_ = 0;                      // The runs of this round so far.
  size_t current_runs_ = kMinRuns;       // How many runs of this round use the current threshold.
  std::chrono::nanoseconds current_time_ = kNotTimed, challenger_time_ = kNotTimed;  // The best of the timed runs.
};

}  // namespace bridge

// Finds from which cost on a plan's jobs are best shared between threads. No result depends on it.
//
// Passing data to another core costs little if the two share a cache, and much if not. On a virtual or a busy machine
// that changes from second to second, so now and then a few runs try another choice.
#pragma once

#include <algorithm>
#include <chrono>

#include "tuned/threads/thread_pool.h"

namespace bridge {

class ThresholdTuner {
 public:
  double least_cost() const { return kCosts[runs_ < length_ ? chosen_ : tried_]; }

  void Record(std::chrono::nanoseconds time) {
    if (++runs_ + kCompared > length_) {
      std::chrono::nanoseconds &best = runs_ > length_ ? theirs_ : ours_;
      best = std::min(best, time);
    }
    if (runs_ < length_ + kCompared) return;
    const bool better = 33 * theirs_ < 32 * ours_;
    const size_t third = 3 - chosen_ - tried_;
    chosen_ = better ? tried_ : chosen_;
    tried_ = third;
    length_ = better ? kShortest : std::min(2 * length_, kLongest);
    runs_ = 0;
    ours_ = theirs_ = std::chrono::nanoseconds::max() / 64;
  }

 private:
  static constexpr double kCosts[] = {kLargeJob, kSmallJob, 500e3};
  static constexpr size_t kCompared = 2, kShortest = 3, kLongest = 48;

  size_t chosen_ = 0, tried_ = 1, runs_ = 0, length_ = kShortest;
  std::chrono::nanoseconds ours_ = std::chrono::nanoseconds::max() / 64, theirs_ = ours_;
};

}  // namespace bridge

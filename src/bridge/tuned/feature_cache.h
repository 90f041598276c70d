// Remembers what the frozen front of a network computed for each row, so that later epochs skip it.
//
// Rows are recognised by a 128-bit hash of their bytes. Data that changes between epochs is simply computed again.
#pragma once

#include <map>

#include "tuned/passes/frozen_prefix.h"

namespace bridge {

class FeatureCache {
 public:
  // Forgets everything. With 0 bytes it stays empty.
  void Reset(size_t budget);
  size_t budget() const { return budget_; }

  // Fills the features, if every row of the batch is known.
  bool Recall(const FrozenPrefix &front, const Values &values);
  // Call after a Recall that failed, when the front has run. Rows past the budget are left out.
  void Remember(const FrozenPrefix &front, const Values &values);

 private:
  using Key = std::pair<uint64_t, uint64_t>;
  std::map<Key, std::vector<char>> rows_;
  std::vector<Key> keys_;
  size_t budget_ = 0;
};

}  // namespace bridge

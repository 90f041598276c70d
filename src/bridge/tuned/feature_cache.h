// Remembers what the frozen prefix of a network computed for each sample, so that later epochs can skip the prefix.
//
// Samples are recognised by a 128-bit hash of their bytes. Data that changes between epochs is simply computed again.
// The hash also covers what the prefix computes, so an entry serves every batch size at which that is the same.
#pragma once

#include <map>

#include "tuned/passes/frozen_prefix.h"

namespace bridge {

class FeatureCache {
 public:
  // Empties the cache, and sets how many bytes it may hold. A budget of 0 turns it off.
  void Reset(size_t budget);
  size_t budget() const { return budget_; }
  // Sets a second limit: what the plans leave of the model's memory budget. The cache is emptied if it holds more.
  void SetRoom(size_t room) {
    room_ = room;
    if (used_bytes_ > room) Reset(budget_);
  }

  // If every sample of the current batch is cached, fills the prefix's feature tensors and returns true.
  bool Lookup(const FrozenPrefix &prefix, const Values &values);
  // Stores the features of the batch that Lookup has just missed, once the prefix has run. It stops at the budget.
  void Insert(const FrozenPrefix &prefix, const Values &values);

 private:
  std::map<Digest, std::vector<char>> entries_;  // The bytes of each sample's features.
  std::vector<Digest> batch_keys_;               // The hash of each sample of the last Lookup.
  Digest sample_shapes_;                         // Those of the entries. See FrozenPrefix.
  size_t budget_ = 0, room_ = SIZE_MAX, used_bytes_ = 0;
};

}  // namespace bridge

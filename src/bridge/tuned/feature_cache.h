// Remembers what the frozen prefix of a network computed for each sample, so that later epochs can skip the prefix.
// The caller says where the prefix ends, by listing its results, the *features*, as composites.
//
// Samples are recognised by a 128-bit hash of their bytes. Data that changes between epochs is simply computed again.
#pragma once

#include <map>

#include "tuned/passes/passes.h"

namespace bridge {

// The tensors at the two borders of the prefix.
struct FrozenPrefix {
  // A tensor in whose memory the samples take turns, `rounds` times, since the batch need not be its first axis.
  struct Border {
    const lite::Tensor *tensor;
    size_t rounds;
  };
  std::vector<Border> inputs, features;
  size_t batch_size = 0;
  Digest identity;  // Of those tensors, and of a sample's sizes in them. It is the same at every batch size.
};

// Moves the steps that compute the listed features from `body` to `prelude`, unless their shapes do not fit.
FrozenPrefix TakeFrozenPrefix(const std::vector<Composite> &composites, Program &body, Program &prelude);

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
  bool Lookup(const FrozenPrefix &prefix);
  // Stores the features of the batch that Lookup has just missed, once the prefix has run. It stops at the budget.
  void Insert(const FrozenPrefix &prefix);

 private:
  std::map<Digest, std::vector<char>> entries_;  // The bytes of each sample's features.
  std::vector<Digest> batch_keys_;               // The hash of each sample of the last Lookup.
  Digest identity_;                              // That of the prefix which has computed the entries.
  size_t budget_ = 0, room_ = SIZE_MAX, used_bytes_ = 0;
};

}  // namespace bridge

#include "tuned/feature_cache.h"

#include <malloc.h>

namespace bridge {
namespace {

uint64_t Mix(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Two independent multiply-and-fold chains. It guards against chance, not against an adversary.
void Hash(const char *bytes, size_t size, std::pair<uint64_t, uint64_t> &key) {
  const auto absorb = [&](const uint64_t (&words)[2]) {
    key = {Mix(words[0] ^ 0x9e3779b97f4a7c15, words[1] ^ key.first) + key.first + 1,
           Mix(words[1] ^ 0xc2b2ae3d27d4eb4f, words[0] ^ key.second) + key.second + 1};
  };
  uint64_t words[2];
  for (; size >= sizeof words; size -= sizeof words, bytes += sizeof words) {
    memcpy(words, bytes, sizeof words);
    absorb(words);
  }
  words[0] = words[1] = 0;
  memcpy(words, bytes, size);
  absorb(words);
}

// Calls body(bytes, size) for each stretch that belongs to that row.
template <class Body>
void ForRow(const FrozenPrefix &front, const std::vector<Striped> &tensors, const Values &values, size_t row,
            Body body) {
  for (const auto &[id, run] : tensors) {
    const size_t total = values[id].Size(), size = total / values[id].ElementsNum() * run;
    for (size_t start = row * size; start < total; start += front.rows * size)
      body(static_cast<char *>(values[id].data) + start, size);
  }
}

}  // namespace

void FeatureCache::Reset(size_t budget) {
  budget_ = budget;
  if (rows_.empty()) return;
  rows_.clear();
  malloc_trim(0);  // glibc would keep such small blocks.
}

bool FeatureCache::Recall(const FrozenPrefix &front, const Values &values) {
  keys_.assign(front.rows, {0x243f6a8885a308d3, 0x13198a2e03707344});
  for (size_t row = 0; row < front.rows; ++row) {
    ForRow(front, front.inputs, values, row, [&](const char *bytes, size_t size) { Hash(bytes, size, keys_[row]); });
  }
  if (!std::all_of(keys_.begin(), keys_.end(), [&](const Key &key) { return rows_.count(key); })) return false;
  for (size_t row = 0; row < front.rows; ++row) {
    const char *stored = rows_[keys_[row]].data();
    ForRow(front, front.features, values, row, [&](char *bytes, size_t size) {
      memcpy(bytes, stored, size);
      stored += size;
    });
  }
  return true;
}

void FeatureCache::Remember(const FrozenPrefix &front, const Values &values) {
  constexpr size_t kEntryBytes = 96;
  size_t row_size = 0;
  for (const Striped &feature : front.features) row_size += values[feature.id].Size() / front.rows;
  for (size_t row = 0; row < front.rows && (rows_.size() + 1) * (row_size + kEntryBytes) <= budget_; ++row) {
    std::vector<char> stored;
    stored.reserve(row_size);
    ForRow(front, front.features, values, row,
           [&](const char *bytes, size_t size) { stored.insert(stored.end(), bytes, bytes + size); });
    rows_.emplace(keys_[row], std::move(stored));
  }
}

}  // namespace bridge

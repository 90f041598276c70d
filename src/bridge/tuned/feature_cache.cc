// Hashes the samples of a batch, and copies their features between the tensors and the cache.
#include "tuned/feature_cache.h"

#include <malloc.h>

namespace bridge {
namespace {

uint64_t Mix(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Folds the bytes into `key`, by two independent multiply-and-fold chains. It resists chance, not an adversary.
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

// Calls body(bytes, size) for each contiguous range of those tensors that belongs to the sample. The samples take
// turns in a tensor's memory, `run_length` elements at a time, since the batch need not be its first axis.
template <class Body>
void ForSampleBytes(const std::vector<BatchedTensor> &tensors, const Values &values, size_t batch_size, size_t sample,
                    Body body) {
  for (const auto &[id, run_length] : tensors) {
    const size_t total_bytes = values[id].Size();
    const size_t run_bytes = total_bytes / values[id].ElementsNum() * run_length;
    for (size_t start = sample * run_bytes; start < total_bytes; start += batch_size * run_bytes)
      body(static_cast<char *>(values[id].data) + start, run_bytes);
  }
}

}  // namespace

void FeatureCache::Reset(size_t budget) {
  budget_ = budget;
  if (entries_.empty()) return;
  entries_.clear();
  malloc_trim(0);  // glibc would not return such small blocks to the system.
}

bool FeatureCache::Lookup(const FrozenPrefix &prefix, const Values &values) {
  constexpr Key kSeed = {0x243f6a8885a308d3, 0x13198a2e03707344};
  batch_keys_.assign(prefix.batch_size, kSeed);
  for (size_t sample = 0; sample < prefix.batch_size; ++sample) {
    ForSampleBytes(prefix.inputs, values, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { Hash(bytes, size, batch_keys_[sample]); });
  }
  for (const Key &key : batch_keys_) {
    if (!entries_.count(key)) return false;
  }
  for (size_t sample = 0; sample < prefix.batch_size; ++sample) {
    const char *stored = entries_[batch_keys_[sample]].data();
    ForSampleBytes(prefix.features, values, prefix.batch_size, sample, [&](char *bytes, size_t size) {
      memcpy(bytes, stored, size);
      stored += size;
    });
  }
  return true;
}

void FeatureCache::Insert(const FrozenPrefix &prefix, const Values &values) {
  constexpr size_t kEntryOverhead = 96;  // The bytes of a map's node and the allocator's headers.
  size_t sample_bytes = 0;
  for (const BatchedTensor &feature : prefix.features) sample_bytes += values[feature.id].Size() / prefix.batch_size;
  const size_t max_entries = budget_ / (sample_bytes + kEntryOverhead);
  for (size_t sample = 0; sample < prefix.batch_size && entries_.size() < max_entries; ++sample) {
    std::vector<char> stored;
    stored.reserve(sample_bytes);
    ForSampleBytes(prefix.features, values, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { stored.insert(stored.end(), bytes, bytes + size); });
    entries_.emplace(batch_keys_[sample], std::move(stored));
  }
}

}  // namespace bridge

// Hashes the samples of a batch, and copies their features between the tensors and the cache.
#include "tuned/feature_cache.h"

#include <malloc.h>

namespace bridge {
namespace {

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
  used_bytes_ = 0;
  if (entries_.empty()) return;
  entries_.clear();
  malloc_trim(0);  // glibc would not return such small blocks to the system.
}

bool FeatureCache::Lookup(const FrozenPrefix &prefix, const Values &values) {
  // Texts that are padded to each batch's own length seldom recur, and would only fill the memory.
  if (prefix.sample_shapes != sample_shapes_) Reset(budget_);
  sample_shapes_ = prefix.sample_shapes;
  Digest function = prefix.structure;
  for (uint32_t id : prefix.constants) values.AddIfResized(id, function);
  batch_keys_.assign(prefix.batch_size, function);
  for (size_t sample = 0; sample < prefix.batch_size; ++sample) {
    ForSampleBytes(prefix.inputs, values, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { batch_keys_[sample].AddBytes(bytes, size); });
  }
  for (const Digest &key : batch_keys_) {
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
  const size_t entry_bytes = sample_bytes + kEntryOverhead;
  const size_t limit = std::min(budget_, room_);
  for (size_t sample = 0; sample < prefix.batch_size && used_bytes_ + entry_bytes <= limit; ++sample) {
    if (entries_.count(batch_keys_[sample])) continue;
    std::vector<char> stored;
    stored.reserve(sample_bytes);
    ForSampleBytes(prefix.features, values, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { stored.insert(stored.end(), bytes, bytes + size); });
    entries_.emplace(batch_keys_[sample], std::move(stored));
    used_bytes_ += entry_bytes;
  }
}

}  // namespace bridge

// Splits off the frozen prefix, hashes the samples of a batch, and copies their features to and from the cache.
#include "tuned/feature_cache.h"

#include <malloc.h>

namespace bridge {
namespace {

// Calls body(bytes, size) for each contiguous range of those tensors that belongs to the sample.
template <class Body>
void ForSampleBytes(const std::vector<FrozenPrefix::Border> &tensors, size_t batch_size, size_t sample, Body body) {
  for (const auto &[tensor, rounds] : tensors) {
    const size_t size = tensor->Size() / rounds / batch_size;
    for (size_t round = 0; round < rounds; ++round)
      body(static_cast<char *>(tensor->data) + (round * batch_size + sample) * size, size);
  }
}

}  // namespace

FrozenPrefix TakeFrozenPrefix(const std::vector<Composite> &composites, Program &body, Program &prelude) {
  const Values &values = body.values;
  std::map<uint32_t, size_t> batch_axes;
  for (const Composite &composite : composites) {
    if (composite.kind == kMSBridgeFeature) batch_axes[composite.operands[0]] = composite.batch_axis;
  }
  Steps steps;
  Ids features;
  std::vector<bool> is_read(values.size());
  const auto is_needed = [&](uint32_t id) { return is_read[id] || batch_axes.count(id); };
  for (auto step = body.steps.rbegin(); step != body.steps.rend(); ++step) {
    if (!AnyOf(step->outputs, is_needed)) continue;
    if (AnyOf(step->inputs, [&](uint32_t id) { return values.IsWritten(id); })) return {};
    for (uint32_t id : step->inputs) is_read[id] = true;
    Append(features, Filter(step->outputs, [&](uint32_t id) { return batch_axes.count(id); }));
    // Features that were cached at one batch size serve every other, and must not change a run's bits.
    steps.emplace_back(*step).batch_invariant = true;
  }

  FrozenPrefix prefix;
  const auto try_add = [&](std::vector<FrozenPrefix::Border> &borders, uint32_t id, size_t axis) {
    const lite::Tensor &tensor = values[id];
    if (!HaveStaticSizes(values, {id}) || axis >= tensor.rank) return false;
    if (!prefix.batch_size) prefix.batch_size = tensor.dims[axis];
    Shape sample_shape = ShapeOf(tensor);
    sample_shape[axis] /= prefix.batch_size;
    prefix.identity.AddNumber(id);
    prefix.identity.AddShape(sample_shape);
    borders.push_back({&tensor, tensor.ElementsNum() / StrideOf(tensor.dims, tensor.rank, axis) / tensor.dims[axis]});
    return tensor.dims[axis] % prefix.batch_size == 0;
  };
  const auto fits_as_input = [&](uint32_t id) { return !is_read[id] || try_add(prefix.inputs, id, 0); };
  const auto fits_as_feature = [&](uint32_t id) { return try_add(prefix.features, id, batch_axes[id]); };
  if (!AllOf(body.graph.inputs, fits_as_input) || prefix.inputs.empty() || !AllOf(features, fits_as_feature)) return {};
  prelude.steps.assign(steps.rbegin(), steps.rend());
  prelude.results = features;
  DropUnused(body, /*given=*/features);
  return prefix;
}

void FeatureCache::Reset(size_t budget) {
  budget_ = budget;
  used_bytes_ = 0;
  if (entries_.empty()) return;
  entries_.clear();
  malloc_trim(0);  // glibc would not return such small blocks to the system.
}

bool FeatureCache::Lookup(const FrozenPrefix &prefix) {
  // Texts that are padded to each batch's own length seldom recur, and would only fill the memory.
  if (prefix.identity != identity_) Reset(budget_);
  identity_ = prefix.identity;
  batch_keys_.assign(prefix.batch_size, {});
  for (size_t sample = 0; sample < prefix.batch_size; ++sample) {
    ForSampleBytes(prefix.inputs, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { batch_keys_[sample].AddBytes(bytes, size); });
  }
  if (!AllOf(batch_keys_, [&](const Digest &key) { return entries_.count(key); })) return false;
  for (size_t sample = 0; sample < prefix.batch_size; ++sample) {
    const char *stored = entries_[batch_keys_[sample]].data();
    ForSampleBytes(prefix.features, prefix.batch_size, sample, [&](char *bytes, size_t size) {
      memcpy(bytes, stored, size);
      stored += size;
    });
  }
  return true;
}

void FeatureCache::Insert(const FrozenPrefix &prefix) {
  constexpr size_t kEntryOverhead = 96;  // The bytes of a map's node and the allocator's headers.
  size_t sample_bytes = 0;
  for (const FrozenPrefix::Border &feature : prefix.features)
    sample_bytes += feature.tensor->Size() / prefix.batch_size;
  const size_t entry_bytes = sample_bytes + kEntryOverhead, limit = std::min(budget_, room_);
  for (size_t sample = 0; sample < prefix.batch_size && used_bytes_ + entry_bytes <= limit; ++sample) {
    if (entries_.count(batch_keys_[sample])) continue;
    std::vector<char> stored;
    stored.reserve(sample_bytes);
    ForSampleBytes(prefix.features, prefix.batch_size, sample,
                   [&](const char *bytes, size_t size) { stored.insert(stored.end(), bytes, bytes + size); });
    entries_.emplace(batch_keys_[sample], std::move(stored));
    used_bytes_ += entry_bytes;
  }
}

}  // namespace bridge

// Tensors and nodes go by their indices in a Graph. These are the operations on lists of such ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace bridge {

using Ids = std::vector<uint32_t>;

constexpr uint32_t kNoTensor = -1;

template <class Items, class Predicate>
bool AnyOf(const Items &items, Predicate predicate) {
  return std::any_of(items.begin(), items.end(), predicate);
}

template <class Items, class Predicate>
bool AllOf(const Items &items, Predicate predicate) {
  return std::all_of(items.begin(), items.end(), predicate);
}

inline bool Contains(const Ids &ids, uint32_t id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

inline void Append(Ids &ids, const Ids &more) { ids.insert(ids.end(), more.begin(), more.end()); }

template <class Predicate>
Ids Filter(const Ids &ids, Predicate is_kept) {
  Ids kept;
  std::copy_if(ids.begin(), ids.end(), std::back_inserter(kept), is_kept);
  return kept;
}

// Returns the ids other than kNoTensor.
inline Ids Present(const Ids &ids) {
  return Filter(ids, [](uint32_t id) { return id != kNoTensor; });
}

// Returns 0, 1, ..., count - 1.
inline Ids IdRange(size_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

// Returns those of `nodes`, which are in run order, that the `wanted` tensors depend on. `edges_of(node)` returns the
// pair of a node's inputs and outputs.
template <class EdgesOf>
Ids NeededNodes(const Ids &nodes, const Ids &wanted, size_t tensor_count, EdgesOf edges_of) {
  std::vector<bool> is_needed(tensor_count);
  for (uint32_t id : wanted) is_needed[id] = true;
  Ids reversed;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const auto [inputs, outputs] = edges_of(*node);
    if (!AnyOf(outputs, [&](uint32_t id) { return bool{is_needed[id]}; })) continue;
    for (uint32_t id : inputs) is_needed[id] = true;
    reversed.push_back(*node);
  }
  return {reversed.rbegin(), reversed.rend()};
}

}  // namespace bridge

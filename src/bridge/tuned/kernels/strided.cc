// Derives strided views from one another. Each operation splits the strides by axis, edits them, and merges them.
#include "tuned/kernels/strided.h"

namespace bridge {

void Strides::Append(Stride axis) {
  if (axis.size == 1) return;
  if (!empty() && back().step == axis.size * axis.step) {
    back() = {back().size * axis.size, axis.step};
  } else {
    push_back(axis);
  }
}

void Strides::Append(const Strides &axes) {
  for (Stride axis : axes) Append(axis);
}

std::optional<std::vector<Strides>> Strides::Split(const Shape &shape) const {
  std::vector<Strides> parts(shape.size());
  Strides remaining = *this;
  // From the innermost on, each axis takes whole strides, or the inner part of one, until it has its length.
  for (size_t axis = shape.size(); axis-- > 0;) {
    for (size_t missing = shape[axis]; missing > 1;) {
      if (remaining.empty()) return std::nullopt;
      const auto [size, step] = remaining.back();
      const size_t taken = std::min(size, missing);
      if (std::max(size, missing) % taken) return std::nullopt;
      parts[axis].insert(parts[axis].begin(), {taken, step});
      remaining.pop_back();
      if (taken < size) remaining.push_back({size / taken, step * taken});
      missing /= taken;
    }
  }
  return remaining.empty() ? std::optional(parts) : std::nullopt;
}

std::optional<StridedView> StridedView::Broadcast(const Shape &from, const Shape &to) const {
  if (from.size() > to.size()) return std::nullopt;
  Shape aligned(to.size() - from.size(), 1);
  aligned.insert(aligned.end(), from.begin(), from.end());
  if (aligned == to) return *this;
  const auto parts = axes.Split(aligned);
  if (!parts) return std::nullopt;
  StridedView result{id, offset, {}};
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (aligned[axis] != 1 && aligned[axis] != to[axis]) return std::nullopt;
    result.axes.Append({static_cast<size_t>(to[axis] / aligned[axis]), 0});
    result.axes.Append((*parts)[axis]);
  }
  return result;
}

std::optional<StridedView> StridedView::Transposed(const Shape &from, const Shape &order) const {
  const auto parts = axes.Split(from);
  if (!parts) return std::nullopt;
  StridedView result{id, offset, {}};
  for (int axis : order) result.axes.Append((*parts)[axis]);
  return result;
}

std::optional<StridedView> StridedView::Sliced(const Shape &from, const Shape &starts, const Shape &to) const {
  const auto parts = axes.Split(from);
  if (!parts || starts.size() != from.size() || to.size() != from.size()) return std::nullopt;
  StridedView result{id, offset, {}};
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const Strides &part = (*parts)[axis];
    if (starts[axis] < 0 || starts[axis] > from[axis] - to[axis]) return std::nullopt;
    if (to[axis] == from[axis]) {
      result.axes.Append(part);
      continue;
    }
    if (part.size() > 1 && to[axis] > 1) return std::nullopt;  // Part of an unevenly spaced axis has no strides.
    result.offset += part.OffsetOf(starts[axis]);
    result.axes.Append({static_cast<size_t>(to[axis]), part.back().step});
  }
  return result;
}

}  // namespace bridge

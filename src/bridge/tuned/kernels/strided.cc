#include "tuned/kernels/strided.h"

namespace bridge {

void Strides::Append(Stride axis) {
  if (axis.size == 1) return;
  if (empty() || back().step != axis.size * axis.step) return push_back(axis);
  back() = {back().size * axis.size, axis.step};
}

void Strides::Append(const Strides &axes) {
  for (Stride axis : axes) Append(axis);
}

std::optional<std::vector<Strides>> Strides::Split(const Shape &shape) const {
  std::vector<Strides> parts(shape.size());
  Strides left = *this;
  for (size_t axis = shape.size(); axis-- > 0;) {
    for (size_t wanted = shape[axis]; wanted > 1;) {
      if (left.empty()) return std::nullopt;
      const auto [size, step] = left.back();
      const size_t taken = std::min(size, wanted);
      if (std::max(size, wanted) % taken) return std::nullopt;
      parts[axis].insert(parts[axis].begin(), {taken, step});
      left.pop_back();
      if (taken < size) left.push_back({size / taken, step * taken});
      wanted /= taken;
    }
  }
  return left.empty() ? std::optional(parts) : std::nullopt;
}

Strided Strided::Whole(const Values &values, uint32_t id) {
  Strided whole{id, 0, {}};
  whole.axes.Append({static_cast<size_t>(values[id].ElementsNum()), 1});
  return whole;
}

std::optional<Strided> Strided::Broadcast(const Shape &from, const Shape &to) const {
  if (from.size() > to.size()) return std::nullopt;
  Shape aligned(to.size() - from.size(), 1);
  aligned.insert(aligned.end(), from.begin(), from.end());
  if (aligned == to) return *this;
  const auto parts = axes.Split(aligned);
  if (!parts) return std::nullopt;
  Strided result{id, offset, {}};
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (aligned[axis] != 1 && aligned[axis] != to[axis]) return std::nullopt;
    result.axes.Append({static_cast<size_t>(to[axis] / aligned[axis]), 0});
    result.axes.Append((*parts)[axis]);
  }
  return result;
}

std::optional<Strided> Strided::Transposed(const Shape &from, const Shape &order) const {
  const auto parts = axes.Split(from);
  if (!parts) return std::nullopt;
  Strided result{id, offset, {}};
  for (int axis : order) result.axes.Append((*parts)[axis]);
  return result;
}

std::optional<Strided> Strided::Sliced(const Shape &from, const Shape &starts, const Shape &to) const {
  const auto parts = axes.Split(from);
  if (!parts || starts.size() != from.size() || to.size() != from.size()) return std::nullopt;
  Strided result{id, offset, {}};
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const Strides &part = (*parts)[axis];
    if (starts[axis] < 0 || starts[axis] > from[axis] - to[axis]) return std::nullopt;
    if (to[axis] == from[axis]) {
      result.axes.Append(part);
      continue;
    }
    if (part.size() > 1 && to[axis] > 1) return std::nullopt;
    result.offset += part.OffsetOf(starts[axis]);
    result.axes.Append({static_cast<size_t>(to[axis]), part.back().step});
  }
  return result;
}

}  // namespace bridge

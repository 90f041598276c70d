// Where the elements of a slice, a transpose or a broadcast lie in the tensor that it was made from.
#pragma once

#include <optional>

#include "session/values.h"

namespace bridge {

struct Stride {
  size_t size, step;
  bool operator==(const Stride &other) const { return size == other.size && step == other.step; }
};

// Outermost first. None has the size 1, and no two could be joined.
struct Strides : std::vector<Stride> {
  void Append(Stride axis);
  void Append(const Strides &axes);
  Stride Inner() const { return empty() ? Stride{1, 0} : back(); }

  size_t OffsetOf(size_t index) const {
    size_t offset = 0;
    for (size_t axis = size(); axis-- > 1; index /= (*this)[axis].size)
      offset += index % (*this)[axis].size * (*this)[axis].step;
    return empty() ? 0 : offset + index * front().step;
  }

  // Those of each axis of that shape. Nothing if a border between two axes cannot be drawn.
  std::optional<std::vector<Strides>> Split(const Shape &shape) const;
};

struct Strided {
  static Strided Whole(const Values &values, uint32_t id);

  // Each reads it as having the shape `from`.
  std::optional<Strided> Broadcast(const Shape &from, const Shape &to) const;
  std::optional<Strided> Transposed(const Shape &from, const Shape &order) const;
  std::optional<Strided> Sliced(const Shape &from, const Shape &starts, const Shape &to) const;

  bool operator==(const Strided &other) const { return id == other.id && offset == other.offset && axes == other.axes; }

  uint32_t id;
  size_t offset;
  Strides axes;
};

}  // namespace bridge

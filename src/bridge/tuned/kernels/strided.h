// Strided views, as in NumPy: they describe a slice, a transpose or a broadcast of a tensor without copying it.
#pragma once

#include <optional>

#include "session/values.h"

namespace bridge {

// One axis of a view: its length, and the elements from one index to the next. A step of 0 is a broadcast.
struct Stride {
  size_t size, step;
  bool operator==(const Stride &other) const { return size == other.size && step == other.step; }
};

// The axes of a view, outermost first. Append keeps them minimal: none has the length 1, and no two could be merged.
// So they give the order of the elements, but not the shape.
struct Strides : std::vector<Stride> {
  Strides(std::initializer_list<Stride> axes = {}) {
    for (Stride axis : axes) Append(axis);
  }
  void Append(Stride axis);
  void Append(const Strides &axes);
  Stride Inner() const { return empty() ? Stride{1, 0} : back(); }

  // Returns where the view's element with that flat index lies in the source.
  size_t OffsetOf(size_t index) const {
    if (empty()) return 0;
    size_t offset = 0;
    for (size_t axis = size() - 1; axis > 0; --axis) {
      const Stride &stride = (*this)[axis];
      offset += index % stride.size * stride.step;
      index /= stride.size;
    }
    return offset + index * front().step;
  }

  // Returns the strides that make up each axis of `shape`, or nothing if the view cannot be reshaped to it.
  std::optional<std::vector<Strides>> Split(const Shape &shape) const;
};

struct StridedView {
  static StridedView Contiguous(const Values &values, uint32_t id) {
    return {id, 0, {{static_cast<size_t>(values[id].ElementsNum()), 1}}};
  }

  // Each takes this view as having the shape `from`, and returns nothing if strides cannot express the result.
  std::optional<StridedView> Broadcast(const Shape &from, const Shape &to) const;
  std::optional<StridedView> Transposed(const Shape &from, const Shape &order) const;
  std::optional<StridedView> Sliced(const Shape &from, const Shape &starts, const Shape &to) const;

  bool operator==(const StridedView &other) const {
    return id == other.id && offset == other.offset && axes == other.axes;
  }

  uint32_t id;  // The source tensor.
  size_t offset;
  Strides axes;
};

}  // namespace bridge

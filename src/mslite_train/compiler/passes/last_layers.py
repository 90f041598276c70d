"""Gives the last layers of an output another number of classes, and everything after them too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    FLOAT,
    Array,
    Graph,
    Role,
    Value,
    ancestors,
    constant,
    literal,
    rebuilt,
    require,
    rewrite,
)
from mslite_train.compiler.passes.meaning import Meaning, carried_axis
from mslite_train.compiler.passes.spellings import add_up_to_one, log_sigmoid_logits, numbers_of
from mslite_train.errors import ModelError

_EXTREMES = (ops.reduce_max, ops.reduce_min, ops.max_pool)
_HARD_SIGMOIDS = (ops.hard_sigmoid, ops.clamp)


@dataclass(frozen=True)
class Head:
    """With `exclusive`, one class applies at a time. With `classifies`, a single score is class 1 against class 0."""

    classes: int
    keep: bool
    exclusive: bool
    classifies: bool


def drawn(random: np.random.Generator, like: Value, features: int) -> Array:
    """As PyTorch draws a new layer. A Value has checked its size."""
    return random.uniform(-1 / math.sqrt(features), 1 / math.sqrt(features), like.shape)


def descendants(values: Sequence[Value], output: Value) -> set[Value]:
    """The values, and what lies between them and the output."""
    found = set(values)
    for y in ancestors([output]):
        if not found.isdisjoint(y.inputs):
            found.add(y)
    return found


def _places(layer: Value) -> tuple[int, int, int]:
    """Which input is the weight, its axis of classes, and that of the result."""
    if layer.op is not ops.matmul:
        return 1, 0 if layer.op is ops.conv else 3, 3
    position = int(layer.inputs[0].depends_on_inputs)
    is_last = layer.attrs["flips"][position] != bool(position)
    return position, layer.inputs[position].rank - (1 if is_last else 2), layer.rank - 2 + position


def width_of(layer: Value) -> int:
    return layer.shape[_places(layer)[2]]


def _axis_before(x: Value, position: int, axis: int) -> int | None:
    """The axis of an input of a weight's expression that becomes that axis, at its full size."""
    source = x.inputs[position]
    fitting = [at for at in range(source.rank) if source.shape[at] == x.shape[axis]]
    carried = [at for at in fitting if carried_axis(x, position, at) == axis]
    if not carried and x.op is ops.reshape and x.shape[axis] == 1:
        carried = [at for at in fitting if math.prod(source.shape[at:]) == math.prod(x.shape[axis:])]
    return carried[0] if carried else None


def _is_renewable(x: Value, axis: int) -> bool:
    """Whether it is made of parameters that have an entry for each class."""
    if not x.op:
        return x.role is Role.PARAMETER
    if axis in x.attrs.get("axes", ()):
        return False
    axes = [(source, _axis_before(x, at, axis)) for at, source in enumerate(x.inputs)]
    return any(before is not None and _is_renewable(source, before) for source, before in axes)


def is_replaceable(layer: Value) -> bool:
    if layer.op not in (ops.matmul, ops.conv, ops.conv_transpose) or layer.attrs.get("groups", 1) != 1:
        return False
    position, axis, _ = _places(layer)
    return not layer.inputs[position].depends_on_inputs and _is_renewable(layer.inputs[position], axis)


def _swapped_with_last(x: Value, axis: int) -> Value:
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return ops.permute(x, order)


class Replacement:
    """The fresh parameters have the names of the old ones, unless other layers share these.

    A single score may have lost its axis on the way to the output. Its classes then get an *extra* axis, the last.
    """

    def __init__(self, graph: Graph, name: str, layers: Sequence[Value], meaning: Meaning, head: Head) -> None:
        self._graph, self._name, self._layers, self._head = graph, name, layers, head
        self._output, self._old = graph.outputs[name], width_of(layers[0])
        self._tail = descendants(layers, self._output)
        self._sources = meaning.sources & self._tail
        self._probabilities = descendants([*self._sources], self._output)
        read = [x for y in self._tail for x in y.inputs if x.depends_on_inputs and x not in self._tail]
        self._others = set(ancestors([*read, *(y for other, y in graph.outputs.items() if other != name)]))
        self._splits_a_score = head.keep and head.classifies and self._old == 1 < head.classes
        self._random, self._features = np.random.default_rng(0), 1
        self._renewed: dict[Value, Value] = {}
        self._axes: dict[Value, int] = {}  # For each old value, the axis of classes in what it has become.
        self.fresh: set[str] = set()

    def graph(self) -> Graph:
        old, classes = self._old, self._head.classes
        require(
            not self._head.keep or classes >= old,
            f"keep_head keeps its {old} classes, so num_classes cannot be {classes}",
        )
        require(
            self._others.isdisjoint(self._tail), f"another output is computed from the last layer of {self._name!r}"
        )
        graph = rewrite(self._graph, self._rule)
        output = graph.outputs[self._name]
        require(self._output in self._axes, f"num_classes finds that its output {self._name!r} has no axis of classes")
        if output.rank > self._output.rank:
            batch_axis = graph.batch_axes.get(self._name, 0)
            spare = [axis for axis, size in enumerate(self._output.shape) if size == 1 and axis != batch_axis]
            if spare or classes == 1:
                output = ops.squeeze(_swapped_with_last(output, spare[-1] if spare else -1), -1)
        return replace(graph, outputs={**graph.outputs, self._name: output})

    def _signs(self) -> Array:
        """What a kept single score is multiplied by for each class. Its sigmoid is a softmax of it and 0."""
        signs = np.zeros(self._head.classes, FLOAT)
        signs[:2] = 0 if self._head.exclusive else -1, 1
        return signs

    def _parameter(self, x: Value, axis: int, fill: float | None) -> Value:
        like = replace(x, shape=ops.with_sizes(x.shape, [axis], [self._head.classes]))
        data = drawn(self._random, like, self._features) if fill is None else np.full(like.shape, fill)
        rows, kept = np.moveaxis(data, axis, -1), np.moveaxis(np.asarray(x.data), axis, -1)
        if self._splits_a_score:
            rows[..., :2] = kept * self._signs()[:2]
        elif self._head.keep:
            rows[..., : self._old] = kept
        attrs = dict(x.attrs)
        if axis and "layout" in attrs:  # A layout infers only the size of the first axis.
            sizes, order = attrs["layout"]
            attrs["layout"] = (*sizes[:-1], self._head.classes), order
        name = x.name + "_head" if x in self._others else x.name
        self.fresh.add(name)
        return constant(name, data, Role.PARAMETER, **attrs)

    def _constant(self, x: Value, axis: int, fill: float | None = None) -> Value:
        """A weight, or what is computed from one, for the new classes. `fill` stands in for random numbers."""
        if x not in self._renewed:
            self._renewed[x] = self._new_constant(x, axis, fill)
        return self._renewed[x]

    def _new_constant(self, x: Value, axis: int, fill: float | None) -> Value:
        if not _is_renewable(x, axis):
            data = numbers_of(x)
            if data is None or (data != data.take([0], axis)).any():
                raise ModelError(f"num_classes cannot make the {x} anew, which has a fixed number for each old class")
            return literal(data.take([0], axis))
        if not x.op:
            return self._parameter(x, axis, fill)
        if x.op in (ops.clamp, ops.maximum, ops.minimum):  # The range of a quantized weight was the old one's.
            (position,) = (at for at, source in enumerate(x.inputs) if source.literal_data is None)
            return self._constant(x.inputs[position], axis, fill)
        require(
            not self._splits_a_score or x.op in (ops.reshape, ops.transpose),
            f"keep_head cannot make two classes of the {x}",
        )
        axes = [_axis_before(x, at, axis) for at in range(len(x.inputs))]
        inputs = [y if at is None else self._constant(y, at, fill) for y, at in zip(x.inputs, axes, strict=True)]
        return self._resized(x, inputs, axis)

    def _resized(self, y: Value, inputs: Sequence[Value], axis: int) -> Value:
        if "shape" not in y.attrs:
            return rebuilt(y, inputs)
        return rebuilt(y, inputs, shape=ops.with_sizes(y.shape, [axis], [self._head.classes]))

    def _rule(self, y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y in self._layers:
            position, axis, self._axes[y] = _places(y)
            self._features = y.inputs[position].size // self._old
            weight = self._constant(y.inputs[position], axis)
            return rebuilt(y, (inputs[0], weight) if position else (weight, inputs[1]))
        if not any(x in self._axes for x in y.inputs):
            return None
        result, class_axis = self._step(y, inputs)
        if class_axis is not None:
            self._axes[y] = class_axis
        return result

    def _step(self, y: Value, inputs: tuple[Value, ...]) -> tuple[Value, int | None]:
        """What a value after the last layer becomes, and its axis of classes."""
        if y.attrs.get("of_range"):
            return inputs[0], self._axes[y.inputs[0]]
        if y in self._sources and (switched := self._switched(y, inputs)):
            return switched, self._axes[y.inputs[0]]
        if self._splits_a_score and y.op in _EXTREMES and (y in self._probabilities or not self._head.exclusive):
            raise ModelError(f"keep_head cannot make two classes of one score that goes through the {y}")
        if y.op in (ops.less, ops.less_equal) and self._sources:
            raise ModelError(f"num_classes cannot follow its probabilities through the {y}")
        tracked = {at: self._axes[x] for at, x in enumerate(y.inputs) if x in self._axes}
        if y.op is ops.concat and len(tracked) == y.shape[y.attrs["axes"][0]] == 2 and add_up_to_one(*y.inputs):
            (axis,) = y.attrs["axes"]  # The second of `1 - p` and p is the score of class 1.
            return ops.squeeze(_swapped_with_last(self._with_extra_axis(y, inputs, 1), axis), -1), axis
        has_extra_axis = any(inputs[at].rank > y.inputs[at].rank for at in tracked)
        axes = set() if has_extra_axis else {carried_axis(y, at, axis) for at, axis in tracked.items()}
        carried = axes.pop() if len(axes) == 1 else None
        if carried is not None:
            return self._resized(y, self._operands(y, inputs, carried - y.rank), carried), carried
        if all(inputs[at].rank > y.inputs[at].rank or y.inputs[at].shape[axis] == 1 for at, axis in tracked.items()):
            return self._on_extra_axis(y, inputs), y.rank
        return self._across_classes(y, inputs)

    def _switched(self, y: Value, inputs: tuple[Value, ...]) -> Value | None:
        """A softmax for classes that exclude each other, and otherwise a sigmoid for each."""
        axes = (self._axes[y.inputs[0]],) if y.inputs[0] in self._axes else None
        if axes is None or y.attrs.get("axes", axes) != axes:
            return None
        logits = inputs[0] if y.op is ops.log_softmax else log_sigmoid_logits(rebuilt(y, inputs))
        if logits:
            return ops.log_softmax(logits, axes=axes) if self._head.exclusive else -ops.softplus(-logits)
        if y.op in (ops.sigmoid, ops.softmax, *_HARD_SIGMOIDS) and self._head.exclusive:
            return ops.softmax(inputs[0], axes=axes)
        return ops.sigmoid(inputs[0]) if y.op is ops.softmax else None

    def _across_classes(self, y: Value, inputs: tuple[Value, ...]) -> tuple[Value, int | None]:
        axis = self._axes.get(y.inputs[0])
        if axis is not None and axis in y.attrs.get("axes", ()):
            if y.op in (ops.softmax, ops.log_softmax):
                return rebuilt(y, inputs), axis
            if y.op in (ops.reduce_max, ops.reduce_sum, ops.reduce_mean) and self._head.classes > 1:
                return rebuilt(y, inputs), None
            is_a_score = y.op is ops.crop and y.attrs["sizes"] == (1,) and y in self._probabilities
            if is_a_score and (not self._head.keep or (self._old, y.attrs["starts"]) == (2, (1,))):
                return inputs[0], axis
        raise ModelError(f"num_classes cannot tell which axis holds the {self._old} classes at the {y}")

    def _operands(self, y: Value, inputs: Sequence[Value], axis: int) -> list[Value]:
        """With biases and scales for the new classes. `axis` counts from the end."""
        assert y.op
        if not (y.op.elementwise or y.op is ops.concat):
            return list(inputs)
        found = []
        for old, x in zip(y.inputs, inputs, strict=True):
            size, is_shift = x.shape[axis] if x.rank >= -axis else 0, y.op in (ops.add, ops.subtract)
            if old in self._axes:
                found.append(x)
            elif y.op is ops.concat or (x.depends_on_inputs and size > 1):
                raise ModelError(f"num_classes finds old classes at the {y} that do not come from the last layer")
            elif size > 1 or (size == self._old and is_shift and _is_renewable(x, x.rank + axis)):
                found.append(self._constant(x, x.rank + axis, None if is_shift else 1))
            else:
                found.append(self._shift(y, x, axis) if is_shift else x)
        return found

    def _shift(self, y: Value, x: Value, axis: int) -> Value:
        """A fixed bias is part of a kept score. The shift inside a hard sigmoid is not."""
        if not self._splits_a_score or y in self._probabilities or any(z.op is ops.clamp for z in self._sources):
            return x
        return x * self._signs().reshape(-1, *[1] * (-axis - 1))

    def _with_extra_axis(self, y: Value, inputs: Sequence[Value], position: int) -> Value:
        old, x = y.inputs[position], inputs[position]
        if x.rank > old.rank or not x.rank:
            return x
        return _swapped_with_last(ops.unsqueeze(x, -1), self._axes.get(old, -1))

    def _on_extra_axis(self, y: Value, inputs: tuple[Value, ...]) -> Value:
        assert y.op
        x = self._with_extra_axis(y, inputs, 0)
        if y.op.elementwise or y.op is ops.concat:
            widened = [self._with_extra_axis(y, inputs, at) for at in range(len(inputs))]
            return rebuilt(y, self._operands(y, widened, -1))
        if "shape" in y.attrs:
            return rebuilt(y, [x], shape=(*y.shape, self._head.classes))
        if y.op is ops.transpose:
            return ops.permute(x, (*y.attrs["order"], y.rank))
        if y.op in (ops.max_pool, ops.average_pool) and y.shape[3] == 1:
            return ops.unsqueeze(rebuilt(y, [ops.squeeze(x, 3)]), 3)
        require(
            "axes" in y.attrs and y.op is not ops.take_along, f"num_classes cannot take more classes through the {y}"
        )
        return rebuilt(y, [x, *inputs[1:]])

"""Computes only what a pooling step reads of the layers before it.

A Transformer's head often reads one token: the class token, or the last one. After the keys and values of the last
attention, the other tokens then need no work, forward or backward. Likewise, a mean over tokens can be taken before a
dense layer in place of after it. This pass moves such a slice or mean toward the inputs, as far as nothing else reads
the whole value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Shape, Value, ancestors, rebuild, rewrite
from mslite_train.compiler.ir.sizes import exact_quotient, example_of

_MIN_TOKENS = 4
# Besides the element-wise operators, these compute each entry of an axis from just that entry of their inputs,
# wherever their `axis` rule follows it.
_ENTRYWISE_OPS = (ops.matmul, ops.attention, ops.norm, ops.transpose, ops.softmax, ops.reduce_mean, ops.reduce_sum)
_SUMS = (ops.add, ops.subtract)
_LINEAR_IN_EACH_INPUT = (ops.matmul, ops.multiply, ops.transpose)


@dataclass(frozen=True)
class _Token:
    """The token at `index`, along one axis. A reshape may have merged others into it: `outer * tokens * inner`."""

    axes: Shape
    index: int
    tokens: int
    outer: int = 1
    inner: int = 1

    def shape_of(self, x: Value) -> Shape:
        return ops.with_sizes(x.shape, self.axes, [self.outer * self.inner])

    def take_from(self, x: Value) -> Value:
        (axis,) = self.axes
        if self.outer == 1:
            return ops.narrow(x, axis, self.index * self.inner, self.inner)
        unmerged = ops.view(x, *x.shape[:axis], self.outer, self.tokens * self.inner, *x.shape[axis + 1 :])
        return ops.view(ops.narrow(unmerged, axis + 1, self.index * self.inner, self.inner), *self.shape_of(x))

    def before_reshape(self, y: Value) -> _Token | None:
        """Return the same token in the input of the reshape `y`, unless its axis is split there."""
        shape = y.inputs[0].shape
        before = math.prod(y.shape[: self.axes[0]]) * self.outer
        after = math.prod(y.shape[self.axes[0] + 1 :]) * self.inner
        for axis in range(len(shape)):
            leading, trailing = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            outer, inner = exact_quotient(before, leading), exact_quotient(after, trailing)
            if outer is not None and inner is not None:
                return replace(self, axes=(axis,), outer=outer, inner=inner)
        return None


@dataclass(frozen=True)
class _Mean:
    axes: Shape

    def take_from(self, x: Value) -> Value:
        return ops.reduce_mean(x, axes=self.axes)


_Part = _Token | _Mean | None  # What is read of a value. None stands for all of it.


def with_early_pooling(graph: Graph) -> Graph:
    """Move slices of one token, and means, toward the inputs. It changes nothing unless that spares a matmul work."""
    roots = [*graph.outputs.values(), *graph.updates, *ancestors(graph.masks.values())]
    roots += [x for term in graph.terms for x in term.parts.values()]
    read: dict[Value, _Part] = dict.fromkeys(roots)
    reduced: dict[Value, list[_Part]] = {}  # The values of which only a part is computed, with those of their inputs.
    for y in reversed(graph.values()):
        parts = _parts_of_inputs(y, read.get(y))
        if parts:
            reduced[y] = parts
        for x, part in zip(y.inputs, parts or [_pooled_part(y)] * len(y.inputs), strict=True):
            read[x] = part if read.get(x, part) == part else None
    if not any(y.op is ops.matmul for y in reduced):
        return graph

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y not in reduced:
            return inputs[0] if y.inputs and y.inputs[0] in reduced else None  # That is the pooling step itself.
        operands = [
            part.take_from(new) if part and old not in reduced else new
            for old, new, part in zip(y.inputs, inputs, reduced[y], strict=True)
        ]
        token = read[y]
        if y.op is not ops.reshape or not isinstance(token, _Token):
            return rebuild(y, operands)
        hints = {name: hint for name, hint in y.attrs.items() if (name, hint) != ("inferred", token.axes[0])}
        return ops.reshape(*operands, **{**hints, "shape": token.shape_of(y)})

    return rewrite(graph, rule)


def _pooled_part(y: Value) -> _Part:
    """Return what `y` reads of its input, if it is a mean or a slice of one token."""
    if y.op is ops.reduce_mean and y.dtype.kind == "f":
        return _Mean(y.attrs["axes"])
    if y.op is ops.crop and y.attrs["sizes"] == (1,):
        tokens = y.inputs[0].shape[y.attrs["axes"][0]]
        if example_of(tokens) >= _MIN_TOKENS:
            return _Token(y.attrs["axes"], y.attrs["starts"][0], tokens)
    return None


def _parts_of_inputs(y: Value, part: _Part) -> list[_Part] | None:
    """Return the part of each input from which `y`'s operator gives that part of `y`, or None if there are no such."""
    if not (part and y.op and y.depends_on_inputs):
        return None
    if isinstance(part, _Mean):
        commutes = y.op in _SUMS or y.op in _LINEAR_IN_EACH_INPUT
    elif y.op is ops.reshape:
        token = part.before_reshape(y)
        return [token] if token else None
    else:
        commutes = (y.op.elementwise or y.op in _ENTRYWISE_OPS) and part.axes[0] not in y.attrs.get("axes", ())
    if not commutes:
        return None
    parts: list[_Part] = []
    for position, x in enumerate(y.inputs):
        axes = tuple(axis for axis in range(x.rank) if x.shape[axis] != 1 and y.op.axis(y, position, axis) in part.axes)
        if axes and not (x.depends_on_inputs or x.is_size_constant or x.role is Role.LITERAL):
            return None  # A weight stays whole, so that its layer can read it packed or as int8.
        parts.append(replace(part, axes=axes) if axes else None)
    is_product_of_means = isinstance(part, _Mean) and y.op not in _SUMS and len(parts) > 1 and all(parts)
    return parts if any(parts) and not is_product_of_means else None

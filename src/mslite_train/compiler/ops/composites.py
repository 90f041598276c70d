"""Composites: operators that stay one node, and are defined by a decomposition into other operators.

A backend writes its format's own operator for a composite if it has one, and the decomposition otherwise. The gradient
is that of the decomposition. `passes/composites.py` does the expanding.

A composite may have several results. Each is a value of its own, with the same inputs, and the attribute `of` says
which result it is. An optional input that is left out is an empty literal.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, DType, Op, Role, Shape, Value, empty, evaluate
from mslite_train.compiler.ops.pointwise import aligned_axis


def composite(
    name: str, infer: Callable[..., tuple[Shape, DType]], decompose: Callable[..., Sequence[Value]], **rules: Any
) -> Op:
    """Define a composite. `decompose(*inputs, **attrs)` returns all results, and does not get the attribute `of`."""

    def compute(*arrays: Array, of: int = 0, **attrs: Any) -> Array:
        inputs = [_placeholder(np.asarray(array)) for array in arrays]
        (result,) = evaluate([decompose(*inputs, **attrs)[of]], dict(zip(inputs, arrays, strict=True)))
        return result

    return Op(name, infer, compute, decompose=decompose, **rules)


def _placeholder(array: Array) -> Value:
    dtype = FLOAT if array.dtype.kind == "f" else array.dtype
    return Value(array.shape, dtype, Role.INPUT) if array.size else empty(array.shape, dtype)


def or_empty(x: Value | None) -> Value:
    """Return the input that stands for the optional `x`."""
    return x or empty((0,), FLOAT)


def if_given(x: Value) -> Value | None:
    """Undo `or_empty`."""
    return None if x.shape == (0,) else x


def node_attributes(y: Value) -> dict[str, Any]:
    """Return the attributes that all results of `y`'s node share."""
    return {name: item for name, item in y.attrs.items() if name != "of"}


def node_key(y: Value, inputs: Sequence[Value]) -> Hashable:
    """Return a key that is equal for all results of one node, if `y` has those inputs."""
    return y.op, y.phase, *map(if_given, inputs), *node_attributes(y).items()


@dataclass(frozen=True, eq=False)
class ListedComposite:
    """One expanded composite that a .ms file lists in its manifest. `formats/msfile/composites.py` has the kinds."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)


Side = Literal["operands", "results", "result_gradients", "operand_gradients"]
_GRADIENT_SIDES: dict[Side, Side] = {"operands": "operand_gradients", "results": "result_gradients"}


def _identity(name: str, gradient: Callable[..., Sequence[Value]]) -> Op:
    return Op(
        name,
        lambda x, **_: (x.shape, x.dtype),
        compute=lambda x, **_: x,
        gradient=gradient,
        axis=aligned_axis,
        bounds=lambda y, x: x,
        opaque=True,
    )


def _boundary_gradient(dy: Value, y: Value, x: Value, side: Side, **attrs: Any) -> list[Value]:
    return [boundary(dy, side=_GRADIENT_SIDES[side], **attrs)]


# Equals its input, and marks that as the entry `position` on one `side` of the composite `listed`. No rewrite reaches
# across it, and its gradient is marked in turn, so the .ms writer learns where the composite begins and ends.
boundary: Op = _identity("boundary", _boundary_gradient)
# Equals its input, which the rules that fold constants then cannot see.
unfolded = _identity("unfolded", lambda dy, y, x: [dy])


def with_boundaries(
    listed: ListedComposite, compute: Callable[..., Sequence[Value]], operands: Sequence[Value]
) -> list[Value]:
    """Return `compute(*operands)`, with the operands and the results marked as those of `listed`."""

    def marked(values: Sequence[Value], side: Side) -> list[Value]:
        return [boundary(x, listed=listed, side=side, position=position) for position, x in enumerate(values)]

    return marked(compute(*marked(operands, "operands")), "results")

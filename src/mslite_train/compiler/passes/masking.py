"""A row that is masked throughout, on which a kernel would fail or be wrong, and a gradient be NaN."""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, literal, rebuilt, rewrite

_KEEP_INFINITY = (
    *(ops.subtract, ops.multiply, ops.divide, ops.negative, ops.minimum, ops.cast, ops.straight_through),
    *(ops.reshape, ops.transpose, ops.broadcast, ops.crop, ops.concat, ops.take, ops.max_pool),
)


class _Holes:
    """Where values are minus infinity because of a mask. That is often known from something smaller than they are."""

    def __init__(self) -> None:
        self._found: dict[Value, Value] = {}

    def __getitem__(self, x: Value) -> Value:
        is_source = x.dtype.kind == "f" and x.role in (Role.INPUT, Role.LITERAL, Role.BUFFER)
        if x not in self._found and is_source and (x.data is None or x.data.min(initial=0) == -math.inf):
            self._found[x] = x <= -math.inf
        return self._found.get(x) or literal(False)

    def note(self, y: Value) -> None:
        if y.op is ops.add:
            self._found[y] = _either(*(self[x] for x in y.inputs))
        elif y.op is ops.where and any(self[x].fill_value != 0 for x in y.inputs[1:]):
            self._found[y] = ops.where(y.inputs[0], *(self[x] for x in y.inputs[1:]))
        elif y.op is ops.log or (y.op in _KEEP_INFINITY and any(self[x].fill_value != 0 for x in y.inputs)):
            self._found[y] = y <= -math.inf if y.dtype.kind == "f" else literal(False)


def _either(a: Value, b: Value) -> Value:
    return b if a.fill_value == 0 else a if b.fill_value == 0 else ops.maximum(a, b)


def with_safe_masks(graph: Graph) -> Graph:
    """Such a row's softmax is NaN, or zeros where the source turns that NaN into zeros. It passes no gradient."""
    holes, with_zeros = _Holes(), dict[Value, Value]()

    def softmax(y: Value, x: Value) -> Value:
        dead = ops.reduce_min(ops.with_rank(holes[x], x.rank), **y.attrs)
        if dead.fill_value == 0:
            result = finite = rebuilt(y, [x])
        else:
            lifted = ops.maximum(x, ops.where(dead, 0, literal(-math.inf, x.dtype)))
            finite = rebuilt(y, [ops.straight_through(lifted, x)]) * ops.where(dead, 0, literal(1, x.dtype))
            result = finite + ops.where(dead, math.nan, literal(0, x.dtype))
        with_zeros[result] = finite
        return result

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        if y.op is ops.softmax:
            return softmax(y, *inputs)
        if y.op is ops.where and (chances := inputs[2]) in with_zeros:
            test, fill, _ = inputs
            if test.op is ops.not_equal and test.inputs == (chances, chances) and fill.fill_value == 0:
                return with_zeros[chances]
        holes.note(result := rebuilt(y, inputs))
        return result

    return rewrite(graph, rule)

"""Keeps an export from sizes at which its 32-bit integers would overflow.

`integers.py` proves that they do not at the sizes of training. An export takes larger ones, and a 64-bit integer of the
source may grow with them, as `position * 1000003` does. Such a dimension gets a guard.
"""

from __future__ import annotations

from collections.abc import Collection

from mslite_train.compiler import ops
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.ir import Graph
from mslite_train.compiler.ir.bounds import sizes_up_to
from mslite_train.compiler.ir.sizes import Binding, Size, interval_of, is_dynamic
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_TENSOR_BYTES

_ARITHMETIC = (ops.add, ops.subtract, ops.multiply, ops.square, ops.power, ops.matmul, ops.size_list, ops.cast)
_ACCUMULATIONS = (ops.reduce_sum, ops.reduce_prod, ops.cumsum, ops.segment_sum)


def guard_against_overflow(graph: Graph) -> None:
    """Add an upper limit for each dimension that needs one. Each is enlarged on its own, and then all together."""
    values = graph.values()
    wide = [y for y in values if y.dtype.kind in "iu" and y.dtype.itemsize == 8]
    growing = [y for y in wide if y.op in (*_ARITHMETIC, *_ACCUMULATIONS)]
    tensor_sizes = {y.size for y in values if is_dynamic(y.size)}
    if not growing or not tensor_sizes:
        return
    integers = Graph(graph.inputs, {str(index): y for index, y in enumerate(growing)})
    dimensions = graph.dimensions
    examples = dimensions.examples
    if not _fits(integers, examples):
        return  # It saturates where the backend allows that, or the backend refuses the graph.
    limits: dict[str, int] = {}
    for names in [*([name] for name in examples), *([list(examples)] if len(examples) > 1 else [])]:
        choices = _doublings(examples, names, limits, tensor_sizes)
        largest = next(sizes for sizes in reversed(choices) if _fits(integers, sizes))
        if largest is not choices[-1]:
            limits |= {name: largest[name] for name in names}
    for name, limit in limits.items():
        slack = limit - dimensions[name]
        assert isinstance(slack, Size)
        dimensions.assume(slack, ">=")


def _doublings(
    examples: Binding, names: Collection[str], limits: Binding, tensor_sizes: Collection[int]
) -> list[Binding]:
    """Return the examples, and then those dimensions doubled again and again until a tensor is too large to exist."""
    choices = [examples]
    while 4 * max(interval_of(size, choices[-1])[1] for size in tensor_sizes) <= MAX_TENSOR_BYTES:
        last = choices[-1]
        doubled = {name: min(2 * last[name], limits.get(name, MAX_TENSOR_BYTES)) for name in names}
        if doubled.items() <= last.items():
            break
        choices.append({**last, **doubled})
    return choices


def _fits(graph: Graph, sizes: Binding) -> bool:
    try:
        with sizes_up_to(sizes):
            with_int32(graph)
    except ModelError:
        return False
    return True

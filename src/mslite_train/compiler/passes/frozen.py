"""Frozen weights as int8, with a scale for each channel."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Role, Value, require
from mslite_train.compiler.passes.folding import channel_axis

_SMALLEST, _AT_A_TIME = 1024, 2**20


class QuantizedWeight(NamedTuple):
    """Their product is the weight. The error of a `dense` one hides that of rounding its layer's inputs."""

    codes: Array
    scales: Array
    dense: bool


def _channels(y: Value) -> tuple[Value, int] | None:
    """The weight of a dense layer, an embedding or a convolution, and its axis of channels. Depthwise ones are few."""
    if y.op is ops.take and y.attrs["axes"] == (0,) and y.inputs[0].rank == 2:
        return y.inputs[0], 0
    is_layer = (y.op is ops.matmul and y.inputs[1].rank == 2) or (y.op is ops.conv and y.attrs["groups"] == 1)
    return (y.inputs[1], channel_axis(y)) if is_layer else None


class _Inputs:
    """Looks for an input that the codes treat exactly: one that is ignored, or cancels another, may be huge."""

    def __init__(self, count: int) -> None:
        self._exact, self._sums, self._channels = np.zeros(count, np.int64), np.zeros(count), 0

    def add(self, steps: Array) -> None:
        """Each row has a channel's weights, as multiples of its scale."""
        sizes = np.abs(steps[steps.any(1)])
        exact = np.abs(sizes - np.rint(sizes)) < 0.01
        exact[np.arange(len(sizes)), sizes.argmax(1)] = False
        self._exact += exact.sum(0)
        self._sums += np.einsum("c,ci", np.sqrt(np.arange(len(sizes)) + 2), sizes)  # Equal only for equal inputs.
        self._channels += len(sizes)

    def are_dense(self) -> bool:
        return bool(4 * self._exact.max() < self._channels) and len(np.unique(self._sums)) == len(self._sums)


def _coded(x: Value, axis: int) -> QuantizedWeight:
    assert x.data is not None
    codes, scales = np.empty(x.shape, np.int8), np.empty(ops.with_sizes((1,) * x.rank, [axis], x.shape[axis:]), x.dtype)
    data, whole, each = (np.moveaxis(array, axis, 0) for array in (x.data, codes, scales))
    inputs = _Inputs(x.size // len(data))
    for start in range(0, len(data), step := max(_AT_A_TIME * len(data) // x.size, 1)):
        part = slice(start, start + step)
        largest = np.abs(data[part]).max(tuple(range(1, x.rank)), keepdims=True)
        require(np.isfinite(largest).all(), f"its weight {x.name!r} is not finite, and so has no int8 form")
        each[part] = np.maximum(largest / 127, 1e-30)
        whole[part] = np.rint(steps := data[part] / each[part])
        inputs.add(steps.reshape(len(steps), -1))
    return QuantizedWeight(codes, scales, inputs.are_dense())


def frozen_in_int8(
    graph: Graph, trainable: Container[Value], after_each: Callable[[], None]
) -> dict[str, QuantizedWeight]:
    """By name."""
    found = {}
    for x, axis in filter(None, map(_channels, graph.values())):
        if x.role is Role.PARAMETER and x not in trainable and x.size >= _SMALLEST and x.name not in found:
            found[x.name] = _coded(x, axis)
            after_each()
    return found

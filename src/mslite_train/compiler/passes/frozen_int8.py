"""Quantizes the large frozen weights of a training model to int8, for `make_trainable(quantize_frozen=True)`.

Each output channel gets a symmetric scale, so that `weight ≈ values * scales`. The graph is not changed: the `.ms`
backend stores the results in place of the float weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Role, Value, require
from mslite_train.compiler.passes.folding import channel_axis
from mslite_train.system import lazy

_MIN_WEIGHT_SIZE = 1024
_BLOCKS_PER_RELEASE = 32


class QuantizedWeight(NamedTuple):
    values: Array  # Those of a large weight are lazy.
    scales: Array
    # Whether every input of the layer meets a rounding error in the weight. That error then hides the one which a
    # kernel adds by quantizing the inputs too.
    is_dense: bool


def quantize_frozen_weights(
    graph: Graph, trainable: Container[Value], release: Callable[[], None], known: Mapping[str, QuantizedWeight]
) -> dict[str, QuantizedWeight]:
    """Return the quantized weights by name. `release` is called now and then, to let go of the source's pages.

    `known` has those that are quantized already.
    """
    quantized = {}
    for weight, axis in itertools.chain.from_iterable(map(_weights_and_channel_axes, graph.values())):
        is_frozen = weight.role is Role.PARAMETER and weight not in trainable
        if is_frozen and weight.size >= _MIN_WEIGHT_SIZE and weight.name not in quantized:
            quantized[weight.name] = known.get(weight.name) or _quantize(weight, axis, release)
    return quantized


def _weights_and_channel_axes(y: Value) -> list[tuple[Value, int]]:
    """Match an embedding, a convolution, or a dense or recurrent layer. Depthwise filters are too small to matter."""
    if y.op is ops.take and y.attrs["axes"] == (0,) and y.inputs[0].rank == 2:
        return [(y.inputs[0], 0)]
    if y.op is ops.recurrent:
        return [(x.inputs[0], 1) if x.op is ops.transpose else (x, 0) for x in y.inputs[1:3]]
    is_layer = (y.op is ops.matmul and y.inputs[1].rank == 2) or (y.op is ops.conv and y.attrs["groups"] == 1)
    return [(y.inputs[1], channel_axis(y))] if is_layer else []


def _quantize(weight: Value, axis: int, release: Callable[[], None]) -> QuantizedWeight:
    """Read the weight once for its scales. Its values are lazy, so writing the file reads it again."""
    assert weight.data is not None
    channels = weight.shape[axis]
    channels_first = weight.data.transpose(axis, *(other for other in range(weight.rank) if other != axis))
    density = _DensityCheck(weight.size // channels)
    scales_of_blocks = []
    for index, block in enumerate(lazy.blocks(channels_first)):
        rows = block.reshape(len(block), -1)
        largest = np.abs(rows).max(1, keepdims=True)
        require(np.isfinite(largest).all(), f"its weight {weight.name!r} is not finite, and so has no int8 form")
        scales_of_blocks.append(np.maximum(largest / 127, 1e-30))
        density.add_channels(rows / scales_of_blocks[-1])
        if index % _BLOCKS_PER_RELEASE == 0:
            release()
    scales = np.concatenate(scales_of_blocks).reshape(ops.with_sizes((1,) * weight.rank, [axis], [channels]))
    values = lazy.elementwise(lambda data, scale: np.rint(data / scale), weight.data, scales, dtype=np.int8)
    return QuantizedWeight(values, scales, density.is_dense())


class _DensityCheck:
    """Looks for an input of a layer that the quantized weights treat exactly, which makes the weight not dense.

    That is an input whose weights need no rounding, such as zeros, or one that cancels another. It may be huge without
    any harm, until a kernel quantizes it together with the other inputs.
    """

    def __init__(self, input_count: int) -> None:
        self._exact_counts = np.zeros(input_count, np.int64)
        self._checksums = np.zeros(input_count)  # Two are equal only if the inputs' weights are, up to their signs.
        self._channel_count = 0

    def add_channels(self, unrounded: Array) -> None:
        """Take a matrix with a row for each channel, which holds that channel's weights divided by its scale."""
        magnitudes = np.abs(unrounded[unrounded.any(1)])
        channels = np.arange(len(magnitudes))
        is_exact = np.abs(magnitudes - np.rint(magnitudes)) < 0.01
        is_exact[channels, magnitudes.argmax(1)] = False  # The scale makes a channel's largest weight exact anyway.
        self._exact_counts += is_exact.sum(0)
        self._checksums += np.einsum("c,ci", np.sqrt(self._channel_count + channels + 2), magnitudes)
        self._channel_count += len(magnitudes)

    def is_dense(self) -> bool:
        is_rarely_exact = bool(4 * self._exact_counts.max() < self._channel_count)
        return is_rarely_exact and len(np.unique(self._checksums)) == len(self._checksums)

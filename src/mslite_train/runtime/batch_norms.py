"""Corrections to how the library trains batch norms.

Where batches are too small to estimate statistics from, a norm is decomposed into operators that use its running
ones. And the kernel's running variance is the unbiased one, where a Keras model wants the biased one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.enums import ReduceMode
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array

# The variance of fewer samples is typically wrong by more than a third.
_MIN_SAMPLES = 16
# A batch norm's inputs are the data, the scale, the shift, the running mean and the running variance.
MEAN_INPUT, VARIANCE_INPUT = 3, 4


class VarianceBias(NamedTuple):
    """The share of a running variance that a step keeps, and the number of values that it takes the rest from."""

    momentum: float
    count_per_channel: float


def biased_variances(manifest: Manifest) -> dict[str, VarianceBias]:
    """Return the running variances that follow the batch's biased variance, as in Keras, by name."""
    biases = {name: VarianceBias(*entry.biased) for name, entry in manifest.constants.items() if entry.biased}
    return {name: bias for name, bias in biases.items() if bias.count_per_channel > 1}


def undo_bessels_correction(variance: Array, before_step: Array, bias: VarianceBias) -> None:
    """Correct a running variance in place, after the kernel has moved it toward the batch's unbiased variance."""
    variance -= (variance - bias.momentum * before_step) / bias.count_per_channel


def are_too_few_samples(sample_count: int | None, batch_size: int) -> bool:
    """Whether batches drawn from that many samples give poor statistics.

    Full batches of two or more never count as too small, since the user has chosen their size.
    """
    if sample_count is None or sample_count >= _MIN_SAMPLES:
        return False
    return sample_count < batch_size or batch_size == 1


def training_norms(graph: Graph) -> list[Node]:
    """Return the batch norms that use each batch's statistics, and update their running ones."""
    return [node for node in graph.nodes if node.op == "FusedBatchNorm" and node.attrs["mode"]]


def single_value_norms(graph: Graph) -> list[Node]:
    """Return the training norms that see one value per channel, which has no variance and lets no gradient through."""
    norms = training_norms(graph)
    if not norms:
        return []
    values = infer_shapes(graph)
    shapes = [values[norm.inputs[0]].shape for norm in norms]
    return [norm for norm, shape in zip(norms, shapes, strict=True) if shape and math.prod(shape[:-1]) == 1]


def with_running_statistics(graph: Graph, norms: Sequence[Node]) -> Graph:
    """Decompose those norms and their gradients to work as in eval mode. Their scales and shifts still train."""
    if not norms:
        return graph
    builder = _Decomposer(graph)
    values = infer_shapes(graph)
    results = {norm.outputs[0] for norm in norms}
    # A gradient node is tied to its norm by reading the statistics that the norm saved.
    norm_of_saved = {index: norm for norm in norms for index in norm.outputs[1:]}
    for node in graph.nodes:
        builder.name_prefix = node.name
        norm = next((norm_of_saved[index] for index in node.inputs if index in norm_of_saved), None)
        if node.outputs[0] in results:
            builder.add_forward(node, values[node.inputs[0]].shape or ())
        elif norm and node.op == "BatchNormGrad":
            builder.add_backward(node, norm, values[norm.inputs[0]].shape or ())
        else:
            builder.nodes.append(node)
    return graph.edited(builder.tensors, builder.nodes)


class _Decomposer:
    """Collects the tensors and nodes of the new graph. Its methods take and return the indices of tensors."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = list(graph.tensors)
        self.nodes: list[Node] = []
        self.name_prefix = ""

    def add_forward(self, norm: Node, shape: Shape) -> None:
        x, scale, shift = norm.inputs[:3]
        standardized, _ = self._standardize(norm, x, shape)
        scaled = self._add_node("MulFusion", standardized, scale, shape=shape)
        self._add_node("AddFusion", scaled, shift, result=norm.outputs[0])

    def add_backward(self, gradient: Node, norm: Node, shape: Shape) -> None:
        dy, x, scale = gradient.inputs[:3]
        dx, dscale, dshift = gradient.outputs
        standardized, deviation = self._standardize(norm, x, shape)
        slope = self._add_node("DivFusion", scale, deviation, shape=shape[-1:])
        self._add_node("MulFusion", dy, slope, result=dx)
        all_but_channels = self._add_constant(np.arange(len(shape) - 1, dtype=np.int32))
        dscale_terms = self._add_node("MulFusion", dy, standardized, shape=shape)
        self._add_node("ReduceFusion", dscale_terms, all_but_channels, result=dscale, mode=ReduceMode.SUM, coeff=1.0)
        self._add_node("ReduceFusion", dy, all_but_channels, result=dshift, mode=ReduceMode.SUM, coeff=1.0)

    def _standardize(self, norm: Node, x: int, shape: Shape) -> tuple[int, int]:
        """Return `x` standardized by the norm's running statistics, and their standard deviation."""
        mean, variance = norm.inputs[MEAN_INPUT:]
        epsilon = self._add_constant(np.array([norm.attrs["epsilon"]], np.float32))
        padded_variance = self._add_node("AddFusion", variance, epsilon, shape=shape[-1:])
        deviation = self._add_node("Sqrt", padded_variance, shape=shape[-1:])
        centred = self._add_node("SubFusion", x, mean, shape=shape)
        return self._add_node("DivFusion", centred, deviation, shape=shape), deviation

    def _add_constant(self, array: Array) -> int:
        self.tensors.append(Tensor(f"{self.name_prefix}/data-{len(self.tensors)}").with_value(array))
        return len(self.tensors) - 1

    def _add_node(self, op: str, *inputs: int, shape: Shape = (), result: int | None = None, **attrs: Any) -> int:
        """Add a node that writes the existing tensor `result`, or else a new one of that shape."""
        name = f"{self.name_prefix}/{op}-{len(self.nodes)}"
        if result is None:
            result = len(self.tensors)
            self.tensors.append(Tensor(name, shape))
        self.nodes.append(Node(name, op, inputs, (result,), attrs))
        return result

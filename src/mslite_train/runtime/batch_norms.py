"""Batch norms that train with their running statistics, for batches that are too small to estimate any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.enums import ReduceMode
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array

# The variance of fewer samples is typically wrong by more than a third.
LEAST_SAMPLES = 16
MEAN_INPUT, VARIANCE_INPUT = 3, 4  # The positions of the running statistics among a batch norm's inputs.


class VarianceBias(NamedTuple):
    """A step keeps `momentum` of a running variance, and takes the rest from the batch's variance."""

    momentum: float
    count_per_channel: float


def biased_variances(manifest: Manifest) -> dict[str, VarianceBias]:
    """Return the running variances that follow the batch's biased variance, as in Keras, by name."""
    biases = {name: VarianceBias(*entry.biased) for name, entry in manifest.constants.items() if entry.biased}
    return {name: bias for name, bias in biases.items() if bias.count_per_channel > 1}


def undo_bessels_correction(variance: Array, before_step: Array, bias: VarianceBias) -> None:
    """Correct a running variance in place, after the kernel has moved it toward the batch's unbiased variance."""
    variance -= (variance - bias.momentum * before_step) / bias.count_per_channel


def are_too_few_samples(samples: int | None, batch_size: int) -> bool:
    """For batches drawn from that many samples. Full ones of two or more are the size that the user chose."""
    return samples is not None and samples < LEAST_SAMPLES and (samples < batch_size or batch_size == 1)


def training_norms(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "FusedBatchNorm" and node.attrs["mode"]]


def single_value_norms(graph: Graph) -> list[Node]:
    """Those that see one value of each channel, which has no variance and lets no gradient through."""
    norms = training_norms(graph)
    values = infer(graph) if norms else []
    return [node for node in norms if math.prod((values[node.inputs[0]].shape or (0, 0))[:-1]) == 1]


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.tensors, self.nodes = list(graph.tensors), list[Node]()
        self.scope = ""

    def constant(self, array: Any) -> int:
        self.tensors.append(Tensor(f"{self.scope}/data-{len(self.tensors)}").holding(array))
        return len(self.tensors) - 1

    def node(self, op: str, *inputs: int, shape: Shape = (), result: int | None = None, **attrs: Any) -> int:
        name = f"{self.scope}/{op}-{len(self.nodes)}"
        if result is None:
            result = len(self.tensors)
            self.tensors.append(Tensor(name, shape))
        self.nodes.append(Node(name, op, inputs, (result,), attrs))
        return result

    def standardized(self, norm: Node, x: int, shape: Shape) -> tuple[int, int]:
        """`x` under the norm's running statistics, and their standard deviation."""
        mean, variance = norm.inputs[3:]
        epsilon = self.constant(np.array([norm.attrs["epsilon"]], np.float32))
        deviation = self.node("Sqrt", self.node("AddFusion", variance, epsilon, shape=shape[-1:]), shape=shape[-1:])
        return self.node("DivFusion", self.node("SubFusion", x, mean, shape=shape), deviation, shape=shape), deviation

    def forward(self, norm: Node, shape: Shape) -> None:
        x, scale, shift = norm.inputs[:3]
        standardized, _ = self.standardized(norm, x, shape)
        self.node("AddFusion", self.node("MulFusion", standardized, scale, shape=shape), shift, result=norm.outputs[0])

    def backward(self, node: Node, norm: Node, shape: Shape) -> None:
        dy, x, scale = node.inputs[:3]
        dx, dscale, dshift = node.outputs
        standardized, deviation = self.standardized(norm, x, shape)
        self.node("MulFusion", dy, self.node("DivFusion", scale, deviation, shape=shape[-1:]), result=dx)
        axes = self.constant(np.arange(len(shape) - 1, dtype=np.int32))
        for terms, total in (self.node("MulFusion", dy, standardized, shape=shape), dscale), (dy, dshift):
            self.node("ReduceFusion", terms, axes, result=total, mode=ReduceMode.SUM, coeff=1.0)


def with_running_statistics(graph: Graph, norms: Sequence[Node]) -> Graph:
    """Those norms and their gradients are spelled out as in eval mode. Their scales and shifts still train."""
    if not norms:
        return graph
    editor, values = _Editor(graph), infer(graph)
    saved = {index: norm for norm in norms for index in norm.outputs[1:]}
    first_outputs = {norm.outputs[0] for norm in norms}
    for node in graph.nodes:
        editor.scope = node.name
        norm = next((saved[index] for index in node.inputs if index in saved), None)
        if node.outputs[0] in first_outputs:
            editor.forward(node, values[node.inputs[0]].shape or ())
        elif norm and node.op == "BatchNormGrad":
            editor.backward(node, norm, values[norm.inputs[0]].shape or ())
        else:
            editor.nodes.append(node)
    return graph.edited(editor.tensors, editor.nodes)

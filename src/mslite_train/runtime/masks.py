"""Dropout masks that are independent and can be repeated. The bridge draws them, and for the official library NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.shapes import infer
from mslite_train.runtime.arrays import Array


@dataclass
class MaskKey:
    """A step's masks depend on these two alone."""

    seed: int
    steps: int
    gradient_calls: int = 0  # The gradients that were asked for since then, each with the masks of one more step.


def dropout_layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "Dropout"]


def with_mask_inputs(graph: Graph) -> Graph:
    """Each layer and its gradient become products with a further input, which holds the mask and the scale."""
    values, tensors, inputs = infer(graph), list(graph.tensors), {}
    for node in dropout_layers(graph):
        inputs[node.outputs[1]] = len(tensors)
        tensors.append(Tensor(f"{node.name}/mask-{len(tensors)}", values[node.inputs[0]].shape or ()))

    def product(node: Node) -> Node:
        mask = {"Dropout": node.outputs[-1], "DropoutGrad": node.inputs[-1]}.get(node.op)
        return (
            Node(node.name, "MulFusion", (node.inputs[0], inputs[mask]), node.outputs[:1]) if mask in inputs else node
        )

    return replace(graph.edited(tensors, map(product, graph.nodes)), inputs=(*graph.inputs, *inputs.values()))


def draw_masks(key: MaskKey, layers: Sequence[Node], masks: Sequence[Array]) -> None:
    random = np.random.default_rng([key.seed, key.steps])
    for node, mask in zip(layers, masks, strict=True):
        keep = node.attrs["keep_prob"]
        mask[...] = (random.random(mask.shape, np.float32) < keep) * np.float32(1 / keep if keep else 0)

"""Dropout masks that are independent between layers, and can be repeated from a seed.

The bridge draws such masks itself. The official library cannot, so there they are inputs that NumPy fills.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.runtime.arrays import Array


@dataclass
class MaskKey:
    """A step's dropout masks depend only on the seed and on the number of steps before it."""

    seed: int
    steps: int
    # The calls of `gradients` since the last step. Each has taken the masks of one more step.
    gradient_calls: int = 0


def dropout_layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "Dropout"]


def with_mask_inputs(graph: Graph) -> Graph:
    """Replace each dropout layer and its gradient by a multiplication with a new input, which `draw_masks` fills."""
    values = infer_shapes(graph)
    tensors = list(graph.tensors)
    input_for_mask = {}
    for layer in dropout_layers(graph):
        input_for_mask[layer.outputs[1]] = len(tensors)
        tensors.append(Tensor(f"{layer.name}/mask-{len(tensors)}", values[layer.inputs[0]].shape or ()))

    def rewrite(node: Node) -> Node:
        if node.op not in ("Dropout", "DropoutGrad"):
            return node
        mask = node.outputs[-1] if node.op == "Dropout" else node.inputs[-1]
        if mask not in input_for_mask:
            return node
        return Node(node.name, "MulFusion", (node.inputs[0], input_for_mask[mask]), node.outputs[:1])

    nodes = [rewrite(node) for node in graph.nodes]
    return replace(graph.edited(tensors, nodes), inputs=(*graph.inputs, *input_for_mask.values()))


def draw_masks(key: MaskKey, layers: Sequence[Node], masks: Sequence[Array]) -> None:
    """Fill each layer's mask with 0 where a value is dropped, and with the scale of the kept ones elsewhere."""
    random = np.random.default_rng([key.seed, key.steps])
    for layer, mask in zip(layers, masks, strict=True):
        keep_probability = layer.attrs["keep_prob"]
        scale = np.float32(1 / keep_probability if keep_probability else 0)
        mask[...] = (random.random(mask.shape, np.float32) < keep_probability) * scale

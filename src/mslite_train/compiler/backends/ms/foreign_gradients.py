"""Workarounds for the training kernels in a .ms file that MindSpore wrote. Our own files never meet these faults.

`foreign.py` offers each node as an empty `Patch`. A rule here fills it with the nodes that replace a faulty one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms.patching import write_patch
from mslite_train.compiler.ir import FLOAT, Role, Shape, Value
from mslite_train.errors import Option, UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import Activation, PadMode
from mslite_train.formats.msfile.faults import needs_explicit_padding
from mslite_train.formats.msfile.patches import Patch
from mslite_train.formats.msfile.roles import VIEWS
from mslite_train.formats.msfile.shape_rules.windows import convolution_window, pooling_window


def _advice() -> str:
    return f"Export the network from MindSpore for inference, and pass that to {Option.MAKE_TRAINABLE}."


def _activation_type(node: Node) -> int:
    """Return the activation that a forward node applies, whether on its own or fused."""
    if node.op == "Elu":
        return Activation.ELU
    return Activation.NONE if node.op == "ActivationGrad" else int(node.attrs.get("activation_type", Activation.NONE))


def _tanh_gelu_gradient(dy: Value, x: Value) -> Value:
    """GELU's tanh form is x * sigmoid(slope * (x + cubic * x³))."""
    slope = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715
    x = ops.clip(x, -10, 10)  # The derivative is 0 or 1 beyond.
    gate = ops.sigmoid(x * (ops.square(x) * (cubic * slope) + slope))
    return dy * (gate + x * gate * (1 - gate) * (ops.square(x) * (3 * cubic * slope) + slope))


class TrainingPatches:
    """Fixes the nodes of one training graph. `shapes` has each tensor's shape, or None where it is not known."""

    def __init__(self, graph: Graph, shapes: Mapping[int, Shape | None]) -> None:
        self._shapes = shapes
        self._producers = graph.producers()
        # The forward activations, by their input and their type.
        self._activations = {
            (self._behind_views(node.inputs[0]), _activation_type(node)): node
            for node in graph.nodes
            if node.op in ("Activation", "Elu") and node.inputs
        }
        self._rules: dict[str, Callable[[Patch, Node], None]] = {
            "ActivationGrad": self._activation,
            "AvgPoolGrad": self._pool,
            "Conv2DBackpropFilterFusion": self._convolution,
            "Conv2DBackpropInputFusion": self._convolution,
            "FusedBatchNorm": self._batch_norm,
            "LayerNormGrad": self._layer_norm,
            "MaxPoolGrad": self._pool,
        }

    def fix(self, patch: Patch) -> None:
        """Fill the patch, or leave it empty if its node is right as it is."""
        if rule := self._rules.get(patch.node.op):
            rule(patch, patch.node)

    def _behind_views(self, index: int) -> int:
        """Return the tensor of which the one at `index` is only a reshape or a cast, or else `index`."""
        while (node := self._producers.get(index)) and node.op in VIEWS and node.inputs:
            index = node.inputs[0]
        return index

    def _shape(self, index: int) -> Shape:
        return self._shapes[index] or ()

    def _activation(self, patch: Patch, node: Node) -> None:
        """The kernel for ELU is wrong below zero, ReLU6's needs the layer's input, and GELU's is for the exact form."""
        kind = node.attrs["activation_type"]
        # Beside the incoming gradient, the node reads the forward activation's input or its output.
        saved = self._behind_views(node.inputs[1])
        layer_of_input = self._activations.get((saved, kind))
        producer = self._producers.get(saved)
        layer_of_output = producer if producer and _activation_type(producer) == kind else None
        dy, x = (Value((2,), FLOAT, Role.INPUT) for _ in range(2))
        if kind == Activation.ELU and layer_of_output:
            result = ops.where(x > 0, dy, dy * (x + layer_of_output.attrs["alpha"]))
        elif kind == Activation.ELU and layer_of_input:
            result = ops.where(x > 0, dy, dy * ops.exp(ops.minimum(x, 0)) * layer_of_input.attrs["alpha"])
        elif kind == Activation.ELU:
            raise UnsupportedError(
                f"MindSpore Lite would compute the {node} wrongly, whose ELU is not found. {_advice()}"
            )
        elif kind == Activation.RELU6 and layer_of_output and not layer_of_input:
            result = ops.where(ops.minimum(x > 0, x < 6), dy, 0)
        elif kind == Activation.GELU and layer_of_input and layer_of_input.attrs["approximate"]:
            result = _tanh_gelu_gradient(dy, x)
        else:
            return
        write_patch(patch, {dy: node.inputs[0], x: node.inputs[1]}, result, {}, has_real_shapes=False)

    def _layer_norm(self, patch: Patch, node: Node) -> None:
        """The kernel adds no epsilon to the variance."""
        x, dy, variance, *others = node.inputs
        layer = self._producers.get(self._behind_views(variance))
        if layer and layer.op == "LayerNormFusion":
            epsilon = patch.number(layer.attrs["epsilon"])
            variance = patch.add("AddFusion", (variance, epsilon), patch.tensor(variance))
            patch.add_copy(node, inputs=(x, dy, variance, *others))

    def _batch_norm(self, patch: Patch, node: Node) -> None:
        """For a matrix, the kernel keeps the biased variance. So the matrix becomes a batch of 1x1 images."""
        x, *others = node.inputs
        y, *statistics = node.outputs
        shape = self._shape(x)
        if not node.attrs["mode"] or len(shape) != 2:
            return
        images = shape[0], 1, 1, shape[1]
        x = patch.add("Reshape", (x, patch.integers((-1, *images[1:]))), patch.tensor(x, shape=images))
        result = patch.tensor(y, shape=images)
        patch.add_copy(node, inputs=(x, *others), outputs=(result, *statistics))
        patch.add("Reshape", (result, patch.integers((-1, shape[1]))), y)

    def _pool(self, patch: Patch, node: Node) -> None:
        """The kernels take no explicit pads. The average's divides by the whole window, padding included."""
        x, y, dy = node.inputs
        image = self._shape(x)
        if len(image) != 4:
            return
        window = pooling_window(node, image)
        layer = self._producers.get(y)
        is_forward_pool = layer and layer.op.endswith("PoolFusion") and self._shape(layer.inputs[0]) == image
        if layer and is_forward_pool and pooling_window(layer, image).pads[::2] != window.pads[::2]:
            raise UnsupportedError(f"MindSpore Lite would compute the {node} without its layer's pads. {_advice()}")
        fractions_inside = []
        for axis, size in enumerate(window.size):
            starts = np.arange(window.output[axis]) * window.stride[axis] - window.pads[2 * axis]
            fractions_inside.append((np.minimum(starts + size, image[1 + axis]) - np.maximum(starts, 0)) / size)
        factors = (1 / np.outer(*fractions_inside)).astype(FLOAT)[None, :, :, None]
        if node.op == "AvgPoolGrad" and (factors != 1).any():
            dy = patch.add("MulFusion", (dy, patch.literal(factors)), patch.tensor(dy))
            patch.add_copy(node, inputs=(x, y, dy))

    def _convolution(self, patch: Patch, node: Node) -> None:
        """The kernels read the list of pads whatever the mode says, and fail on an input narrower than its padding."""
        dy, other, sizes = node.inputs  # `other` is the image for the filters' gradient, and else the filters.
        output = node.outputs[0]
        is_filter_gradient = node.op == "Conv2DBackpropFilterFusion"
        image, filters = map(self._shape, (other, output) if is_filter_gradient else (output, other))
        if len(image) != 4 or len(filters) != 4:
            return
        window = convolution_window(node, image, filters)
        pads = window.pads[:2], window.pads[2:]
        if not any(map(needs_explicit_padding, image[1:3], window.size, window.stride, window.dilation, pads)):
            if tuple(node.attrs["pad_list"]) != window.pads:
                patch.add_copy(node, attrs=node.attrs | {"pad_list": window.pads})
            return
        attrs = node.attrs | {"pad_mode": PadMode.PAD, "pad_list": (0, 0, 0, 0)}
        padded = image[0], image[1] + sum(pads[0]), image[2] + sum(pads[1]), image[3]
        if is_filter_gradient:
            widths = patch.integers([(0, 0), *pads, (0, 0)])
            x = patch.add("PadFusion", (other, widths), patch.tensor(other, shape=padded))
            patch.add_copy(node, inputs=(dy, x, sizes), attrs=attrs)
        else:
            padded_gradient = patch.tensor(output, shape=padded)
            patch.add_copy(node, inputs=(dy, other, patch.integers(padded)), outputs=(padded_gradient,), attrs=attrs)
            starts = patch.integers((0, pads[0][0], pads[1][0], 0))
            patch.add("SliceFusion", (padded_gradient, starts, patch.integers(image)), output, axes=(0, 1, 2, 3))

"""Workarounds for the training kernels in a file from elsewhere. Our own files never use them in these ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms.splicing import splice
from mslite_train.compiler.ir import FLOAT, Role, Shape, Value
from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import Activation, PadMode
from mslite_train.formats.msfile.faults import needs_explicit_padding
from mslite_train.formats.msfile.patches import Patch
from mslite_train.formats.msfile.roles import VIEWS
from mslite_train.formats.msfile.shape_rules.windows import convolution_window, pooling_window

_ADVICE = "Export the network from MindSpore for inference, and pass that to mt.make_trainable."


def _kind(node: Node) -> int:
    if node.op == "Elu":
        return Activation.ELU
    return Activation.NONE if node.op == "ActivationGrad" else int(node.attrs.get("activation_type", Activation.NONE))


def _tanh_gelu_gradient(dy: Value, x: Value) -> Value:
    slope, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    x = ops.clip(x, -10, 10)  # The slope is 0 or 1 beyond.
    gate = ops.sigmoid(x * (ops.square(x) * (cubic * slope) + slope))
    return dy * (gate + x * gate * (1 - gate) * (ops.square(x) * (3 * cubic * slope) + slope))


class TrainingPatches:
    def __init__(self, graph: Graph, shapes: Mapping[int, Shape | None]) -> None:
        self._shapes, self._producers = shapes, graph.producers()
        self._activations = {
            (self._origin(index), _kind(node)): node
            for node in graph.nodes
            if node.op in ("Activation", "Elu")
            for index in node.inputs[:1]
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

    def mend(self, patch: Patch) -> None:
        """Leaves the patch empty if its node is right as it is."""
        if rule := self._rules.get(patch.node.op):
            rule(patch, patch.node)

    def _origin(self, index: int) -> int:
        while (node := self._producers.get(index)) and node.op in VIEWS and node.inputs:
            index = node.inputs[0]
        return index

    def _shape(self, index: int) -> Shape:
        return self._shapes[index] or ()

    def _activation(self, patch: Patch, node: Node) -> None:
        """The kernel for ELU is wrong below zero, ReLU6's needs the layer's input, and GELU's is for the exact form."""
        kind, origin = node.attrs["activation_type"], self._origin(node.inputs[1])
        of_input, source = self._activations.get((origin, kind)), self._producers.get(origin)
        of_output = source if source and _kind(source) == kind else None
        dy, x = (Value((2,), FLOAT, Role.INPUT) for _ in range(2))
        if kind == Activation.ELU and of_output:
            result = ops.where(x > 0, dy, dy * (x + of_output.attrs["alpha"]))
        elif kind == Activation.ELU and of_input:
            result = ops.where(x > 0, dy, dy * ops.exp(ops.minimum(x, 0)) * of_input.attrs["alpha"])
        elif kind == Activation.ELU:
            raise UnsupportedError(
                f"MindSpore Lite would compute the {node} wrongly, whose ELU is not found. {_ADVICE}"
            )
        elif kind == Activation.RELU6 and of_output and not of_input:
            result = ops.where(ops.minimum(x > 0, x < 6), dy, 0)
        elif kind == Activation.GELU and of_input and of_input.attrs["approximate"]:
            result = _tanh_gelu_gradient(dy, x)
        else:
            return
        splice(patch, {dy: node.inputs[0], x: node.inputs[1]}, result, {}, sized=False)

    def _layer_norm(self, patch: Patch, node: Node) -> None:
        """The kernel adds no epsilon to the variance."""
        x, dy, variance, *others = node.inputs
        layer = self._producers.get(self._origin(variance))
        if layer and layer.op == "LayerNormFusion":
            epsilon = patch.number(layer.attrs["epsilon"])
            variance = patch.add("AddFusion", (variance, epsilon), patch.tensor(variance))
            patch.keep(node, inputs=(x, dy, variance, *others))

    def _batch_norm(self, patch: Patch, node: Node) -> None:
        """For a matrix, the kernel keeps the biased variance."""
        (x, *others), (y, *statistics) = node.inputs, node.outputs
        if not node.attrs["mode"] or len(shape := self._shape(x)) != 2:
            return
        images = shape[0], 1, 1, shape[1]
        x = patch.add("Reshape", (x, patch.integers((-1, *images[1:]))), patch.tensor(x, shape=images))
        result = patch.tensor(y, shape=images)
        patch.keep(node, inputs=(x, *others), outputs=(result, *statistics))
        patch.add("Reshape", (result, patch.integers((-1, shape[1]))), y)

    def _pool(self, patch: Patch, node: Node) -> None:
        """The kernels take no explicit pads. The average's divides by the whole window, padding included."""
        x, y, dy = node.inputs
        if len(image := self._shape(x)) != 4:
            return
        window, layer = pooling_window(node, image), self._producers.get(y)
        layer = layer if layer and layer.op.endswith("PoolFusion") and self._shape(layer.inputs[0]) == image else None
        if layer and pooling_window(layer, image).pads[::2] != window.pads[::2]:
            raise UnsupportedError(f"MindSpore Lite would compute the {node} without its layer's pads. {_ADVICE}")
        shares = []
        for axis, size in enumerate(window.size):
            starts = np.arange(window.output[axis]) * window.stride[axis] - window.pads[2 * axis]
            shares.append((np.minimum(starts + size, image[1 + axis]) - np.maximum(starts, 0)) / size)
        factors = (1 / np.outer(*shares)).astype(FLOAT)[None, :, :, None]
        if node.op == "AvgPoolGrad" and (factors != 1).any():
            dy = patch.add("MulFusion", (dy, patch.literal(factors)), patch.tensor(dy))
            patch.keep(node, inputs=(x, y, dy))

    def _convolution(self, patch: Patch, node: Node) -> None:
        """The kernels read the list of pads whatever the mode says, and take it that windows meet the input."""
        (dy, other, sizes), output = node.inputs, node.outputs[0]
        of_filters = node.op == "Conv2DBackpropFilterFusion"
        image, filters = map(self._shape, (other, output) if of_filters else (output, other))
        if len(image) != 4 or len(filters) != 4:
            return
        window = convolution_window(node, image, filters)
        pads = window.pads[:2], window.pads[2:]
        if not any(map(needs_explicit_padding, image[1:3], window.size, window.stride, window.dilation, pads)):
            if tuple(node.attrs["pad_list"]) != window.pads:
                patch.keep(node, attrs=node.attrs | {"pad_list": window.pads})
            return
        attrs = node.attrs | {"pad_mode": PadMode.PAD, "pad_list": (0, 0, 0, 0)}
        padded = image[0], image[1] + sum(pads[0]), image[2] + sum(pads[1]), image[3]
        if of_filters:
            widths = patch.integers([(0, 0), *pads, (0, 0)])
            x = patch.add("PadFusion", (other, widths), patch.tensor(other, shape=padded))
            patch.keep(node, inputs=(dy, x, sizes), attrs=attrs)
        else:
            whole = patch.tensor(output, shape=padded)
            patch.keep(node, inputs=(dy, other, patch.integers(padded)), outputs=(whole,), attrs=attrs)
            starts = patch.integers((0, pads[0][0], pads[1][0], 0))
            patch.add("SliceFusion", (whole, starts, patch.integers(image)), output, axes=(0, 1, 2, 3))

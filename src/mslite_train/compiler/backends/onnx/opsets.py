"""Chooses the opset of an ONNX export, and writes its nodes as an older opset has them.

`kernels.py` emits opset 18. An export that replaces a file with an older one keeps that, so that the app's runtime
still loads it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler.backends.program import ABSENT, Node, Program, Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT
from mslite_train.compiler.ops import FIRST_OPSET_WITH_ATTENTION
from mslite_train.formats.source_interface import SourceInterface

_EMITTED_OPSET = 18
_OLDEST_OPSET = 11
_IR_VERSIONS = {11: 6, 12: 7, 15: 8, 21: 10, 23: 11}  # By the first opset that needs each.


def choose_opset(program: Program, source: SourceInterface | None) -> int:
    """Return the source's opset or 18, whichever is older, unless a node needs a newer one."""
    source_opset = max(source.operators.values(), default=_EMITTED_OPSET) if source else _EMITTED_OPSET
    return max(_OLDEST_OPSET, min(source_opset, _EMITTED_OPSET), *map(_first_opset_with, program.nodes))


def ir_version_of(opset: int) -> int:
    return max(version for first_opset, version in _IR_VERSIONS.items() if first_opset <= opset)


def _first_opset_with(node: Node) -> int:
    """Return the oldest opset in which `in_opset` can write the node."""
    takes_integers = any(x.dtype.kind in "iu" for x in node.inputs)
    if node.op in ("RMSNormalization", "Attention"):  # `composites.py` says when a file has them.
        return FIRST_OPSET_WITH_ATTENTION
    if node.op == "QuantizeLinear" and node.outputs[0].dtype == "int16":
        return 21
    if node.op == "STFT":
        return 17
    if node.op == "ScatterElements":
        return 16 if node.attrs["reduction"] == "add" else 18
    if node.op == "Relu" and takes_integers:
        return 14
    # ONNX Runtime moves a QuantizeLinear past operators that take no bytes in older opsets.
    if node.op == "QuantizeLinear" or (node.op == "DequantizeLinear" and "axis" in node.attrs):
        return 13
    if node.op in ("Max", "Min", "Pow", "Clip") and takes_integers:
        return 12
    return _OLDEST_OPSET


def in_opset(program: Program, opset: int) -> Program:
    """Return the program with each node as that opset has it."""
    nodes = list(program.nodes)
    for op, (changed_in, convert) in _OLDER_FORMS.items():
        if opset < changed_in:
            nodes = [older for node in nodes for older in (convert(node) if node.op == op else [node])]
    return replace(program, nodes=nodes)


class _Steps:
    """Collects the nodes that replace one node."""

    def __init__(self, replaced: Node) -> None:
        self._replaced = replaced
        self._nodes: list[Node] = []

    def add(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """The file states no shape for a tensor between two nodes, so the result's is left out."""
        result = Tensor((), self._replaced.outputs[0].dtype)
        self._nodes.append(Node(op, inputs, [result], attrs, self._replaced.name))
        return result

    def finish(self) -> list[Node]:
        """Return the nodes, of which the last gives the replaced node's result."""
        return [*self._nodes[:-1], replace(self._nodes[-1], outputs=self._replaced.outputs)]


def _layer_norm(node: Node) -> list[Node]:
    x, scale, *shift = node.inputs
    axes = constant_tensor(np.arange(node.attrs["axis"], 0), np.int64)
    steps = _Steps(node)
    centred = steps.add("Sub", x, steps.add("ReduceMean", x, axes))
    variance = steps.add("ReduceMean", steps.add("Pow", centred, constant_tensor(2, FLOAT)), axes)
    deviation = steps.add("Sqrt", steps.add("Add", variance, constant_tensor(node.attrs["epsilon"], FLOAT)))
    scaled = steps.add("Mul", steps.add("Div", centred, deviation), scale)
    if shift:
        steps.add("Add", scaled, *shift)
    return steps.finish()


def _hard_swish(node: Node) -> list[Node]:
    steps = _Steps(node)
    steps.add("Mul", *node.inputs, steps.add("HardSigmoid", *node.inputs, alpha=1 / 6, beta=0.5))
    return steps.finish()


def _less_or_equal(node: Node) -> list[Node]:
    steps = _Steps(node)
    steps.add("Or", steps.add("Less", *node.inputs), steps.add("Equal", *node.inputs))
    return steps.finish()


def _softmax_on_last_axis(node: Node) -> list[Node]:
    """An older softmax takes all axes from its `axis` on as one."""
    (x,) = node.inputs
    axis, last = node.attrs["axis"], len(x.shape) - 1
    if axis == last:
        return [node]
    order = list(range(last + 1))
    order[axis], order[last] = last, axis
    steps = _Steps(node)
    steps.add("Transpose", steps.add(node.op, steps.add("Transpose", x, perm=order), axis=last), perm=order)
    return steps.finish()


def _with_axes_as_attribute(node: Node) -> list[Node]:
    x, axes = node.inputs
    return [replace(node, inputs=[x], attrs={**node.attrs, "axes": np.asarray(axes.data).tolist()})]


def _with_empty_inputs(node: Node) -> list[Node]:
    return [replace(node, inputs=[constant_tensor([], FLOAT) if x is ABSENT else x for x in node.inputs])]


# By operator: the opset that brought its present form, and what an older one has. A layer norm comes before the means.
_OLDER_FORMS: dict[str, tuple[int, Callable[[Node], list[Node]]]] = {
    "LayerNormalization": (17, _layer_norm),
    "HardSwish": (14, _hard_swish),
    "LessOrEqual": (12, _less_or_equal),
    "Resize": (13, _with_empty_inputs),
    **dict.fromkeys(("Softmax", "LogSoftmax"), (13, _softmax_on_last_axis)),
    **dict.fromkeys(("ReduceSum", "Squeeze"), (13, _with_axes_as_attribute)),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"), (18, _with_axes_as_attribute)),
}

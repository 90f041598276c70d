"""Gives a .ms file from elsewhere, or from an earlier release, the workarounds that this backend writes.

Each node is read as the operators that it stands for. Where those need a workaround, they are written in its place.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.backends.ms.foreign_gradients import TrainingPatches
from mslite_train.compiler.backends.ms.splicing import needs_workarounds, splice
from mslite_train.compiler.frontends.ms.names import LITERAL
from mslite_train.compiler.frontends.ms.rules import RULES, Unusual, activated
from mslite_train.compiler.ir import FLOAT, INT, Bounds, Role, Shape, Value, ancestors, bounds_of, literal
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, Activation, Quantization, ReduceMode
from mslite_train.formats.msfile.patches import Patch, is_patched, patched
from mslite_train.formats.msfile.roles import BACKWARD_NAME, VIEWS, is_training_graph, updated_tensors
from mslite_train.formats.msfile.shapes import infer, value_of

_COMPARISONS = {"Equal", "NotEqual", "Less", "LessEqual"}
_DIVISIONS = {"DivFusion", "RealDiv", "Mod"}
_POOLS = {"MaxPoolFusion", "AvgPoolFusion"}
# The operators whose kernels may need a workaround and treat each element alone.
_ELEMENTWISE = {
    "Activation", "Clip", "Cos", "ExpFusion", "Log", "Log1p", "Maximum", "Minimum", "PowFusion", "Round", "Rsqrt",
    "Sqrt", *_COMPARISONS, *_DIVISIONS,
}  # fmt: skip
_SUSPECTS = {*_ELEMENTWISE, *_POOLS, "Conv2dTransposeFusion", "LogSoftmax", "MatMulFusion", "ReduceFusion", "Softmax"}
# These only tell which numbers may reach the others.
_ARITHMETIC = {"Abs", "AddFusion", "AddN", "BiasAdd", "MulFusion", "Neg", "Square", "SquaredDifference", "SubFusion"}
_MAKE_INFINITY = {"DivFusion", "ExpFusion", "Log", "Log1p", "PowFusion", "RealDiv", "Reciprocal", "Rsqrt"}
_READ_SHAPES = {"Rank", "Shape", "Size"}
_ANY_SHAPE = (2,)


def with_node_workarounds(graph: Graph, positions: Iterable[int]) -> Graph:
    """With the workarounds that the nodes at those rising positions need."""
    mender, patches = _Mender(graph), {}
    for position in positions:
        node = graph.nodes[position]
        try:
            nodes = mender.nodes_for(node)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise ModelError(f"The model cannot be used: its {node} is not valid ({error}).") from None
        if nodes:
            patches[position] = nodes
    return patched(graph, mender.tensors, patches)


@dataclass(frozen=True)
class _Lifted:
    """`inputs` has the file's tensor for each value, and `bounds` its numbers."""

    inputs: dict[Value, int]
    bounds: dict[Value, Bounds]
    result: Value
    sized: bool


class _Mender:
    """Call `nodes_for` with the nodes in the file's order."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = list(graph.tensors)
        has_branches = len(graph.subgraphs) > 1
        values = [*map(value_of, graph.tensors)] if has_branches else infer(graph)
        self._types, self._shapes = dict[int, int](), dict[int, Shape | None]()
        for index, (tensor, value) in enumerate(zip(graph.tensors, values, strict=True)):
            self._types[index] = value.type or tensor.type
            # A loop's tensors may have other shapes in each turn.
            self._shapes[index] = None if has_branches and not tensor.constant else value.shape
        self._awaits_sizes = not has_branches and any(-1 in graph.tensors[index].shape for index in graph.inputs)
        self._training = TrainingPatches(graph, self._shapes) if is_training_graph(graph) else None
        self._trained = updated_tensors(graph)
        self._bounds: dict[int, Bounds] = {}
        self._of_shapes: set[int] = set()
        # Training refuses an input that is infinite.
        self._infinite = set() if self._training else set(graph.inputs)

    def nodes_for(self, node: Node) -> list[Node]:
        """Those that take its place, or none."""
        patch = Patch(node, self.tensors)
        kind = Activation.NONE if node.op.startswith("Activation") else node.attrs.get("activation_type")
        if not kind or self._is_quantized(node) or is_patched(node):
            self._visit(patch, node)
            return patch.nodes
        # The activation gets a node of its own, which stays only if one of the two needs a workaround.
        inner = patch.tensor(node.outputs[0])
        self._types[inner], self._shapes[inner] = self._types[node.outputs[0]], self._shapes[node.outputs[0]]
        layer = replace(node, outputs=(inner, *node.outputs[1:]), attrs=node.attrs | {"activation_type": 0})
        activation = Node(
            f"{node.name}/activation", "Activation", (inner,), node.outputs[:1], {"activation_type": kind}
        )
        parts = Patch(layer, self.tensors), Patch(activation, self.tensors)
        for part in parts:
            self._visit(part, part.node)
        if any(part.nodes for part in parts):
            return [new for part in parts for new in part.nodes or [part.node]]
        del self.tensors[inner:]
        self._bounds.pop(inner, None)
        self._infinite.discard(inner)
        self._of_shapes.discard(inner)
        return []

    def _visit(self, patch: Patch, node: Node) -> None:
        lifted = self._lifted(node) if node.op in _SUSPECTS or node.op in _ARITHMETIC else None
        self._follow_numbers(node, lifted)
        if is_patched(node) or self._is_quantized(node):
            return
        if self._training:
            self._training.mend(patch)
        if node.op in _SUSPECTS:
            self._mend(patch, node, lifted)

    def _is_quantized(self, node: Node) -> bool:
        return node.quantization not in (Quantization.NONE, Quantization.WEIGHTS)

    def _is_literal(self, index: int) -> bool:
        """Any other constant is a weight, which a step or a user may change."""
        tensor = self.tensors[index]
        if not tensor.constant or tensor.packed or tensor.quantization or index in self._trained:
            return False
        return tensor.type != FLOAT32 or tensor.size == 1 or bool(LITERAL.search(tensor.name))

    def _has_infinity(self, index: int) -> bool:
        return index in self._infinite or (
            self._is_literal(index) and bool(np.isinf(self.tensors[index].array()).any())
        )

    def _follow_numbers(self, node: Node, lifted: _Lifted | None) -> None:
        if node.op in _READ_SHAPES:
            self._of_shapes.update(node.outputs)
            return
        if all(index in self._of_shapes or self._is_literal(index) for index in node.inputs):
            self._of_shapes.update(node.outputs)
        if node.op in _MAKE_INFINITY or any(map(self._has_infinity, node.inputs)):
            self._infinite.update(node.outputs)
        known = [self._bounds.get(index, Bounds()) for index in node.inputs]
        if lifted:
            bounds = bounds_of(ancestors([lifted.result]), lifted.bounds)[lifted.result]
        elif node.op in VIEWS and node.op != "Cast" and known:
            bounds = known[0]
        else:
            bounds = Bounds(nan=any(x.nan for x in known))
        self._bounds.update(dict.fromkeys(node.outputs, bounds))

    def _lifted(self, node: Node) -> _Lifted | None:
        """None where no rule covers the node, or where the rule needs shapes that only a run tells."""
        varying = [index for index in dict.fromkeys(node.inputs) if not self._is_literal(index)]
        sized = all(self._shapes[index] is not None for index in varying)
        scalars = all(self.tensors[index].size == 1 for index in node.inputs if index not in varying)
        is_elementwise = node.op in _ELEMENTWISE or node.op in _ARITHMETIC
        if not varying or not (sized or (is_elementwise and len(varying) == 1 and scalars)):
            return None
        if any(DTYPES.get(self._types[index]) not in (FLOAT, INT) for index in varying):
            return None
        values = {}
        for index in node.inputs:
            if index in varying:
                shape = self._shapes[index] if sized else _ANY_SHAPE
                values[index] = Value(shape or (), DTYPES[self._types[index]], Role.INPUT)
            else:
                array = self.tensors[index].array()
                values[index] = literal(array if sized else array.reshape(()))
        try:
            result = RULES[node.op](node, *(values[index] for index in node.inputs))
            assert isinstance(result, Value)
            result = activated(node, result)
        except (Unusual, ModelError, TypeError, ValueError, LookupError, ArithmeticError):
            return None
        bounds = {values[index]: self._bounds.get(index, Bounds()) for index in varying}
        if BACKWARD_NAME in node.name:  # As in our own files, only the forward pass has to keep a NaN.
            bounds = {x: known._replace(nan=False) for x, known in bounds.items()}
        return _Lifted({values[index]: index for index in varying}, bounds, result, sized)

    def _mend(self, patch: Patch, node: Node, lifted: _Lifted | None) -> None:
        is_real = bool(node.inputs) and self._types[node.inputs[0]] == FLOAT32
        if node.outputs[0] in self._of_shapes and not is_real:  # Sizes are small, and have to stay integers.
            return
        is_extreme = node.op == "ReduceFusion" and node.attrs["mode"] in (ReduceMode.MAX, ReduceMode.MIN)
        has_nan = lifted is not None and any(known.nan for known in lifted.bounds.values())
        has_eight_axes = lifted is not None and any(x.rank > 7 for x in lifted.inputs)  # Too many for a plain product.
        if (is_extreme or node.op in _POOLS) and not has_nan and not has_eight_axes:
            if is_real and (is_extreme or node.inputs[0] in self._infinite):
                _scale_around(patch, node)
        elif lifted and self._is_faulty(node, lifted, is_real=is_real):
            splice(patch, lifted.inputs, lifted.result, lifted.bounds, sized=lifted.sized)
        elif not lifted and is_real and node.op == "PowFusion" and self._stays_unsized(node):
            raise UnsupportedError(
                f"MindSpore Lite would compute the {node} wrongly, whose shapes only a run tells. "
                "Convert the model's source with mt.convert."
            )

    def _stays_unsized(self, node: Node) -> bool:
        """A model with open sizes is mended again once it has them. A power of a size has no sign to drop."""
        return not self._awaits_sizes and node.outputs[0] not in self._of_shapes

    def _is_faulty(self, node: Node, lifted: _Lifted, *, is_real: bool) -> bool:
        if node.op == "MatMulFusion" and (self._training or self.tensors[node.inputs[1]].constant):
            return False  # The bridge corrects the kernel in training, and it is right for a constant.
        is_tanh_gelu = node.attrs.get("activation_type") == Activation.GELU and node.attrs["approximate"]
        # The operators that these are read as need no workaround, but they are other kernels.
        if is_real and (is_tanh_gelu or node.op == "PowFusion" or node.op in _COMPARISONS):
            return True
        return needs_workarounds(lifted.bounds, lifted.result)


def _scale_around(patch: Patch, node: Node) -> None:
    """The workarounds for a maximum, a minimum and a pool, which need no shapes."""
    is_maximum = node.op == "ReduceFusion" and node.attrs["mode"] == ReduceMode.MAX
    factor, (x, *others), output = -0.5 if is_maximum else 0.5, node.inputs, node.outputs[0]
    scaled = patch.add("MulFusion", (x, patch.number(factor)), patch.tensor(x))
    attrs = node.attrs | {"mode": ReduceMode.MIN} if is_maximum else node.attrs
    result = patch.tensor(output)
    patch.keep(node, inputs=(scaled, *others), outputs=(result,), attrs=attrs)
    patch.add("MulFusion", (result, patch.number(1 / factor)), output)

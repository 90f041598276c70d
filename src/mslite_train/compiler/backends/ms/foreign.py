"""Adds this backend's workarounds to a .ms file from MindSpore, its converter or an earlier release.

Each node is *lifted*, that is, read back as the compiler's operators. If `workarounds.py` would rewrite those, they are
lowered again and replace the node. What can reach each tensor is tracked, so that a safe node is left alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.backends.ms.foreign_gradients import TrainingPatches
from mslite_train.compiler.backends.ms.patching import needs_workarounds, write_patch
from mslite_train.compiler.frontends.ms.inferred_manifest import LITERAL_NAME
from mslite_train.compiler.frontends.ms.rules import RULES, UnsupportedVariant, apply_activation
from mslite_train.compiler.ir import FLOAT, INT, Bounds, Role, Shape, Value, ancestors, bounds_of, literal
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, Activation, Quantization, ReduceMode
from mslite_train.formats.msfile.patches import Patch, apply_patches, is_patched
from mslite_train.formats.msfile.roles import BACKWARD_NAME, VIEWS, is_training_graph, updated_tensors
from mslite_train.formats.msfile.shapes import infer_shapes, stored_value_of

_COMPARISONS = {"Equal", "NotEqual", "Less", "LessEqual"}
_DIVISIONS = {"DivFusion", "RealDiv", "Mod"}
_POOLS = {"MaxPoolFusion", "AvgPoolFusion"}
# The operators whose kernels may need a workaround and treat each element alone.
_ELEMENTWISE = {
    "Activation", "Clip", "Cos", "ExpFusion", "Log", "Log1p", "Maximum", "Minimum", "PowFusion", "Round", "Rsqrt",
    "Sqrt", *_COMPARISONS, *_DIVISIONS,
}  # fmt: skip
_MAY_BE_FAULTY = {
    *_ELEMENTWISE, *_POOLS, "Conv2dTransposeFusion", "LogSoftmax", "MatMulFusion", "ReduceFusion", "Softmax",
}  # fmt: skip
# These need no workaround. They are lifted only to find the bounds of what reaches the others.
_ARITHMETIC = {"Abs", "AddFusion", "AddN", "BiasAdd", "MulFusion", "Neg", "Square", "SquaredDifference", "SubFusion"}
_MAKE_INFINITY = {"DivFusion", "ExpFusion", "Log", "Log1p", "PowFusion", "RealDiv", "Reciprocal", "Rsqrt"}
_READ_SHAPES = {"Rank", "Shape", "Size"}
_PLACEHOLDER_SHAPE = (2,)  # For an element-wise node whose shapes are not known.
_MAX_ARITHMETIC_RANK = 7  # The most axes that MulFusion takes.


def with_node_workarounds(graph: Graph, positions: Iterable[int]) -> Graph:
    """Return the graph with the workarounds that the nodes at `positions`, in rising order, need."""
    fixer = _NodeFixer(graph)
    patches = {}
    for position in positions:
        node = graph.nodes[position]
        try:
            nodes = fixer.replacement_for(node)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise ModelError(f"The model cannot be used: its {node} is not valid ({error}).") from None
        if nodes:
            patches[position] = nodes
    return apply_patches(graph, fixer.tensors, patches)


@dataclass(frozen=True)
class _Lifted:
    """A node as a small graph. For each input value, `inputs` has the file's tensor, and `bounds` its range."""

    inputs: dict[Value, int]
    bounds: dict[Value, Bounds]
    result: Value
    has_real_shapes: bool


class _NodeFixer:
    """Finds the replacement for each node. It must get the nodes in the file's order, and adds to `tensors`."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = list(graph.tensors)
        has_branches = len(graph.subgraphs) > 1
        values = [stored_value_of(tensor) for tensor in graph.tensors] if has_branches else infer_shapes(graph)
        self._types: dict[int, int] = {}
        self._shapes: dict[int, Shape | None] = {}
        for index, (tensor, value) in enumerate(zip(graph.tensors, values, strict=True)):
            self._types[index] = value.type or tensor.type
            # A loop's tensors may have other shapes in each turn.
            self._shapes[index] = None if has_branches and not tensor.is_constant else value.shape
        self._has_dynamic_inputs = not has_branches and any(-1 in graph.tensors[index].shape for index in graph.inputs)
        self._training = TrainingPatches(graph, self._shapes) if is_training_graph(graph) else None
        self._trained = updated_tensors(graph)
        self._bounds: dict[int, Bounds] = {}
        self._from_shapes: set[int] = set()  # The tensors that are computed from shapes and literals alone.
        # Training refuses an input that is infinite.
        self._may_be_infinite = set() if self._training else set(graph.inputs)

    def replacement_for(self, node: Node) -> list[Node]:
        """Return the nodes that replace `node`, or an empty list if it is right as it is."""
        fused = Activation.NONE if node.op.startswith("Activation") else node.attrs.get("activation_type")
        if fused and not self._is_quantized(node) and not is_patched(node):
            return self._replacement_with_activation(node, fused)
        patch = Patch(node, self.tensors)
        self._visit(patch, node)
        return patch.nodes

    def _replacement_with_activation(self, node: Node, activation_type: int) -> list[Node]:
        """Give a fused activation a node of its own, and undo that unless one of the two needs a workaround."""
        intermediate = Patch(node, self.tensors).tensor(node.outputs[0])
        self._types[intermediate] = self._types[node.outputs[0]]
        self._shapes[intermediate] = self._shapes[node.outputs[0]]
        layer = replace(node, outputs=(intermediate, *node.outputs[1:]), attrs=node.attrs | {"activation_type": 0})
        activation = Node(
            f"{node.name}/activation",
            "Activation",
            (intermediate,),
            node.outputs[:1],
            {"activation_type": activation_type},
        )
        parts = Patch(layer, self.tensors), Patch(activation, self.tensors)
        for part in parts:
            self._visit(part, part.node)
        if any(part.nodes for part in parts):
            return [new for part in parts for new in part.nodes or [part.node]]
        del self.tensors[intermediate:]
        self._bounds.pop(intermediate, None)
        self._may_be_infinite.discard(intermediate)
        self._from_shapes.discard(intermediate)
        return []

    def _visit(self, patch: Patch, node: Node) -> None:
        lifted = self._lift(node) if node.op in _MAY_BE_FAULTY or node.op in _ARITHMETIC else None
        self._track_values(node, lifted)
        if is_patched(node) or self._is_quantized(node):
            return
        if self._training:
            self._training.fix(patch)
        if node.op in _MAY_BE_FAULTY:
            self._fix(patch, node, lifted)

    def _is_quantized(self, node: Node) -> bool:
        return node.quantization not in (Quantization.NONE, Quantization.WEIGHTS)

    def _is_literal(self, index: int) -> bool:
        """Whether the tensor never changes. Any other constant is a weight, which a step or a user may set."""
        tensor = self.tensors[index]
        if not tensor.is_constant or tensor.is_packed or tensor.quantization or index in self._trained:
            return False
        return tensor.type != FLOAT32 or tensor.size == 1 or bool(LITERAL_NAME.search(tensor.name))

    def _has_infinity(self, index: int) -> bool:
        if index in self._may_be_infinite:
            return True
        return self._is_literal(index) and bool(np.isinf(self.tensors[index].array()).any())

    def _track_values(self, node: Node, lifted: _Lifted | None) -> None:
        """Record what is known of the node's outputs: their bounds, and whether they are sizes or may be infinite."""
        if node.op in _READ_SHAPES:
            self._from_shapes.update(node.outputs)
            return
        if all(index in self._from_shapes or self._is_literal(index) for index in node.inputs):
            self._from_shapes.update(node.outputs)
        if node.op in _MAKE_INFINITY or any(map(self._has_infinity, node.inputs)):
            self._may_be_infinite.update(node.outputs)
        input_bounds = [self._bounds.get(index, Bounds()) for index in node.inputs]
        if lifted:
            bounds = bounds_of(ancestors([lifted.result]), lifted.bounds)[lifted.result]
        elif node.op in VIEWS and node.op != "Cast" and input_bounds:
            bounds = input_bounds[0]
        else:
            bounds = Bounds(nan=any(x.nan for x in input_bounds))
        self._bounds.update(dict.fromkeys(node.outputs, bounds))

    def _lift(self, node: Node) -> _Lifted | None:
        """Read the node as the compiler's operators. Return None if no rule covers it, or its shapes are unknown.

        An element-wise node with one variable input can do without shapes.
        """
        variables = [index for index in dict.fromkeys(node.inputs) if not self._is_literal(index)]
        has_real_shapes = all(self._shapes[index] is not None for index in variables)
        literals_are_scalars = all(self.tensors[index].size == 1 for index in node.inputs if index not in variables)
        is_elementwise = node.op in _ELEMENTWISE or node.op in _ARITHMETIC
        if not variables or not (has_real_shapes or (is_elementwise and len(variables) == 1 and literals_are_scalars)):
            return None
        if any(DTYPES.get(self._types[index]) not in (FLOAT, INT) for index in variables):
            return None
        values = {}
        for index in node.inputs:
            if index in variables:
                shape = self._shapes[index] if has_real_shapes else _PLACEHOLDER_SHAPE
                values[index] = Value(shape or (), DTYPES[self._types[index]], Role.INPUT)
            else:
                array = self.tensors[index].array()
                values[index] = literal(array if has_real_shapes else array.reshape(()))
        try:
            result = RULES[node.op](node, *(values[index] for index in node.inputs))
            assert isinstance(result, Value)
            result = apply_activation(node, result)
        except (UnsupportedVariant, ModelError, TypeError, ValueError, LookupError, ArithmeticError):
            return None
        bounds = {values[index]: self._bounds.get(index, Bounds()) for index in variables}
        if BACKWARD_NAME in node.name:  # As in our own files, only the forward pass has to keep a NaN.
            bounds = {x: known._replace(nan=False) for x, known in bounds.items()}
        return _Lifted({values[index]: index for index in variables}, bounds, result, has_real_shapes)

    def _fix(self, patch: Patch, node: Node, lifted: _Lifted | None) -> None:
        """Fill the patch if the node's forward kernel would go wrong."""
        is_float = bool(node.inputs) and self._types[node.inputs[0]] == FLOAT32
        if node.outputs[0] in self._from_shapes and not is_float:  # Sizes are small, and have to stay integers.
            return
        is_max_or_min = node.op == "ReduceFusion" and node.attrs["mode"] in (ReduceMode.MAX, ReduceMode.MIN)
        has_nan = lifted is not None and any(known.nan for known in lifted.bounds.values())
        has_too_many_axes = lifted is not None and any(x.rank > _MAX_ARITHMETIC_RANK for x in lifted.inputs)
        if (is_max_or_min or node.op in _POOLS) and not has_nan and not has_too_many_axes:
            if is_float and (is_max_or_min or node.inputs[0] in self._may_be_infinite):
                _scale_around(patch, node)
        elif lifted and self._is_faulty(node, lifted, is_float=is_float):
            write_patch(patch, lifted.inputs, lifted.result, lifted.bounds, has_real_shapes=lifted.has_real_shapes)
        elif not lifted and is_float and node.op == "PowFusion" and self._never_gets_shapes(node):
            raise UnsupportedError(
                f"MindSpore Lite would compute the {node} wrongly, whose shapes only a run tells. "
                "Convert the model's source with mt.convert."
            )

    def _never_gets_shapes(self, node: Node) -> bool:
        """A model with dynamic inputs is fixed again once it has sizes. A power of a size has no sign to lose."""
        return not self._has_dynamic_inputs and node.outputs[0] not in self._from_shapes

    def _is_faulty(self, node: Node, lifted: _Lifted, *, is_float: bool) -> bool:
        if node.op == "MatMulFusion" and (self._training or self.tensors[node.inputs[1]].is_constant):
            return False  # The bridge corrects the kernel in training, and it is right for a constant.
        is_tanh_gelu = node.attrs.get("activation_type") == Activation.GELU and node.attrs["approximate"]
        # These kernels are faulty, but are lifted as other operators, which need no workaround.
        if is_float and (is_tanh_gelu or node.op == "PowFusion" or node.op in _COMPARISONS):
            return True
        return needs_workarounds(lifted.bounds, lifted.result)


def _scale_around(patch: Patch, node: Node) -> None:
    """Fix a maximum, a minimum or a pool without knowing shapes, by halving its input and doubling its result.

    The kernels turn infinity into the largest float, which doubling makes infinite again. The maximum's kernel never
    finds a negative result, so it becomes a minimum of the negated input.
    """
    is_maximum = node.op == "ReduceFusion" and node.attrs["mode"] == ReduceMode.MAX
    factor = -0.5 if is_maximum else 0.5
    x, *others = node.inputs
    output = node.outputs[0]
    scaled = patch.add("MulFusion", (x, patch.number(factor)), patch.tensor(x))
    attrs = node.attrs | {"mode": ReduceMode.MIN} if is_maximum else node.attrs
    result = patch.tensor(output)
    patch.add_copy(node, inputs=(scaled, *others), outputs=(result,), attrs=attrs)
    patch.add("MulFusion", (result, patch.number(1 / factor)), output)

"""Finds how a training file depends on the batch size and other dynamic sizes, so that it can take shorter batches.

The file is compared with the same file built for a few smaller sizes. The result is a list of *steps*, small NumPy
operations that compute each constant that varies. The manifest stores them, and `formats/msfile/sizes.py` runs them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mslite_train.compiler.backends.dynamic_sizes import merged_nodes
from mslite_train.compiler.backends.program import Labels, Node, Program, Tensor
from mslite_train.compiler.backends.size_formulas import Size, StaticSizeError, fit_formula, is_dynamic, sizes_of
from mslite_train.compiler.backends.size_nodes import Dialect, single_node
from mslite_train.compiler.ir import INT, Array
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES
from mslite_train.formats.msfile.roles import layer_of
from mslite_train.formats.msfile.sizes import STEPS, stored_step

_DIALECT = Dialect(dtype=INT, operations={step: single_node(step) for step in ("shape", *STEPS)}, is_training=True)
_LITERAL_PREFIX = "Default/data-"


class SizeVariants:
    """Collects one training file at several sizes. `file` has the largest, and `axes` names its dynamic input axes."""

    def __init__(self, file: msfile.Graph, axes: Mapping[str, Labels]) -> None:
        self._file = file
        self._axes = axes
        self._weights: dict[object, Array] = {}
        self._programs: list[Program] = []
        tensors = self._add_program(file)
        self._names = {x: stored.name for x, stored in zip(tensors, file.tensors, strict=True)}

    def add(self, file: msfile.Graph) -> None:
        """Add the same file for smaller sizes."""
        self._add_program(file)

    def _add_program(self, file: msfile.Graph) -> list[Tensor]:
        tensors = [Tensor(stored.shape, DTYPES[stored.type], data=self._data(stored)) for stored in file.tensors]
        nodes = []
        for node in file.nodes:
            inputs, outputs = ([tensors[index] for index in side] for side in (node.inputs, node.outputs))
            nodes.append(Node(node.op, inputs, outputs, node.attrs, layer_of(node.name)))
        self._programs.append(Program([tensors[index] for index in file.inputs], [], nodes))
        return tensors

    def _data(self, stored: msfile.Tensor) -> Array | None:
        if not stored.is_constant:
            return None
        if stored.name.startswith(_LITERAL_PREFIX):
            return stored.array()
        # All variants share each weight's array, so that its numbers are never compared.
        return self._weights.setdefault((stored.name, stored.shape), stored.array())

    def _input_formulas(self) -> dict[str, Any]:
        """Return for each axis of each input its size, as a coefficient, the names of its factors, and an offset."""
        sizes = {
            self._file.tensors[index].name: sizes_of([program.inputs[position].shape for program in self._programs])
            for position, index in enumerate(self._file.inputs)
        }
        label_of: dict[Size, str] = {}
        for name, labels in self._axes.items():
            label_of |= {sizes[name][axis]: label for axis, label in enumerate(labels) if label}

        def stored_formula(name: str, size: Size) -> Any:
            if not is_dynamic(size):
                return 0, [], size[0]
            formula = fit_formula(size, list(label_of))
            if not formula:
                raise StaticSizeError(f"the shape of {name!r} does not follow from those of the other inputs")
            return formula.coefficient, [label_of[factor] for factor in formula.factors], formula.offset

        return {name: [stored_formula(name, size) for size in sizes[name]] for name in sizes}

    def merged(self) -> tuple[msfile.Graph, dict[str, Any]]:
        """Return the file, in which each constant that varies is a tensor of its own, and the manifest's fields."""
        nodes = merged_nodes(self._programs, _DIALECT)
        step_list = _StepList(nodes, self._names)
        tensors = list(self._file.tensors)
        constants: dict[str, int] = {}  # The step that computes each constant that varies.
        copies = defaultdict[int, dict[Tensor, int]](dict)

        def rewire(index: int, merged: Tensor) -> int:
            """Return the index for a reader of the file's tensor `index`, which has become `merged`.

            Literals that are equal in the file may differ at other sizes, and then each gets a copy.
            """
            if merged not in copies[index]:
                new_index = index
                if copies[index]:
                    new_index = len(tensors)
                    tensors.append(tensors[index].with_name(f"{_LITERAL_PREFIX}{new_index}-sized"))
                copies[index][merged] = new_index
                if merged not in self._names:
                    constants[tensors[new_index].name] = step_list.index_of(merged)
            return copies[index][merged]

        model_nodes = [node for node in nodes if node.op not in _DIALECT.operations]
        pairs = zip(self._file.nodes, model_nodes, strict=True)
        rewired = [replace(old, inputs=tuple(map(rewire, old.inputs, new.inputs))) for old, new in pairs]
        fields = {"inputs": self._input_formulas(), "steps": step_list.steps, "constants": constants}
        return self._file.edited(tensors, rewired), fields


class _StepList:
    """Lists the steps in the manifest's form. `names` has the name of each of the file's own tensors."""

    def __init__(self, nodes: Sequence[Node], names: Mapping[Tensor, str]) -> None:
        self.steps: list[Any] = []
        self._producers = {node.outputs[0]: node for node in nodes}
        self._names = names
        self._indices: dict[Tensor, int] = {}

    def index_of(self, x: Tensor) -> int:
        """Return the index of the step that computes `x`. It is added if need be, after the steps that it reads."""
        if x not in self._indices:
            if x.data is not None:
                step = stored_step(x.data)
            elif (node := self._producers[x]).op == "shape":
                step = [node.op, x.dtype.name, self._names[node.inputs[0]]]
            else:
                step = [node.op, x.dtype.name, *map(self.index_of, node.inputs)]
            self._indices[x] = len(self.steps)
            self.steps.append(step)
        return self._indices[x]

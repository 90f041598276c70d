"""Finds how a training file depends on the sizes, from the same file for a few smaller ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mslite_train.compiler.backends.dynamic_sizes import Dialect, StaticSizeError, formulas, merged_nodes
from mslite_train.compiler.backends.program import Labels, Node, Program, Tensor
from mslite_train.compiler.ir import INT, Array
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES
from mslite_train.formats.msfile.roles import layer_of
from mslite_train.formats.msfile.sizes import STEPS, stored_step

_DIALECT = Dialect(
    INT,
    "",
    False,
    {kind: lambda y, *inputs, kind=kind: [Node(kind, inputs, [y])] for kind in ("shape", *STEPS)},
    trains=True,
)
_LITERAL = "Default/data-"


class Variants:
    """It starts with the file for the largest sizes."""

    def __init__(self, file: msfile.Graph, axes: Mapping[str, Labels]) -> None:
        self._file, self._axes, self._named = file, axes, dict[object, Array]()
        self._programs, self._places = list[Program](), dict[Tensor, int]()
        self.add(file)

    def _data(self, stored: msfile.Tensor) -> Array | None:
        """The trials share each weight's array, so that it is never compared."""
        if not stored.constant or stored.name.startswith(_LITERAL):
            return stored.array() if stored.constant else None
        return self._named.setdefault((stored.name, stored.shape), stored.array())

    def add(self, file: msfile.Graph) -> None:
        tensors = [Tensor(t.shape, DTYPES[t.type], data=self._data(t)) for t in file.tensors]
        self._places = self._places or {x: at for at, x in enumerate(tensors)}
        nodes = [
            Node(n.op, [tensors[at] for at in n.inputs], [tensors[at] for at in n.outputs], n.attrs, layer_of(n.name))
            for n in file.nodes
        ]
        self._programs.append(Program([tensors[at] for at in file.inputs], [], nodes))

    def _input_formulas(self) -> dict[str, Any]:
        names = [self._file.tensors[at].name for at in self._file.inputs]
        inputs = zip(*(program.inputs for program in self._programs), strict=True)
        sizes = {name: [*zip(*(x.shape for x in own), strict=True)] for name, own in zip(names, inputs, strict=True)}
        labels = {sizes[name][at]: label for name, own in self._axes.items() for at, label in enumerate(own) if label}

        def formula(name: str, size: tuple[int, ...]) -> Any:
            for factor, others, term in formulas(size, [*labels]) if len(set(size)) > 1 else [(0, (), size[0])]:
                return factor, [labels[other] for other in others], term
            raise StaticSizeError(f"the shape of {name!r} does not follow from those of the other inputs")

        return {name: [formula(name, size) for size in own] for name, own in sizes.items()}

    def merged(self) -> tuple[msfile.Graph, dict[str, Any]]:
        """The file, in which each constant that varies is a tensor of its own, and the fields of its sizes."""
        file, nodes = self._file, merged_nodes(self._programs, _DIALECT)
        own = [node for node in nodes if node.op not in _DIALECT.nodes]
        steps = _Steps(nodes, {x: file.tensors[at].name for x, at in self._places.items()})
        tensors, constants = list(file.tensors), dict[str, int]()
        uses = defaultdict[int, dict[Tensor, int]](dict)  # By constant, where each of its readers finds it now.

        def place(index: int, x: Tensor) -> int:
            if x not in uses[index]:
                uses[index][x] = at = len(tensors) if uses[index] else index
                tensors.extend([tensors[index].named(f"{_LITERAL}{at}-sized")] * (at != index))
                if x not in self._places:
                    constants[tensors[at].name] = steps.of(x)
            return uses[index][x]

        pairs = zip(file.nodes, own, strict=True)
        rewired = [replace(old, inputs=tuple(map(place, old.inputs, new.inputs))) for old, new in pairs]
        fields = {"inputs": self._input_formulas(), "steps": steps.found, "constants": constants}
        return file.edited(tensors, rewired), fields


class _Steps:
    def __init__(self, nodes: Sequence[Node], names: Mapping[Tensor, str]) -> None:
        self._makers, self._names = {node.outputs[0]: node for node in nodes}, names
        self.found, self._places = list[Any](), dict[Tensor, int]()

    def of(self, x: Tensor) -> int:
        if x not in self._places:
            if x.data is not None:
                step = stored_step(x.data)
            elif (node := self._makers[x]).op == "shape":
                step = [node.op, x.dtype.name, self._names[node.inputs[0]]]
            else:
                step = [node.op, x.dtype.name, *map(self.of, node.inputs)]
            self._places[x] = len(self.found)
            self.found.append(step)
        return self._places[x]

"""An inference graph as a Program of .ms nodes, and that as a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler.backends.dynamic_sizes import Dialect
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.backends.ms.int8 import with_int8_kernels, with_roundings
from mslite_train.compiler.backends.program import Node, Program, Sizes, Tensor, holding, unique_names
from mslite_train.compiler.frontends.ms.resizing import with_sizes_folded
from mslite_train.compiler.ir import INT, Graph, Role, Value
from mslite_train.formats import msfile
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import DTYPES, TYPE_CODES, PadMode
from mslite_train.formats.msfile.manifest import Manifest, stored_manifest


def _tensor(stored: msfile.Tensor, value: Value | None) -> Tensor:
    dtype, data = DTYPES.get(stored.type, np.dtype(np.uint8)), None
    if stored.constant or 0 in stored.shape:
        data = np.frombuffer(stored.data or b"", np.uint8) if stored.packed else stored.array()
    return Tensor(
        stored.shape, dtype, stored.name, data, value.quant_params if value else None, value, native=(stored, data)
    )


def _node(node: msfile.Node, tensors: list[Tensor]) -> Node:
    """Where the pads follow a rule, the runtime works them out."""
    attrs = node.attrs | {"quantization": node.quantization}
    if attrs.get("pad_mode") == PadMode.SAME:
        attrs |= {name: (0, 0, 0, 0) for name in ("pad", "pad_list") if name in attrs}
    inputs, outputs = ([tensors[at] for at in side] for side in (node.inputs, node.outputs))
    return Node(node.op, inputs, outputs, attrs, node.name)


def emit(graph: Graph, sizes: Sizes) -> Program:
    is_int8 = any(x.quant_params and x.depends_on_inputs for x in graph.values())
    graph = with_roundings(graph) if is_int8 else graph
    file, constants = lower(graph), graph.constants(Role.PARAMETER, Role.BUFFER)
    file = with_int8_kernels(file) if is_int8 else file
    tensors = [_tensor(stored, constants.get(stored.name)) for stored in file.tensors]
    inputs, outputs = ([tensors[at] for at in side] for side in (file.inputs, file.outputs))
    return Program(inputs, outputs, [_node(node, tensors) for node in file.nodes], stored_manifest(file))


def _plain(op: str, *more: Tensor, **attrs: Any) -> Callable[..., list[Node]]:
    return lambda y, *inputs: [Node(op, [*inputs, *more], [y], attrs)]


DIALECT = Dialect(
    INT,
    "Reshape",
    copies=True,
    nodes={
        "shape": _plain("Shape"),
        "gather": _plain("Gather", holding([0], INT)),
        "add": _plain("AddFusion"),
        "multiply": _plain("MulFusion"),
        "concat": _plain("Concat", axis=0),
        "tile": _plain("TileFusion"),
        "cumsum": _plain("CumSum", holding([0], INT)),
        "reshape": _plain("Reshape"),
        "cast": lambda y, x: [Node("Cast", [x, holding([TYPE_CODES[y.dtype]], INT)], [y])],
        "prefix": lambda y, x, sizes: [
            Node("SliceFusion", [x, holding([0] * len(x.shape), INT), sizes], [y], {"axes": (*range(len(x.shape)),)})
        ],
    },
)


def _stored(x: Tensor, name: str) -> msfile.Tensor:
    stored, data = x.native or (msfile.Tensor("", type=TYPE_CODES[x.dtype]), None)
    return replace(stored if x.data is None or x.data is data else stored.holding(x.data), name=name, shape=x.shape)


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    tensors = program.tensors()
    names = unique_names((x, x.name or f"Default/{'size' if x.data is None else 'data'}-0") for x in tensors)
    places = {x: at for at, x in enumerate(tensors)}

    def listed(side: Any) -> tuple[int, ...]:
        return tuple(places[x] for x in side)

    nodes = []
    for node in program.nodes:
        attrs, label = dict(node.attrs), node.name or names[node.outputs[0]]
        decodes = attrs.pop("quantization", 0)
        nodes.append(msfile.Node(label, node.op, listed(node.inputs), listed(node.outputs), attrs, decodes))
    stored = tuple(_stored(x, names[x]) for x in tensors)
    file = msfile.Graph(stored, tuple(nodes), listed(program.inputs), listed(program.outputs))
    ends = {y.name for y in program.outputs}
    manifest = replace(
        program.notes,
        classifiers={output: found for output, found in trained.classifiers.items() if output in ends},
        regressions=tuple(output for output in trained.regressions if output in ends),
        metadata=trained.metadata,
        dynamic_axes={x.name: x.labels for x in program.inputs if any(x.labels)},
    )
    file = manifest.attached_to(file)
    if manifest.dynamic_axes:
        file = edits.with_input_shapes(file, [x.shape for x in program.inputs])
        hints = {tensor.name: tensor.shape for tensor in with_sizes_folded(file).tensors}
        file = file.edited(t if t.constant else replace(t, shape=hints.get(t.name, t.shape)) for t in file.tensors)
    msfile.check(file)
    return [msfile.write(file)]

"""The .ms format as the target of an export: `emit` lowers an inference graph to a `Program`, and `write` stores it.

The round trip through a `Program` lets `runtime_sizes.py` compute dynamic sizes, with the operators of `DIALECT`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower_with_sizes
from mslite_train.compiler.backends.ms.int8 import with_fake_quantization, with_int8_kernels
from mslite_train.compiler.backends.program import Node, Program, Tensor, constant_tensor, unique_names
from mslite_train.compiler.backends.runtime_sizes import Dialect, single_node
from mslite_train.compiler.ir import INT, Graph, Role, Value
from mslite_train.compiler.passes.loops import recurrent_loop, with_loops_unrolled, with_recurrent_loops
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES, TYPE_CODES, PadMode
from mslite_train.formats.msfile.manifest import Manifest, read_manifest
from mslite_train.formats.pieces import Piece


def _to_program_tensor(stored: msfile.Tensor, value: Value | None) -> Tensor:
    """The result remembers `stored` and its data, so that `write` can reuse a constant that has not changed."""
    data = None
    if stored.is_constant or 0 in stored.shape:
        data = np.frombuffer(stored.data or b"", np.uint8) if stored.is_packed else stored.array()
    dtype = DTYPES.get(stored.type, np.dtype(np.uint8))
    quant_params = value.quant_params if value else None
    return Tensor(stored.shape, dtype, stored.name, data, quant_params, value, backend_data=(stored, data))


def _to_program_node(node: msfile.Node, tensors: list[Tensor]) -> Node:
    """Explicit pads are dropped under "same" padding: they depend on the sizes, and the runtime works them out."""
    attrs = node.attrs | {"quantization": node.quantization}
    if attrs.get("pad_mode") == PadMode.SAME:
        attrs |= {name: (0, 0, 0, 0) for name in ("pad", "pad_list") if name in attrs}
    inputs, outputs = ([tensors[index] for index in side] for side in (node.inputs, node.outputs))
    return Node(node.op, inputs, outputs, attrs, node.name)


def keeps(y: Value, quantize: object) -> bool:
    """A float export keeps its composites until it is lowered, so that its manifest lists them.

    A norm and a spectrogram always stay whole, so that they are computed in floats as in the other formats.
    """
    return not quantize or y.op in (ops.norm, ops.spectrogram)


def with_padded_loops(graph: Graph) -> Graph:
    """Make each recurrent layer a loop over its largest length, which `emit` unrolls.

    All steps then share their quantization parameters. A step's own would not suit the data of a shorter sequence.
    """
    return with_recurrent_loops(graph, functools.partial(ops.with_largest_length, recurrent_loop))


def emit(graph: Graph) -> Program:
    graph = with_loops_unrolled(graph)
    is_int8 = any(x.quant_params and x.depends_on_inputs for x in graph.values())
    if is_int8:
        graph = with_fake_quantization(graph)
    lowered = lower_with_sizes(graph, {}, computes_sizes=True)
    shapes = lowered.shapes
    file = lowered.file.edited(
        replace(x, shape=shapes[x.name]) if x.name in shapes else x for x in lowered.file.tensors
    )
    if is_int8:
        file = with_int8_kernels(file)
    constants = graph.constants(Role.PARAMETER, Role.BUFFER)
    tensors = []
    for stored in file.tensors:
        if size_constant := lowered.size_constants.get(stored.name):
            tensors.append(Tensor(stored.shape, DTYPES[stored.type], size_constant=size_constant))
        else:
            tensors.append(_to_program_tensor(stored, constants.get(stored.name)))
    inputs, outputs = ([tensors[index] for index in side] for side in (file.inputs, file.outputs))
    return Program(inputs, outputs, [_to_program_node(node, tensors) for node in file.nodes], read_manifest(file))


def _divide(y: Tensor, a: Tensor, b: Tensor) -> list[Node]:
    """DivFusion divides integers in float32. So it gets a multiple of `b`, and then what its result has left over."""
    nodes: list[Node] = []

    def node(op: str, *inputs: Tensor) -> Tensor:
        nodes.append(Node(op, inputs, [replace(y)]))
        return nodes[-1].outputs[0]

    multiple = node("SubFusion", a, node("Mod", a, b))
    estimate = node("DivFusion", multiple, b)
    correction = node("DivFusion", node("SubFusion", multiple, node("MulFusion", estimate, b)), b)
    return [*nodes, Node("AddFusion", [estimate, correction], [y])]


DIALECT = Dialect(
    dtype=INT,
    reshape_op="Reshape",
    zero_copies_size=True,
    operations={
        "shape": single_node("Shape"),
        "gather": single_node("Gather", constant_tensor([0], INT)),
        "add": single_node("AddFusion"),
        "subtract": single_node("SubFusion"),
        "multiply": single_node("MulFusion"),
        "divide": _divide,
        "remainder": single_node("Mod"),
        "min": single_node("Minimum"),
        "max": single_node("Maximum"),
        "concat": single_node("Concat", axis=0),
        "tile": single_node("TileFusion"),
        "cumsum": single_node("CumSum", constant_tensor([0], INT)),
        "reshape": single_node("Reshape"),
        "cast": lambda y, x: [Node("Cast", [x, constant_tensor([TYPE_CODES[y.dtype]], INT)], [y])],
        "squeeze": single_node("Squeeze", axis=(0,)),
        "check": single_node("Reshape"),
    },
)


def _to_file_tensor(x: Tensor, name: str) -> msfile.Tensor:
    stored, data = x.backend_data or (msfile.Tensor("", type=TYPE_CODES[x.dtype]), None)
    if x.data is not None and x.data is not data:
        stored = stored.with_value(x.data, lazily=True)
    return replace(stored, name=name, shape=x.shape)


def write(program: Program, trained: Manifest, name: str) -> list[Iterable[Piece]]:
    """Return the file's pieces. `trained` is the training model's manifest. This format has no use for `name`."""
    tensors = program.tensors()
    names = unique_names((x, x.name or f"Default/{'size' if x.data is None else 'data'}-0") for x in tensors)
    index_of = {x: index for index, x in enumerate(tensors)}

    def indices(side: Any) -> tuple[int, ...]:
        return tuple(index_of[x] for x in side)

    nodes = []
    for node in program.nodes:
        attrs = dict(node.attrs)
        quantization = attrs.pop("quantization", 0)
        label = node.name or names[node.outputs[0]]
        nodes.append(msfile.Node(label, node.op, indices(node.inputs), indices(node.outputs), attrs, quantization))
    stored = tuple(_to_file_tensor(x, names[x]) for x in tensors)
    file = msfile.Graph(stored, tuple(nodes), indices(program.inputs), indices(program.outputs))
    output_names = {y.name for y in program.outputs}
    manifest = replace(
        program.backend_data,
        classifiers={
            output: classifier for output, classifier in trained.classifiers.items() if output in output_names
        },
        regressions=tuple(output for output in trained.regressions if output in output_names),
        metadata=trained.metadata,
        ranges={**program.backend_data.ranges, **{x.name: (0, 255) for x in program.inputs if x.dtype == np.uint8}},
        dynamic_axes={x.name: x.labels for x in program.inputs if any(x.labels)},
    )
    file = manifest.attached_to(file)
    msfile.check(file)
    return [msfile.chunks_of(file)]

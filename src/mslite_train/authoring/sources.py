"""Reads a model of any supported format as an inference graph."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mslite_train.arguments import suggestion, whole_number
from mslite_train.authoring.converter import run_converter
from mslite_train.errors import InputError, InputTypeError, ModelError, UnsupportedError
from mslite_train.files import Bytes, PathLike, path_of
from mslite_train.msfile import Graph, check, read, write
from mslite_train.msfile.builder import pruned
from mslite_train.msfile.edits import with_input_shapes, with_unique_names
from mslite_train.msfile.schema import IDENTIFIER
from mslite_train.msfile.structure import Shape

InputShapes = Mapping[str, Sequence[int]]


def convert(source: PathLike | Bytes, *, input_shapes: InputShapes | None = None) -> bytes:
    """The bytes of a .ms inference model, from the path or the bytes of an ONNX, TFLite or MindIR file.

    An open batch size becomes 1, and `Model.predict` takes any number of rows all the same. Other open sizes must be
    given in `input_shapes`, by input name.
    """
    with explained(source, "converted"):
        graph = without_dropout(load_source(source, input_shapes, None))
        check(graph)
        return write(graph)


@contextlib.contextmanager
def explained(source: object, verb: str) -> Iterator[None]:
    """Makes a sentence of the clause in a ModelError."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(
            f"Expected the path or the bytes of an ONNX, TFLite, MindIR or .ms file, got {type(source).__name__}. "
            "Export a PyTorch module with torch.onnx.export first."
        )
    try:
        yield
    except ModelError as error:
        label = "The model" if isinstance(source, Bytes) else path_of(source)
        raise ModelError(f"{label} cannot be {verb}: {error}.") from None


def load_source(source: PathLike | Bytes, input_shapes: InputShapes | None, rows: int | None) -> Graph:
    """An open batch size becomes `rows`, or 1 for None. A fixed one stays."""
    path = None if isinstance(source, Bytes) else Path(path_of(source))
    data = bytes(source) if isinstance(source, Bytes) else Path(path_of(source)).read_bytes()
    given = _parse_shapes(input_shapes)
    kind = _kind(data)
    if kind == "onnx":
        if not importlib.util.find_spec("onnx"):
            raise UnsupportedError("Reading ONNX files needs the onnx package: pip install onnx.")
        from mslite_train.authoring.onnx_import import import_onnx

        return import_onnx(data, path and path.parent, lambda declared, n: _settled(declared, given, n), rows)
    graph = read(data) if kind == "ms" else run_converter(kind, data)
    check(graph)
    declared = {graph.tensors[index].name: graph.tensors[index].shape for index in graph.inputs}
    shapes = list(_settled(declared, given, rows or 1).values())
    return with_unique_names(graph if shapes == list(declared.values()) else with_input_shapes(graph, shapes))


def _kind(data: bytes) -> str:
    if kind := {IDENTIFIER: "ms", b"TFL3": "tflite"}.get(data[4:8]):
        return kind
    # Both are protocol buffers that begin with a version: a number in ONNX, and text in MindIR.
    if kind := {b"\x08": "onnx", b"\x0a": "mindir"}.get(data[:1]):
        return kind
    if data.startswith((b"PK\x03\x04", b"\x89HDF", b"\x80")):
        raise ModelError("it looks like a PyTorch or Keras checkpoint, so export the model as ONNX or TFLite first")
    raise ModelError(
        f"it is no ONNX, TFLite, MindIR or .ms file, but starts with {data[:24]!r}" if data else "it is empty"
    )


def _parse_shapes(given: object) -> dict[str, Shape]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(shape, Sequence) for shape in given.values()):
        raise InputTypeError(f"input_shapes must be a dict of shapes by input name, got {given!r}.")
    return {name: tuple(whole_number(f"A size of {name!r}", n, 1) for n in shape) for name, shape in given.items()}


def _settled(declared: dict[str, Shape], given: dict[str, Shape], rows: int) -> dict[str, Shape]:
    for name, shape in given.items():
        if name not in declared:
            raise InputError(f"input_shapes names {name!r}, which is no input. {suggestion(name, declared)}")
        if len(shape) != len(declared[name]):
            raise InputError(f"Input {name!r} has the shape {declared[name]}, and input_shapes gives {shape}.")
    rows = next((shape[0] for name, shape in given.items() if declared[name][:1] == (-1,)), rows)
    shapes = {name: (rows, *shape[1:]) if shape[:1] == (-1,) else shape for name, shape in declared.items()} | given
    for name, shape in shapes.items():
        if -1 in shape:
            raise InputError(
                f"Input {name!r} has the shape {declared[name]}, with an open size besides the batch. "
                f"Pass input_shapes={{{name!r}: (...)}} with every size."
            )
    return shapes


def without_dropout(graph: Graph) -> Graph:
    """Inference sessions have no kernel for it."""
    if not any(node.op == "Dropout" for node in graph.nodes):
        return graph
    bypass: dict[int, int] = {}
    nodes, tensors = [], list(graph.tensors)
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(bypass.get(index, index) for index in node.inputs)))
        if node.op == "Dropout":
            bypass[node.outputs[0]] = nodes[-1].inputs[0]
    for index in set(graph.outputs) & bypass.keys():
        tensors[bypass[index]] = replace(tensors[bypass[index]], name=tensors[index].name)
    return pruned(replace(graph.edited(tensors, nodes), outputs=tuple(bypass.get(i, i) for i in graph.outputs)))

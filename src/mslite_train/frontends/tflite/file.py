"""The tensors and operators of a .tflite file, with quantized and half-precision numbers as float32."""

from __future__ import annotations

import contextlib
import json
import math
from dataclasses import dataclass

import numpy as np

from mslite_train.flatbuffer import Reader, Table, layout
from mslite_train.ir import FLOAT, Array, DType, Shape, need
from mslite_train.msfile.manifest import LEGEND_KEY, Legend, Quantized, legend_from
from mslite_train.tflite_schema import INT4, OPERATORS, OPTIONS, SCHEMA, TYPES

_DTYPES, _NAMES = {code: dtype for dtype, code in TYPES.items()}, list(OPERATORS)


@dataclass(eq=False)
class Tensor:
    """`signature` has -1 for an open size. `dtype` is None for a type that holds no plain numbers."""

    name: str
    shape: Shape
    signature: Shape
    dtype: DType | None
    data: Array | None
    quantized: Quantized | None
    is_variable: bool
    scales: int = 0  # How many it has.


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Table

    @property
    def name(self) -> str:
        """A converter lists the nodes that it has fused, the last one first or last."""
        return self.outputs[0].name.partition(";")[0] if self.outputs else ""

    def __str__(self) -> str:
        return f"{self.kind} operator {self.name!r}"


@dataclass
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass
class File:
    subgraphs: list[Subgraph]
    is_quantized: bool
    is_own: bool
    legend: Legend


def _numbers(table: Table, raw: memoryview, shape: Shape) -> Array:
    name, count = table["name"], math.prod(shape)
    need(table["sparsity"] is None, f"its tensor {name!r} is sparse. Convert the model without that optimization")
    if table["type"] == INT4:
        halves = np.frombuffer(raw, np.int8)
        return np.stack([(halves << 4) >> 4, halves >> 4], 1).ravel()[:count].reshape(shape)
    fits = len(raw) == count * (dtype := _DTYPES[table["type"]]).itemsize
    need(fits, f"it is damaged: its tensor {name!r} has {len(raw)} bytes for the shape {shape}")
    return (
        np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
        if dtype.kind == "b"
        else np.frombuffer(raw, dtype).reshape(shape)
    )


def _tensor(table: Table, raw: memoryview | None) -> Tensor:
    shape, grid, name = table["shape"] or (), table["quantization"] or {}, table["name"] or ""
    dtype = np.dtype(np.int8) if table["type"] == INT4 else _DTYPES.get(table["type"])
    need(min(shape, default=0) >= 0 and "\0" not in name, f"it is damaged: its tensor {name!r} has the shape {shape}")
    data, quantized = _numbers(table, raw, shape) if raw and dtype else None, None
    if dtype and dtype.kind in "iu" and (scales := grid.get("scales")):
        need(all(0 <= scale < math.inf for scale in scales), f"it is damaged: its tensor {name!r} has a bad scale")
        zeros = grid["zeros"] or (0,)
        quantized, dtype = Quantized(dtype.name, scales[0], zeros[0]), FLOAT
        if data is not None:
            along = [-1 if axis == grid["axis"] or data.ndim == 1 else 1 for axis in range(data.ndim)]
            data = np.asarray((data - np.reshape(zeros, along)) * np.reshape(scales, along)).reshape(shape)
    if dtype and dtype.kind == "f":
        dtype, data = FLOAT, None if data is None else data.astype(FLOAT)
    signature = table["signature"] if len(table["signature"] or ()) == len(shape) else None
    return Tensor(
        name, shape, signature or shape, dtype, data, quantized, table["variable"], len(grid.get("scales") or ())
    )


def _operator(table: Table, codes: list[str], tensors: list[Tensor]) -> Operator:
    kind, inputs = codes[table["code"]], [None if at == -1 else tensors[at] for at in table["inputs"] or ()]
    number, fields = OPTIONS.get(kind, (0, ""))
    given = table["options"] if table["options_kind"] == number else None
    options = given or {field.name: field.default for field in layout(fields)}
    return Operator(kind, inputs, [tensors[at] for at in table["outputs"] or ()], options)


def _subgraph(table: Table, codes: list[str], buffers: list[memoryview | None]) -> Subgraph:
    stored = [buffers[tensor["buffer"]] if tensor["buffer"] else None for tensor in table["tensors"]]
    distinct = sum(len(raw or b"") for raw in buffers)
    need(sum(len(raw or b"") for raw in stored) <= 64 * distinct + 2**24, "it is damaged: its tensors overlap")
    tensors, operators = list(map(_tensor, table["tensors"], stored)), []
    for operator in (_operator(entry, codes, tensors) for entry in table["operators"] or ()):
        if operator.kind == "DEQUANTIZE" and (source := operator.inputs[0]) and source.data is not None:
            operator.outputs[0].data, operator.outputs[0].name = source.data, source.name
        else:
            operators.append(operator)
    return Subgraph(
        [tensors[at] for at in table["inputs"] or ()], [tensors[at] for at in table["outputs"] or ()], operators
    )


def _code(table: Table) -> str:
    number = max(table["short_number"], table["number"])
    kind = _NAMES[number] if 0 <= number < len(_NAMES) else f"number {number}"
    return f"custom {table['custom']}" if kind == "CUSTOM" else kind


def read(data: bytes) -> File:
    """Raises ModelError with a clause. A damaged index raises LookupError, TypeError or ValueError."""
    view = memoryview(data)
    model = Reader(view, SCHEMA).root("Model")
    buffers = [view[b["offset"] :][: b["size"]] if b["offset"] > 1 else b["data"] for b in model["buffers"] or ()]
    codes, legend = list(map(_code, model["codes"] or ())), Legend()
    with np.errstate(all="ignore"):
        subgraphs = [_subgraph(table, codes, buffers) for table in model["subgraphs"]]
    for entry in (entry for entry in model["metadata"] or () if entry["name"] == LEGEND_KEY):
        with contextlib.suppress(RecursionError):
            legend = legend_from(json.loads(bytes(buffers[entry["buffer"]])))
    types = (t for table in model["subgraphs"] for t in table["tensors"])
    narrow = any(t["type"] != 0 and (t["type"] == 1 or (t["quantization"] or {}).get("scales")) for t in types)
    return File(subgraphs, narrow, model["description"] == "mslite-train", legend)

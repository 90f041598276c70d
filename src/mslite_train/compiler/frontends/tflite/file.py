"""The subgraphs and operators of a .tflite file, each with its constants as its kernel in LiteRT reads them."""

from __future__ import annotations

import contextlib
import json
import math
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.frontends.tflite.tensors import Tensor, has_scales, stored_numbers, tensor_of
from mslite_train.compiler.ir import FLOAT, require
from mslite_train.formats.flatbuffer import Reader, Table, layout
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata, metadata_from
from mslite_train.formats.tflite_schema import OPERATORS, OPTIONS, SCHEMA
from mslite_train.limits import MAX_FILE_BYTES

BIASES = {"FULLY_CONNECTED": 2, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "CONV_3D": 2, "TRANSPOSE_CONV": 3}
# With quantized weights and a float result, these are hybrid kernels.
_HYBRID = (*BIASES, "BATCH_MATMUL", "EMBEDDING_LOOKUP", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_NAMES = list(OPERATORS)


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Table
    padding_row: int | None = None  # Of the embedding that it reads.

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
    metadata: Metadata


def _operator(table: Table, codes: list[str], tensors: list[Tensor]) -> Operator:
    kind, inputs = codes[table["code"]], [None if at == -1 else tensors[at] for at in table["inputs"] or ()]
    number, fields = OPTIONS.get(kind, (0, ""))
    given = table["options"] if table["options_kind"] == number else None
    options = given or {field.name: field.default for field in layout(fields)}
    return Operator(kind, inputs, [tensors[at] for at in table["outputs"] or ()], options)


def _tensors(table: Table, codes: list[str], buffers: list[memoryview | None]) -> list[Tensor]:
    entries = list(table["tensors"])
    raws = [buffers[entry["buffer"]] if entry["buffer"] else None for entry in entries]
    distinct = sum(len(raw or b"") for raw in buffers)
    require(sum(len(raw or b"") for raw in raws) <= 64 * distinct + 2**24, "it is damaged: its tensors overlap")
    stored = list(map(stored_numbers, entries, raws))
    for operator in table["operators"] or ():
        if codes[operator["code"]] == "DENSIFY":
            (source,), (result,) = operator["inputs"], operator["outputs"]
            require(stored[source] is not None, "it is damaged: a DENSIFY operator reads no constant")
            # The layer that reads the result goes by that tensor's scales.
            scaled = entries[result if has_scales(entries[result]) else source]
            stored[result], entries[result] = stored[source], entries[source] | {"quantization": scaled["quantization"]}
    return [tensor_of(entry, numbers, stored) for entry, numbers in zip(entries, stored, strict=True)]


def _as_hybrid(operator: Operator, signed: dict[Tensor, Tensor]) -> None:
    """Hybrid kernels read weights as signed and symmetric. Early converters labelled those weights as unsigned."""
    for at, x in enumerate(operator.inputs):
        if not (x and x.data is not None) or (at == 0 and operator.kind != "BATCH_MATMUL"):  # Indices, or a shape.
            continue
        require(x.dtype == FLOAT, f"at its {operator}, the integer weights {x.name!r} have no scale")
        if not x.integers:
            continue
        require(
            not x.integers.zeros.any(),
            f"at its {operator}, the weights {x.name!r} have a zero point, which LiteRT only takes with integers. "
            "Convert the model again",
        )
        if x.integers.values.dtype == np.uint8 and x not in signed:
            signed[x] = x.read_as(replace(x.integers, values=x.integers.values.view(np.int8)))
        operator.inputs[at] = signed.get(x, x)


def _scale_bias(layer: Operator) -> None:
    """An integer kernel adds the bias to its sums as it is stored, so the bias has their scale whatever it states."""
    at = BIASES[layer.kind]
    x, weights = layer.inputs[2 if layer.kind == "TRANSPOSE_CONV" else 0], layer.inputs[1]
    bias = layer.inputs[at] if len(layer.inputs) > at else None
    if not (x and x.quantized and weights and weights.integers and bias and bias.integers):
        return
    scaled = bias.read_as(replace(bias.integers, scales=x.quantized.scale * weights.integers.scales.ravel()))
    if not np.allclose(np.asarray(scaled.data), np.asarray(bias.data), rtol=1e-3, atol=0):
        layer.inputs[at] = scaled


def _subgraph(table: Table, codes: list[str], buffers: list[memoryview | None]) -> Subgraph:
    tensors, operators, signed = _tensors(table, codes, buffers), [], dict[Tensor, Tensor]()
    for operator in (_operator(entry, codes, tensors) for entry in table["operators"] or ()):
        if operator.kind == "DEQUANTIZE" and (source := operator.inputs[0]) and source.data is not None:
            operator.outputs[0].data, operator.outputs[0].name = source.data, source.name
        elif operator.kind != "DENSIFY":
            operators.append(operator)
        if operator.kind in _HYBRID and operator.outputs[0].dtype == FLOAT and not operator.outputs[0].quantized:
            _as_hybrid(operator, signed)
        elif operator.kind in BIASES:
            _scale_bias(operator)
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
    codes, metadata = list(map(_code, model["codes"] or ())), Metadata()
    entries = [entry for table in model["subgraphs"] for entry in table["tensors"]]
    size = sum(4 * math.prod(entry["shape"] or ()) for entry in entries if entry["sparsity"] is not None)
    require(size <= MAX_FILE_BYTES, f"its sparse weights unpack to {size} bytes, and the limit is {MAX_FILE_BYTES}")
    with np.errstate(all="ignore"):
        subgraphs = [_subgraph(table, codes, buffers) for table in model["subgraphs"]]
    for entry in (entry for entry in model["metadata"] or () if entry["name"] == METADATA_KEY):
        with contextlib.suppress(RecursionError):
            metadata = metadata_from(json.loads(bytes(buffers[entry["buffer"]])))
    narrow = any(entry["type"] == 1 or (entry["type"] != 0 and has_scales(entry)) for entry in entries)
    return File(subgraphs, narrow, model["description"] == "mslite-train", metadata)

"""The tensors of a .tflite file, with sparse, quantized and half-precision numbers as dense float32 ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.frontends.tflite.sparsity import stored_places
from mslite_train.compiler.ir import FLOAT, Array, DType, Shape, require
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.msfile.manifest import Quantized
from mslite_train.formats.tflite_schema import BLOCKWISE, PACKED_TYPES, TYPES

_DTYPES = {code: dtype for dtype, code in TYPES.items()} | {code: dtype for code, (dtype, _) in PACKED_TYPES.items()}


@dataclass(frozen=True)
class Integers:
    """A quantized constant as it is stored. The scales and zero points broadcast to its values."""

    values: Array
    scales: Array
    zeros: Array

    def real(self) -> Array:
        return np.asarray((self.values - self.zeros) * self.scales, FLOAT).reshape(self.values.shape)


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
    integers: Integers | None = None

    @property
    def scales(self) -> int:
        """How many it has."""
        return self.integers.scales.size if self.integers else int(self.quantized is not None)

    def read_as(self, integers: Integers) -> Tensor:
        return replace(self, data=integers.real(), integers=integers)


def stored_numbers(table: Table, raw: memoryview | None) -> Array | None:
    """A constant's numbers in the type that the file has them in, or None for any other tensor."""
    name, shape = table["name"] or "", table["shape"] or ()
    require(
        min(shape, default=0) >= 0 and "\0" not in name, f"it is damaged: its tensor {name!r} has the shape {shape}"
    )
    require(not table["external_buffer"], f"its tensor {name!r} is in another file, which is not supported")
    if table["type"] not in _DTYPES:
        return None
    if table["sparsity"] is None:
        return _flat(table, raw, math.prod(shape)).reshape(shape) if raw else None
    places = stored_places(name, shape, table["sparsity"])
    values = _flat(table, raw or memoryview(b""), len(places))
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    return dense.reshape(shape)


def _flat(table: Table, raw: memoryview, count: int) -> Array:
    dtype = _DTYPES[table["type"]]
    damaged = f"it is damaged: its tensor {table['name']!r} has {len(raw)} bytes for {count} numbers"
    if table["type"] in PACKED_TYPES:
        bits = PACKED_TYPES[table["type"]][1]
        require(8 * len(raw) >= count * bits, damaged)
        # The first number has the lowest bits. Shifting it to the top and back extends its sign.
        shifts = np.arange(8 - bits, -1, -bits).astype(dtype)
        return np.ravel((np.frombuffer(raw, dtype)[:, None] << shifts) >> (8 - bits))[:count]
    require(len(raw) == count * dtype.itemsize, damaged)
    return np.frombuffer(raw, np.uint8).astype(bool) if dtype.kind == "b" else np.frombuffer(raw, dtype)


def tensor_of(table: Table, stored: Array | None, others: Sequence[Array | None]) -> Tensor:
    """`others` has the stored numbers of the subgraph's tensors, among which are the scales of blocks."""
    name, shape, dtype = table["name"] or "", table["shape"] or (), _DTYPES.get(table["type"])
    signature = table["signature"] if len(table["signature"] or ()) == len(shape) else None
    tensor = Tensor(name, shape, signature or shape, dtype, stored, None, table["variable"])
    if dtype and dtype.kind == "f":
        return replace(tensor, dtype=FLOAT, data=None if stored is None else stored.astype(FLOAT))
    if not (dtype and dtype.kind in "iu" and has_scales(table)):
        return tensor
    quantization = table["quantization"]
    if quantization["details_kind"]:
        scales, zeros = _by_block(name, quantization, stored, others)
    else:
        scales, zeros = _by_axis(name, quantization, shape)
    require(np.isfinite(scales).all(), f"it is damaged: its tensor {name!r} has a bad scale")
    tensor = replace(tensor, dtype=FLOAT, quantized=Quantized(dtype.name, float(scales.flat[0]), int(zeros.flat[0])))
    if stored is not None:
        return tensor.read_as(Integers(stored, scales, zeros))
    is_plain = scales.size == 1 and table["type"] not in PACKED_TYPES
    require(is_plain, f"its activation {name!r} has several scales or fewer than 8 bits, which only weights may have")
    return tensor


def has_scales(table: Table) -> bool:
    quantization = table["quantization"]
    return bool(quantization and (quantization["scales"] or quantization["details_kind"]))


def _by_axis(name: str, quantization: Table, shape: Shape) -> tuple[Array, Array]:
    scales, zeros = np.array(quantization["scales"]), np.array(quantization["zeros"] or (0,))
    require(scales.min() >= 0, f"it is damaged: its tensor {name!r} has a bad scale")
    # Early converters gave a bias the axis of its filters.
    axis = 0 if len(shape) == 1 else quantization["axis"]
    fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    require(
        fits and zeros.size in (1, scales.size),
        f"it is damaged: its tensor {name!r} of shape {shape} has {scales.size} scales and {zeros.size} zero points",
    )
    along = [-1 if at == axis else 1 for at in range(len(shape))]
    return scales.reshape(along), zeros.reshape(along)


def _by_block(
    name: str, quantization: Table, stored: Array | None, others: Sequence[Array | None]
) -> tuple[Array, Array]:
    advice = "Use the float32 or int8 file"
    is_blockwise = quantization["details_kind"] == BLOCKWISE and quantization["details"]
    require(
        is_blockwise, f"its tensor {name!r} has a custom or multi-axis quantization, which is not supported. {advice}"
    )
    details = quantization["details"]
    size = details["block_size"]
    require(
        stored is not None and stored.ndim == 2 and size > 0 and (details["block_shape"] or (1, size)) == (1, size),
        f"its tensor {name!r} has blocks that are not parts of a constant matrix's rows. {advice}",
    )
    assert stored is not None
    scales = others[details["scales"]]
    fits = scales is not None and scales.dtype.kind == "f" and scales.size * size == stored.size > 0
    require(fits and not stored.shape[1] % size, f"it is damaged: its tensor {name!r} lacks a scale for each block")
    assert scales is not None
    # LiteRT's kernels take blocks to be symmetric, whatever the file says.
    zeros = np.zeros(()) if details["zeros"] < 0 else others[details["zeros"]]
    require(zeros is not None and not zeros.any(), f"the blocks of its tensor {name!r} have zero points. {advice}")
    return scales.astype(FLOAT).reshape(len(stored), -1).repeat(size, 1), np.zeros((), FLOAT)

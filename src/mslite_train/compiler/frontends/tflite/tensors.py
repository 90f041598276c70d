"""Reads the tensors of a .tflite file. Sparse, quantized and half-precision ones become dense float32 ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.frontends.tflite.sparsity import dense_indices
from mslite_train.compiler.ir import FLOAT, Array, DType, Shape, require
from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.msfile.manifest import InputQuantization
from mslite_train.formats.tflite_schema import BLOCKWISE, PACKED_TYPES, TYPES

# A packed type has several numbers in a byte, and is unpacked to a whole byte for each.
_DTYPES = {code: dtype for dtype, code in TYPES.items()} | {code: dtype for code, (dtype, _) in PACKED_TYPES.items()}
_ADVICE = "Use the float32 or int8 file"


@dataclass(frozen=True)
class QuantizedData:
    """A quantized constant as it is stored. The scales and zero points broadcast to its values."""

    values: Array
    scales: Array
    zero_points: Array
    bits: int  # Those of a packed type are fewer than its array has.

    def dequantize(self) -> Array:
        return np.asarray((self.values - self.zero_points) * self.scales, FLOAT).reshape(self.values.shape)


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    shape_signature: Shape  # The same, with -1 for a dynamic dimension.
    dtype: DType | None  # It is float32 for a quantized tensor, and None for a type that holds no plain numbers.
    data: Array | None  # Only a constant has it.
    quantized: InputQuantization | None = (
        None  # The stored type of a quantized tensor, with its first scale and zero point.
    )
    is_variable: bool = False
    integers: QuantizedData | None = None  # What the data of a quantized constant was computed from.
    dequantized_integers: QuantizedData | None = None  # Those behind a constant that a DEQUANTIZE operator gives.

    @property
    def scale_count(self) -> int:
        if self.integers:
            return self.integers.scales.size
        return 1 if self.quantized else 0

    def with_integers(self, integers: QuantizedData) -> Tensor:
        """Return a copy whose data is what those integers stand for."""
        return replace(self, data=integers.dequantize(), integers=integers)


def read_stored_data(table: Table, buffer: memoryview | None) -> Array | None:
    """Return a constant's numbers as a dense array of the type that the file has, or None for any other tensor."""
    name = table["name"] or ""
    shape = table["shape"] or ()
    is_valid = min(shape, default=0) >= 0 and "\0" not in name
    require(is_valid, f"it is damaged: its tensor {name!r} has the shape {shape}")
    require(not table["external_buffer"], f"its tensor {name!r} is in another file, which is not supported")
    if table["type"] not in _DTYPES:
        return None
    if table["sparsity"] is None:
        return _decode_buffer(table, buffer, math.prod(shape)).reshape(shape) if buffer else None
    indices = dense_indices(name, shape, table["sparsity"])
    values = _decode_buffer(table, buffer or memoryview(b""), len(indices))
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[indices] = values
    return dense.reshape(shape)


def _decode_buffer(table: Table, buffer: memoryview, count: int) -> Array:
    dtype = _DTYPES[table["type"]]
    damaged = f"it is damaged: its tensor {table['name']!r} has {len(buffer)} bytes for {count} numbers"
    if table["type"] in PACKED_TYPES:
        _, bits = PACKED_TYPES[table["type"]]
        require(8 * len(buffer) >= count * bits, damaged)
        # The first number has the lowest bits. Shifting it to the top and back extends its sign.
        shifts = np.arange(8 - bits, -1, -bits).astype(dtype)
        return np.ravel((np.frombuffer(buffer, dtype)[:, None] << shifts) >> (8 - bits))[:count]
    require(len(buffer) == count * dtype.itemsize, damaged)
    return np.frombuffer(buffer, np.uint8).astype(bool) if dtype.kind == "b" else np.frombuffer(buffer, dtype)


def read_tensor(table: Table, stored: Array | None, all_stored: Sequence[Array | None]) -> Tensor:
    """`stored` is what `read_stored_data` gave for this tensor, and `all_stored` for each one of the subgraph.

    Blockwise quantization keeps its scales in another tensor.
    """
    name = table["name"] or ""
    shape = table["shape"] or ()
    dtype = _DTYPES.get(table["type"])
    signature = table["signature"] or ()
    if len(signature) != len(shape):
        signature = shape
    tensor = Tensor(name, shape, signature, dtype, stored, is_variable=table["variable"])
    if dtype and dtype.kind == "f":
        return replace(tensor, dtype=FLOAT, data=None if stored is None else stored.astype(FLOAT))
    if not (dtype and dtype.kind in "iu" and has_scales(table)):
        return tensor

    quantization = table["quantization"]
    if quantization["details_kind"]:
        scales, zero_points = _blockwise_params(name, quantization, stored, all_stored)
    else:
        scales, zero_points = _per_axis_params(name, quantization, shape)
    require(np.isfinite(scales).all(), f"it is damaged: its tensor {name!r} has a bad scale")
    first_params = InputQuantization(dtype.name, float(scales.flat[0]), int(zero_points.flat[0]))
    tensor = replace(tensor, dtype=FLOAT, quantized=first_params)
    if stored is not None:
        _, bits = PACKED_TYPES.get(table["type"], (dtype, 8 * dtype.itemsize))
        return tensor.with_integers(QuantizedData(stored, scales, zero_points, bits))
    is_plain = scales.size == 1 and table["type"] not in PACKED_TYPES
    require(is_plain, f"its activation {name!r} has several scales or fewer than 8 bits, which only weights may have")
    return tensor


def has_scales(table: Table) -> bool:
    quantization = table["quantization"]
    return bool(quantization and (quantization["scales"] or quantization["details_kind"]))


def _per_axis_params(name: str, quantization: Table, shape: Shape) -> tuple[Array, Array]:
    """Return the scales and zero points, of the whole tensor or along one axis, so that they broadcast to `shape`."""
    scales = np.array(quantization["scales"])
    zero_points = np.array(quantization["zeros"] or (0,))
    require(scales.min() >= 0, f"it is damaged: its tensor {name!r} has a bad scale")
    # Early converters gave a bias the axis of its filters.
    axis = 0 if len(shape) == 1 else quantization["axis"]
    scales_fit = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    require(
        scales_fit and zero_points.size in (1, scales.size),
        f"it is damaged: its tensor {name!r} of shape {shape} has {scales.size} scales "
        f"and {zero_points.size} zero points",
    )
    params_shape = [-1 if other == axis else 1 for other in range(len(shape))]
    return scales.reshape(params_shape), zero_points.reshape(params_shape)


def _blockwise_params(
    name: str, quantization: Table, stored: Array | None, all_stored: Sequence[Array | None]
) -> tuple[Array, Array]:
    """Return a scale for each entry of a matrix whose rows are quantized in blocks, and a zero point of 0."""
    details = quantization["details"]
    require(
        quantization["details_kind"] == BLOCKWISE and details,
        f"its tensor {name!r} has a custom or multi-axis quantization, which is not supported. {_ADVICE}",
    )
    block_size = details["block_size"]
    block_shape = details["block_shape"] or (1, block_size)
    if stored is None or stored.ndim != 2 or block_size <= 0 or block_shape != (1, block_size):
        raise ModelError(f"its tensor {name!r} has blocks that are not parts of a constant matrix's rows. {_ADVICE}")
    scales = all_stored[details["scales"]]
    has_whole_blocks = stored.size > 0 and stored.shape[1] % block_size == 0
    if scales is None or scales.dtype.kind != "f" or scales.size * block_size != stored.size or not has_whole_blocks:
        raise ModelError(f"it is damaged: its tensor {name!r} lacks a scale for each block")
    # LiteRT's kernels take blocks to be symmetric, whatever the file says.
    zero_points = np.zeros(()) if details["zeros"] < 0 else all_stored[details["zeros"]]
    is_symmetric = zero_points is not None and not zero_points.any()
    require(is_symmetric, f"the blocks of its tensor {name!r} have zero points. {_ADVICE}")
    return scales.astype(FLOAT).reshape(len(stored), -1).repeat(block_size, 1), np.zeros((), FLOAT)

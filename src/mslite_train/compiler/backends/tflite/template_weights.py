"""Encodes a trained weight in the type that a TFLite source stored it in.

A quantized weight keeps the source's scales while its values fit them, so one that has not trained keeps its integers.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mslite_train.compiler.frontends.tflite.tensors import has_scales
from mslite_train.compiler.ir import FLOAT, INT, Array, require
from mslite_train.compiler.passes.quantized_weights import round_keeping_sums
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.pieces import Piece, chunks_of, piece_of
from mslite_train.formats.tflite_schema import PACKED_TYPES, TYPES
from mslite_train.system import lazy

_DTYPES = {code: dtype for dtype, code in TYPES.items()}
_MAX_QUANTIZED_BIAS = 2**30  # A layer sums in int32, where its products need room too.
_SMALLEST_SCALE = 1e-9
_EXACT_TO_STEPS = 0.01  # This is well above float32's error in a dequantized weight.


@dataclass(frozen=True)
class Encoded:
    """A constant as a file stores it. `numbers` has a whole byte for each value of a packed type."""

    numbers: Array
    type: int
    quantization: Table | None = None

    def _params(self) -> tuple[object, ...]:
        quantization = self.quantization or {}
        return self.type, self.numbers.shape, quantization.get("scales") or None, quantization.get("zeros") or None

    def equals(self, other: Encoded) -> bool:
        return self._params() == other._params() and self.numbers.tobytes() == other.numbers.tobytes()

    def digest(self) -> bytes:
        return repr(self._params()).encode() + self.digest_of_bytes

    @functools.cached_property
    def digest_of_bytes(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in chunks_of([self.to_piece()]):
            digest.update(chunk)
        return digest.digest()

    def to_piece(self) -> Piece:
        if self.type not in PACKED_TYPES:
            return piece_of(self.numbers)
        _, bits = PACKED_TYPES[self.type]
        flat = self.numbers.ravel().astype(np.uint8) & (2**bits - 1)
        groups = np.pad(flat, (0, -flat.size % (8 // bits))).reshape(-1, 8 // bits)
        return bytes(np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), axis=1))


def encode(
    name: str,
    floats: Array,
    tensor: Table,
    *,
    may_rescale: bool,
    is_hybrid: bool,
    is_fresh: bool,
    least_scales: Array | None,
    keeps_sums: bool,
) -> Encoded:
    """Return `floats` in the type of `tensor`.

    `is_hybrid` says that a float kernel reads the integers, which it takes for signed ones. `least_scales` has a lower
    bound for the scale of each output channel. `keeps_sums` rounds so that each output channel keeps the sum of its
    weights, since a small change that they all share would otherwise be lost.
    """
    if tensor["type"] == TYPES[np.dtype(np.float16)]:
        with np.errstate(over="ignore"):
            halves = floats.astype(np.float16)
        if np.array_equal(halves, floats):
            return Encoded(halves, tensor["type"], tensor["quantization"])
        # A trained weight becomes float32. Float16 would round a fine-tuning away, and kernels read floats anyway.
        return Encoded(floats.astype(FLOAT, copy=False), TYPES[FLOAT])
    if tensor["type"] == TYPES[FLOAT]:
        return Encoded(floats.astype(FLOAT, copy=False), tensor["type"], tensor["quantization"])
    require(has_scales(tensor), f"its weight {name!r} is stored in integers without a scale")
    quantization = tensor["quantization"]
    if quantization["details_kind"]:  # Only float kernels take scales for blocks, and they take floats too.
        return Encoded(floats.astype(FLOAT, copy=False), TYPES[FLOAT])

    dtype, bits = PACKED_TYPES.get(tensor["type"]) or (_DTYPES[tensor["type"]], 8 * _DTYPES[tensor["type"]].itemsize)
    if is_hybrid and dtype == np.uint8:
        dtype = np.dtype(np.int8)
    low, high = (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    is_per_channel = len(quantization["scales"]) > 1
    axis = quantization["axis"] if is_per_channel and floats.ndim > 1 else 0
    # The scales depend only on the least and the greatest number of each channel.
    channels = np.stack(lazy.extremes(floats, axis if is_per_channel else None), -1).reshape(-1, 2).astype(float)
    is_symmetric = low < 0 and not any(quantization["zeros"] or ())
    scales, zeros = _covering_params(channels, low, high, is_symmetric=is_symmetric)
    if not is_fresh:
        old_scales = np.array(quantization["scales"])
        old_zeros = np.broadcast_to(quantization["zeros"] or 0, old_scales.shape)
        fits = _fits(channels, old_scales, old_zeros, low, high, is_symmetric=is_symmetric) | (not may_rescale)
        scales, zeros = np.where(fits, old_scales, scales), np.where(fits, old_zeros, zeros)
    if least_scales is not None:
        scales = np.maximum(scales, least_scales if is_per_channel else least_scales.max()).astype(FLOAT)

    def round_units(units: Array, unit_scales: Array, unit_zeros: Array) -> Array:
        steps = _steps(units, unit_scales)
        if keeps_sums:
            exact = units / np.maximum(unit_scales, np.finfo(FLOAT).tiny)
            steps = np.maximum(round_keeping_sums(exact), np.minimum(steps, -high) if is_symmetric else -np.inf)
        return np.asarray((steps + unit_zeros).clip(low, high).astype(dtype))

    rounded = np.concatenate([round_units(*block) for block in _blocks_of_units(floats, axis, scales, zeros)])
    integers = np.moveaxis(rounded.reshape(np.moveaxis(floats, axis, 0).shape), 0, axis) if floats.ndim else rounded
    params = {"scales": tuple(scales.tolist()), "zeros": tuple(zeros.tolist()), "axis": axis, "details_kind": 0}
    return Encoded(integers.reshape(floats.shape), tensor["type"], params)


def _blocks_of_units(floats: Array, axis: int, *parameters: Array) -> Iterator[list[Array]]:
    """Yield some entries along `axis` at a time as rows of float64, and a column of each of their `parameters`."""
    units = np.moveaxis(floats if floats.ndim else floats[None], axis, 0)
    columns = [np.broadcast_to(parameter, len(units))[:, None] for parameter in parameters]
    start = 0
    for block in lazy.blocks(units):
        rows = slice(start, start + len(block))
        yield [block.reshape(len(block), -1).astype(float), *(column[rows] for column in columns)]
        start = rows.stop


def is_exact(floats: Array, tensor: Table) -> bool:
    """Whether `encode` rounds nothing. Weights with scales for blocks become float32."""
    if _DTYPES.get(tensor["type"], INT).kind == "f" or not has_scales(tensor) or tensor["quantization"]["details_kind"]:
        return True
    scales = np.array(tensor["quantization"]["scales"])
    axis = tensor["quantization"]["axis"] if len(scales) > 1 and floats.ndim > 1 else 0
    if len(scales) > 1 and len(scales) != floats.shape[axis]:
        return False
    return all(
        (np.abs(_steps(units, steps) * steps - units) <= _EXACT_TO_STEPS * steps).all()
        for units, steps in _blocks_of_units(floats, axis, scales)
    )


def _steps(floats: Array, scales: Array) -> Array:
    """Return the nearest number of steps. A converter may give a channel of zeros the scale 0."""
    return np.asarray(np.rint(floats / np.where(scales > 0, scales, _SMALLEST_SCALE)))


def _covering_params(channels: Array, low: int, high: int, *, is_symmetric: bool) -> tuple[Array, Array]:
    """Return the scale and the zero point that just cover each row."""
    least, greatest = channels.min(1, initial=0), channels.max(1, initial=0)
    steps = np.maximum(greatest, -least) / high if is_symmetric else (greatest - least) / (high - low)
    scales = np.maximum(steps, _SMALLEST_SCALE).astype(FLOAT)
    zeros = np.zeros_like(scales) if is_symmetric else np.rint(low - least / scales).clip(low, high)
    return scales, zeros.astype(int)


def _fits(channels: Array, scales: Array, zeros: Array, low: int, high: int, *, is_symmetric: bool) -> Array:
    """Return for each row whether its values round to integers from `low` to `high`.

    Int8 kernels count on symmetric weights not to be -128. So only a weight that was so in the source may be.
    """
    least, greatest = channels.min(1), channels.max(1)
    lowest, highest = _steps(least, scales) + zeros, _steps(greatest, scales) + zeros
    fits = (low <= lowest) & (highest <= high)
    if is_symmetric:
        fits &= (low < lowest) | (least.astype(FLOAT) == (low * scales).astype(FLOAT))
    return np.asarray(fits & ((scales > 0) | ~channels.any(1)))


def _has_wide_sums(data: Table) -> bool:
    return bool(data["type"] == TYPES[np.dtype(np.int16)])


def least_weight_scales(bias: Array, data: Table) -> Array | None:
    """Return the least scale of each channel's weights at which its bias fits, given the layer's input `data`."""
    if _has_wide_sums(data):
        return None
    return np.asarray(np.abs(bias.ravel().astype(float)) / (data["quantization"]["scales"][0] * _MAX_QUANTIZED_BIAS))


def encode_bias(floats: Array, tensor: Table | None, data: Table, weight_params: Table) -> Encoded:
    """Return a bias in the scale of the sums that it is added to. `tensor` is None if the source had no bias."""
    default_type = TYPES[np.dtype(np.int64 if _has_wide_sums(data) else np.int32)]
    type_code = tensor["type"] if tensor else default_type
    scales = np.array(weight_params["scales"]) * data["quantization"]["scales"][0]
    integers = _steps(floats.ravel().astype(float), scales)
    limits = np.iinfo(_DTYPES[type_code])
    require(np.abs(integers).max(initial=0) <= limits.max, f"a bias has grown past what {limits.dtype} holds")
    params = {"scales": tuple(scales.astype(FLOAT).tolist()), "zeros": (0,) * len(scales), "details_kind": 0}
    return Encoded(integers.astype(limits.dtype).reshape(floats.shape), type_code, params)

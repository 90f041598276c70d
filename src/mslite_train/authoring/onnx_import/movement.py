"""Operators that rearrange data, or read its shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.authoring.onnx_import.values import Call, Delegate, Placed, Rule, Term, place, shared_order
from mslite_train.authoring.parameters import DETACHED
from mslite_train.msfile.builder import Builder


def _reshape(call: Call) -> Term:
    b, x = call.b, call.terms[0]
    sizes = [size or x.shape[axis] for axis, size in enumerate(call.numbers(1, "shape"))]
    rest = math.prod(x.shape) // -math.prod(sizes)
    shape = tuple(rest if size == -1 else size for size in sizes)
    return x if shape == x.shape else Placed.plain(b, b.reshape(_in_reading_order(b, call.x), shape), x.dtype)


def _in_reading_order(b: Builder, x: Placed) -> int:
    """The tensor with its elements in ONNX's order. Images of one pixel or one channel have that either way."""
    return x.index if x.order == (0, 2, 3, 1) and 1 in (x.shape[1], math.prod(x.shape[2:])) else place(b, x)


def _flatten(call: Call) -> Term:
    b, x, axis = call.b, call.x, call.attrs.get("axis", 1)
    if axis == 1 and len(x.shape) > 1:
        return Placed.plain(b, b.emit("Flatten", _in_reading_order(b, x)), x.dtype)
    return Placed.plain(b, b.reshape(place(b, x), (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))), x.dtype)


def _squeezed(b: Builder, x: Placed, axes: list[int]) -> Placed:
    left = [axis for axis in x.order if axis not in axes]
    return Placed.of(b, b.squeeze(x.index, map(x.order.index, axes)), map(sorted(left).index, left), x.dtype)


def _squeeze(call: Call) -> Term:
    shape = call.x.shape
    axes = [range(len(shape))[axis] for axis in call.numbers(1, "axes")]
    return _squeezed(call.b, call.x, axes or [axis for axis, size in enumerate(shape) if size == 1])


def _unsqueeze(call: Call) -> Term:
    b, x, listed = call.b, call.x, call.numbers(1, "axes")
    every = range(len(x.shape) + len(listed))
    new = {every[axis] for axis in listed}
    kept = [axis for axis in every if axis not in new]
    old = (kept[axis] for axis in x.order)
    return Placed.of(b, b.unsqueeze(x.index, new), [axis if axis in new else next(old) for axis in every], x.dtype)


def _transpose(call: Call) -> Term:
    x = call.x
    order = list(call.attrs.get("perm", reversed(range(len(x.shape)))))
    return Placed.of(call.b, x.index, map(order.index, x.order), x.dtype)


def _concat(call: Call) -> Term:
    parts = [term for term in call.terms if math.prod(term.shape)]
    b, order = call.b, shared_order(parts)
    joined = b.concat([place(b, part, order) for part in parts], order.index(call.axis(1)))
    return Placed.of(b, joined, order, parts[0].dtype)


def _taken(call: Call, x: Placed, axis: int, places: Iterable[int]) -> Placed:
    """The slices of x at those places along an axis."""
    b, listed, along = call.b, list(places), x.order.index(axis)
    if listed == list(range(listed[0], listed[0] + len(listed))):
        return call.like(x, b.narrow(x.index, along, listed[0], len(listed)))
    return call.like(x, b.gather(x.index, b.integers(listed), along))


def _parts(call: Call, sizes: list[int]) -> list[Placed]:
    x, axis, ends = call.x, call.axis(0), accumulate(sizes)
    return [_taken(call, x, axis, range(x.shape[axis])[end - n : end]) for end, n in zip(ends, sizes, strict=True)]


def _split(call: Call) -> list[Term]:
    count = len(call.node.output)
    return [*_parts(call, call.numbers(1, "split") or [math.ceil(call.x.shape[call.axis(0)] / count)] * count)]


@dataclass(frozen=True)
class _Sequence(Placed):
    """A tensor, and the parts that it was cut into."""

    parts: tuple[Placed, ...]


def _split_to_sequence(call: Call) -> Term:
    given, axis, sizes = call.optional(1), call.axis(0), call.numbers(1, default=[1])
    parts = _parts(
        call, sizes if given is not None and given.shape else sizes * math.ceil(call.x.shape[axis] / sizes[0])
    )
    if given is None and not call.attrs.get("keepdims", 1):
        parts = [_squeezed(call.b, part, [axis]) for part in parts]
    return _Sequence(**vars(call.x), parts=tuple(parts))


def _sequence_at(call: Call) -> Term:
    if not isinstance(sequence := call.x, _Sequence):
        raise Delegate
    return sequence.parts[int(call.numbers(1)[0])]


def _slice(call: Call) -> Term:
    x, starts, stops = call.x, call.numbers(1, "starts"), call.numbers(2, "ends")
    axes, steps = call.numbers(3, "axes", range(len(starts))), call.numbers(4, default=[1] * len(starts))
    for axis, *part in zip(axes, starts, stops, steps, strict=True):
        axis = range(len(x.shape))[axis]
        if not (places := range(x.shape[axis])[slice(*part)]):
            return np.empty([0 if at == axis else size for at, size in enumerate(x.shape)], x.dtype)
        x = _taken(call, x, axis, places)
    return x


def _gather(call: Call) -> Term:
    b, (table, indices), axis = call.b, call.terms, call.axis(0)
    if isinstance(indices, np.ndarray):
        indices = np.asarray(np.arange(table.shape[axis])[indices])
        if indices.ndim < 2:
            part = _taken(call, call.x, axis, indices.ravel().tolist())
            return part if indices.ndim else _squeezed(b, part, [axis])
    return Placed.plain(b, b.gather(place(b, table), place(b, indices), axis), table.dtype)


def _gather_nd(call: Call) -> Term:
    b, (table, indices) = call.b, call.terms
    if not isinstance(indices, np.ndarray) or call.attrs.get("batch_dims"):
        raise Delegate
    indexed, rest = table.shape[: indices.shape[-1]], table.shape[indices.shape[-1] :]
    rows = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), indexed, "wrap"))
    flat = b.reshape(place(b, table), (math.prod(indexed), *rest))
    return Placed.plain(b, b.gather(flat, place(b, rows), 0), table.dtype)


def _pad(call: Call) -> Term:
    x, listed, mode = call.x, call.numbers(1, "pads"), call.attrs.get("mode", "constant")
    every, pads = range(len(x.shape)), [(0, 0)] * len(x.shape)
    for axis, before, after in zip(call.numbers(3, default=every), listed, listed[len(listed) // 2 :], strict=False):
        axis = every[axis]
        places = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        pads[axis] = max(before, 0), max(after, 0)
        x = _taken(call, x, axis, (places if mode == "constant" else np.pad(places, pads[axis], mode)).tolist())
    if mode != "constant":
        return x
    (value,) = call.numbers(2, "value") or [0.0]
    return call.like(x, call.b.pad(x.index, [pads[axis] for axis in x.order], float(value)))


def _expand(call: Call) -> Term:
    b, x = call.b, call.x
    shape = np.broadcast_shapes(x.shape, call.numbers(1))
    if len(shape) > len(x.shape):
        x = Placed.plain(b, b.unsqueeze(place(b, x), range(len(shape) - len(x.shape))), x.dtype)
    return call.like(x, b.tile(x.index, [shape[axis] // x.shape[axis] for axis in x.order]))


def _tile(call: Call) -> Term:
    repeats = call.numbers(1)
    return call.like(call.x, call.b.tile(call.x.index, [repeats[axis] for axis in call.x.order]))


# Where in the input a resize reads, from the output's places, the scale and the input's size.
_SOURCES: dict[str, Callable[[NDArray[Any], float, int], NDArray[Any]]] = {
    "asymmetric": lambda at, scale, size: at / scale,
    "half_pixel": lambda at, scale, size: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, size: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "align_corners": lambda at, scale, size: at * (size - 1) / max(len(at) - 1, 1),
}


def _resize(call: Call) -> Term:
    """As look-ups along each axis, which have a gradient."""
    b, x, attrs, sizes = call.b, call.x, call.attrs, call.numbers(3)
    scales = np.divide(sizes, x.shape) if len(sizes) == len(x.shape) else np.array(call.numbers(2))
    source = _SOURCES.get(attrs.get("coordinate_transformation_mode", "half_pixel"))
    linear = attrs.get("mode") == "linear" and not attrs.get("antialias")
    nearest = attrs.get("mode", "nearest") == "nearest" and attrs.get("nearest_mode") == "floor"
    plain = "axes" not in attrs and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (source and plain and (linear or nearest)) or len(scales) != len(x.shape):
        raise Delegate
    for axis, (size, scale) in enumerate(zip(x.shape, scales, strict=True)):
        places = source(np.arange(sizes[axis] if sizes else int(size * scale)), scale, size).clip(0, size - 1)
        below = (places + 1e-9).astype(int)
        share, y = (places - below).astype(np.float32), _taken(call, x, axis, below.tolist())
        if linear and share.any():
            above = _taken(call, x, axis, np.minimum(below + 1, size - 1).tolist())
            weights = place(b, share.reshape(-1, *[1] * (len(x.shape) - axis - 1)), x.order)
            y = call.like(x, b.add(y.index, b.mul(b.sub(above.index, y.index), weights)))
        x = y
    return x


def _depth_to_space(call: Call) -> Term:
    b, (rows, depth, height, width), n = call.b, call.x.shape, call.attrs["blocksize"]
    x, channels = place(b, call.x, (0, 2, 3, 1)), np.arange(depth)
    if call.attrs.get("mode") == "CRD":
        x = b.gather(x, b.integers(channels.reshape(-1, n * n).T.flat), 3)
    x = b.transpose(b.reshape(x, (rows, height, width, n, depth // n)), (0, 1, 3, 2, 4))
    return Placed.of(b, b.reshape(x, (rows, height * n, width * n, depth // n**2)), (0, 2, 3, 1), call.x.dtype)


def _identity(call: Call) -> Term:
    if not call.node.name.endswith(DETACHED):
        return call.terms[0]
    b, x = call.b, call.x
    shape = b.shape(x.index)
    return call.like(x, b.reshape(b.emit("Reshape", x.index, b.integers(shape or (1,))), shape))


def _shape(call: Call) -> Term:
    return np.array(call.terms[0].shape[call.attrs.get("start") : call.attrs.get("end")], np.int64)


RULES: dict[str, Rule] = {
    "Identity": _identity,
    "Shape": _shape,
    "Size": lambda call: np.array(math.prod(call.terms[0].shape), np.int64),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": _tile,
    "Resize": _resize,
    "DepthToSpace": _depth_to_space,
}

"""How a training graph changes with the sizes of its open axes. docs/reference/formats.md has the format.

Its nodes stay the same. Only its inputs' shapes change, and some constants: lists of sizes, masks, one over a count.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Manifest, compress_field, decompress_field
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer_node, value_of
from mslite_train.formats.msfile.structure import Graph, Shape

Array: TypeAlias = NDArray[Any]
VERSION = 1
_REMEMBERED = 4096


def _prefix(table: Array, sizes: Array) -> Array:
    if not (sizes.min() > 0 and (sizes <= table.shape).all()):
        raise ValueError(sizes)
    return table[tuple(map(slice, sizes))]


STEPS: dict[str, Callable[..., Any]] = {
    "gather": np.take,
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.divide,
    "concat": lambda *parts: np.concatenate(parts),
    "tile": np.tile,
    "cumsum": np.cumsum,
    "reshape": np.reshape,
    "cast": lambda x: x,
    "prefix": _prefix,
}


def packed(**fields: Any) -> str:
    return compress_field(json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode())


def stored_step(array: Array) -> list[Any]:
    return ["stored", array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()]


@dataclass(frozen=True)
class Sized:
    """One choice of sizes. `shapes` has those of the inputs and the outputs, and of each constant that varies."""

    key: tuple[int, ...]
    shapes: Mapping[str, Shape]


class Sizes:
    """`axes` has the name of each open axis, by input and position, and `largest` its size in the file.

    `closed` says why they cannot change after all. Raises ModelError with a clause.
    """

    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        whole = {tensor.name: tensor for tensor in graph.tensors}
        self._graph = edits.without_values(graph, {name for name, tensor in whole.items() if tensor.type != INT32})
        self._tensors, self._known = {t.name: t for t in self._graph.tensors}, dict[tuple[int, ...], Sized]()
        try:
            found = json.loads(decompress_field(manifest.sizes))
            if (version := found["version"]) > VERSION:
                raise ModelError(f"its sizes have the newer version {version}. Upgrade mslite-train")
            self.axes = {
                name: {at: str(label) for at, label in enumerate(labels) if label}
                for name, labels in found["axes"].items()
            }
            self.largest = {n: self._tensors[x].shape[at] for x, axes in self.axes.items() for at, n in axes.items()}
            self.closed, self.unit = str(found.get("closed", "")), max(int(found.get("unit", 1)), 1)
            self.least = {label: int(found.get("least", {}).get(label, 1)) for label in self.largest}
            self._inputs, self._steps = dict(found.get("inputs", {})), list(found.get("steps", ()))
            self._roots = {name: int(step) for name, step in found.get("constants", {}).items()}
            self.originals = {name: whole[name].array().copy() for name in self._roots}
            self._stored = {at: _unpacked(*step[1:]) for at, step in enumerate(self._steps) if step[0] == "stored"}
            read = (step[2] for step in self._steps if step[0] == "shape")
            self._kept = {*read, *manifest.predictions, *self._roots, *(graph.tensors[at].name for at in graph.inputs)}
        except DAMAGE_ERRORS as error:
            raise (
                error if isinstance(error, ModelError) else ModelError("the sizes in its manifest are damaged")
            ) from None
        self._most = 2 * max((array.size for array in (*self.originals.values(), *self._stored.values())), default=0)
        self.full = Sized(tuple(self.largest.values()), {name: t.shape for name, t in self._tensors.items()})

    def _computed(self, at: int, shape_of: Callable[[str], Shape], done: dict[int, Array]) -> Array:
        if at not in done:
            kind, dtype, *inputs = self._steps[at]
            if kind == "shape":
                result = np.array(shape_of(inputs[0]))
            else:
                arrays = [self._computed(other, shape_of, done) for other in inputs]
                size = arrays[0].size * math.prod(arrays[1].tolist()) if kind == "tile" else 0
                if max(size, np.broadcast(*arrays).size if kind in ("add", "multiply", "divide") else 0) > self._most:
                    raise ValueError(size)
                result = STEPS[kind](*arrays)
            done[at] = np.asarray(result, _dtype(dtype))
        return done[at]

    def _constant(self, name: str, shape_of: Callable[[str], Shape], done: dict[int, Array]) -> Array:
        array, original = self._computed(self._roots[name], shape_of, done), self.originals[name]
        if not 0 < array.size <= original.size:
            raise ValueError(array.shape)
        return (array if original.ndim else array.reshape(())).astype(original.dtype, copy=False)

    def at(self, sizes: Mapping[str, int]) -> Sized:
        """Every node is checked for them."""
        if (key := tuple(sizes[label] for label in self.largest)) == self.full.key:
            return self.full
        if key not in self._known:
            try:
                sized = Sized(key, self._inferred(sizes))
            except DAMAGE_ERRORS as error:
                raise error if isinstance(error, ModelError) else ModelError("its constants do not fit them") from None
            has_convolutions = any(node.op == "Conv2DFusion" for node in self._graph.nodes)
            if has_convolutions and edits.with_safe_padding(graph := self.applied(self._graph, sized)) is not graph:
                raise ModelError("the input of a convolution would be narrower than its padding")
            self._known = {key: sized, **self._known} if len(self._known) < _REMEMBERED else {key: sized}
        return self._known[key]

    def _inferred(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        graph, done = self._graph, dict(self._stored)
        values, places = [*map(value_of, graph.tensors)], {t.name: at for at, t in enumerate(graph.tensors)}
        waiting = {places[name]: name for name in self._roots}

        def shape_of(name: str) -> Shape:
            if (shape := values[places[name]].shape) is None:
                raise ModelError(f"the shape of {name!r} depends on the data")
            return shape

        for name, formulas in self._inputs.items():
            shape = tuple(int(factor * math.prod(map(sizes.__getitem__, of)) + term) for factor, of, term in formulas)
            if not all(0 < size <= most for size, most in zip(shape, self._tensors[name].shape, strict=True)):
                raise ModelError(f"{name!r} would have the shape {shape}")
            values[places[name]] = replace(values[places[name]], shape=shape)
        for node in graph.nodes:
            for index in waiting.keys() & node.inputs if waiting else ():
                array = self._constant(waiting.pop(index), shape_of, done)
                values[index] = replace(values[index], shape=array.shape, data=array)
            found = infer_node(node, [values[index] for index in node.inputs])
            if not found or any(0 in (value.shape or ()) for value in found):
                raise ModelError(f"its {node} would have an empty result, or one of an unknown shape")
            for at, index in enumerate(node.outputs):
                values[index] = found[at] if at < len(found) else Value(None, None)
        return {name: shape_of(name) for name in self._kept}

    def constants(self, sized: Sized) -> dict[str, Array]:
        if sized is self.full:
            return self.originals
        done = dict(self._stored)
        return {name: self._constant(name, sized.shapes.__getitem__, done) for name in self._roots}

    def with_constants(self, graph: Graph, sized: Sized) -> Graph:
        arrays = self.constants(sized)
        return graph.edited(t.holding(arrays[t.name]) if t.name in arrays else t for t in graph.tensors)

    def applied(self, graph: Graph, sized: Sized) -> Graph:
        """For the graph, or a variant of it that has all inputs as the file does."""
        shapes = [sized.shapes[graph.tensors[at].name] for at in graph.inputs]
        return edits.with_input_shapes(self.with_constants(graph, sized), shapes)


def _dtype(name: str) -> np.dtype[Any]:
    if name not in ("float32", "int32", "bool"):
        raise TypeError(name)
    return np.dtype(name)


def _unpacked(dtype: str, shape: Shape, data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), _dtype(dtype)).reshape(shape)

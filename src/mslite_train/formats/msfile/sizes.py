"""Resizes a training graph along its dynamic dimensions, such as a sequence length, from a record in its manifest.

The file is built for the largest sizes. At smaller ones its nodes stay the same. Only its inputs' shapes change, and
some constants: lists of sizes, masks, or one over a count. The record has a formula for each input's shape and a small
program that computes those constants. docs/reference/formats.md describes it.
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
from mslite_train.formats.msfile.shapes import infer_node, stored_value_of
from mslite_train.formats.msfile.structure import Graph, Shape, Tensor

Array: TypeAlias = NDArray[Any]
VERSION = 1
_MAX_CACHED_SIZES = 4096


def _prefix(array: Array, sizes: Array) -> Array:
    """Return the first `sizes[axis]` entries along each axis."""
    if not (sizes.min() > 0 and (sizes <= array.shape).all()):
        raise ValueError(sizes)
    return array[tuple(slice(size) for size in sizes)]


# A step of the program is [kind, dtype, *arguments]. For the kinds in this table, the arguments are the numbers of
# earlier steps. There are two more kinds: "stored" holds an array, and "shape" gives the shape of a named tensor.
STEPS: dict[str, Callable[..., Any]] = {
    "gather": np.take,
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.divide,
    "concat": lambda *parts: np.concatenate(parts),
    "tile": np.tile,
    "cumsum": np.cumsum,
    "reshape": np.reshape,
    "cast": lambda x: x,  # Every result is cast to its step's dtype.
    "prefix": _prefix,
}


def encode_sizes(**fields: Any) -> str:
    """Return the text of `Manifest.sizes` for a record with these fields."""
    return compress_field(json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode())


def stored_step(array: Array) -> list[Any]:
    """Return a step whose result is that array."""
    return ["stored", array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()]


def _decode_stored_step(dtype: str, shape: Shape, data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), _checked_dtype(dtype)).reshape(shape)


def _checked_dtype(name: str) -> np.dtype[Any]:
    if name not in ("float32", "int32", "bool"):
        raise TypeError(name)
    return np.dtype(name)


def _expanded_size(kind: str, arguments: list[Array]) -> int:
    """Return the size of a step's result if the step tiles or broadcasts, and otherwise 0."""
    if kind == "tile":
        return int(arguments[0].size * math.prod(arguments[1].tolist()))
    if kind in ("add", "multiply", "divide"):
        return np.broadcast(*arguments).size
    return 0


@dataclass(frozen=True)
class SizeChoice:
    """One choice of sizes for the dynamic dimensions, and the shapes that follow from it."""

    key: tuple[int, ...]  # The size of each dimension, in the order of `DynamicSizes.largest`.
    shapes: Mapping[str, Shape]  # Of the inputs, the predictions, the varying constants and what the program reads.


class DynamicSizes:
    """The decoded record. `choose` checks a choice of sizes, and `resize_graph` resizes the graph to that choice.

    A dynamic dimension has a name, and several axes may share one. Errors are ModelErrors with a clause.
    """

    axes: dict[str, dict[int, str]]  # For each input, the dimension's name at each of its dynamic axes.
    largest: dict[str, int]  # Each dimension's size in the file.
    smallest: dict[str, int]  # Each dimension's smallest allowed size.
    unit: int  # Every size must be a multiple of this.
    static_reason: str  # Why the dimensions cannot change after all. It is empty if they can.
    varying_constants: dict[str, Array]  # The constants that vary, with the values that they have in the file.
    full: SizeChoice  # The largest sizes.

    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        file_tensors = {tensor.name: tensor for tensor in graph.tensors}
        # Shape inference needs only the values of the int32 constants.
        unneeded = {name for name, tensor in file_tensors.items() if tensor.type != INT32}
        self._graph = edits.without_values(graph, unneeded)
        self._full_shapes = {name: tensor.shape for name, tensor in file_tensors.items()}
        self._cache: dict[tuple[int, ...], SizeChoice] = {}
        try:
            record = json.loads(decompress_field(manifest.sizes))
            if record["version"] > VERSION:
                raise ModelError(f"its sizes have the newer version {record['version']}. Upgrade mslite-train")
            self._read_dimensions(record)
            self._read_program(record, file_tensors)
            # These are the tensors whose shapes a `SizeChoice` keeps.
            read_by_program = [step[2] for step in self._steps if step[0] == "shape"]
            input_names = [graph.tensors[index].name for index in graph.inputs]
            self._tracked_names = {*read_by_program, *manifest.predictions, *self._constant_steps, *input_names}
        except ModelError:
            raise
        except DAMAGE_ERRORS:
            raise ModelError("the sizes in its manifest are damaged") from None
        # This limit keeps a damaged program from allocating much more than the file holds.
        arrays = [*self.varying_constants.values(), *self._stored_results.values()]
        self._max_result_size = 2 * max((array.size for array in arrays), default=0)
        self.full = SizeChoice(tuple(self.largest.values()), self._full_shapes)

    def _read_dimensions(self, record: Mapping[str, Any]) -> None:
        self.axes = {}
        self.largest = {}
        for input_name, dimensions in record["axes"].items():
            self.axes[input_name] = {axis: str(dimension) for axis, dimension in enumerate(dimensions) if dimension}
            for axis, dimension in self.axes[input_name].items():
                self.largest[dimension] = self._full_shapes[input_name][axis]
        self.static_reason = str(record.get("closed", ""))
        self.unit = max(int(record.get("unit", 1)), 1)
        self.smallest = {dimension: int(record.get("least", {}).get(dimension, 1)) for dimension in self.largest}
        self._input_formulas = dict(record.get("inputs", {}))

    def _read_program(self, record: Mapping[str, Any], file_tensors: Mapping[str, Tensor]) -> None:
        self._steps = list(record.get("steps", ()))
        # For each constant that varies, this has the number of the step that computes it.
        self._constant_steps = {name: int(number) for name, number in record.get("constants", {}).items()}
        self.varying_constants = {name: file_tensors[name].array().copy() for name in self._constant_steps}
        self._stored_results = {
            number: _decode_stored_step(*step[1:]) for number, step in enumerate(self._steps) if step[0] == "stored"
        }

    def _run_step(self, number: int, shape_of: Callable[[str], Shape], results: dict[int, Array]) -> Array:
        """Return a step's result, after running the steps that it needs. `results` has those that have run."""
        if number in results:
            return results[number]
        kind, dtype, *arguments = self._steps[number]
        if kind == "shape":
            result = np.array(shape_of(arguments[0]))
        else:
            arrays = [self._run_step(earlier, shape_of, results) for earlier in arguments]
            if _expanded_size(kind, arrays) > self._max_result_size:
                raise ValueError(kind)
            result = STEPS[kind](*arrays)
        results[number] = np.asarray(result, _checked_dtype(dtype))
        return results[number]

    def _compute_constant(self, name: str, shape_of: Callable[[str], Shape], results: dict[int, Array]) -> Array:
        array = self._run_step(self._constant_steps[name], shape_of, results)
        original = self.varying_constants[name]
        if not 0 < array.size <= original.size:
            raise ValueError(array.shape)
        if original.ndim == 0:
            array = array.reshape(())
        return array.astype(original.dtype, copy=False)

    def choose(self, sizes: Mapping[str, int]) -> SizeChoice:
        """Return the shapes for these sizes, by dimension. Raises ModelError if any node cannot run at them."""
        key = tuple(sizes[dimension] for dimension in self.largest)
        if key == self.full.key:
            return self.full
        if key in self._cache:
            return self._cache[key]
        try:
            sized = SizeChoice(key, self._infer_shapes(sizes))
        except ModelError:
            raise
        except DAMAGE_ERRORS:
            raise ModelError("its constants do not fit them") from None
        self._check_padding(sized)
        self._cache = {key: sized, **self._cache} if len(self._cache) < _MAX_CACHED_SIZES else {key: sized}
        return sized

    def _check_padding(self, sized: SizeChoice) -> None:
        """Refuse sizes at which a convolution would need a separate padding node, since the nodes cannot change."""
        if any(node.op == "Conv2DFusion" for node in self._graph.nodes):
            resized = self.resize_graph(self._graph, sized)
            if edits.with_safe_padding(resized) is not resized:
                raise ModelError("the input of a convolution would be narrower than its padding")

    def _input_shape(self, name: str, sizes: Mapping[str, int]) -> Shape:
        shape = tuple(
            int(factor * math.prod(sizes[dimension] for dimension in dimensions) + offset)
            for factor, dimensions, offset in self._input_formulas[name]
        )
        if not all(0 < size <= largest for size, largest in zip(shape, self._full_shapes[name], strict=True)):
            raise ModelError(f"{name!r} would have the shape {shape}")
        return shape

    def _infer_shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        graph = self._graph
        values = [stored_value_of(tensor) for tensor in graph.tensors]
        indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
        results = dict(self._stored_results)
        # A constant may depend on the shapes of earlier tensors, so it is computed only when a node first reads it.
        pending_constants = {indices[name]: name for name in self._constant_steps}

        def shape_of(name: str) -> Shape:
            shape = values[indices[name]].shape
            if shape is None:
                raise ModelError(f"the shape of {name!r} depends on the data")
            return shape

        for name in self._input_formulas:
            values[indices[name]] = replace(values[indices[name]], shape=self._input_shape(name, sizes))
        for node in graph.nodes:
            for index in node.inputs:
                if index in pending_constants:
                    array = self._compute_constant(pending_constants.pop(index), shape_of, results)
                    values[index] = replace(values[index], shape=array.shape, data=array)
            outputs = infer_node(node, [values[index] for index in node.inputs])
            if not outputs or any(0 in (output.shape or ()) for output in outputs):
                raise ModelError(f"its {node} would have an empty result, or one of an unknown shape")
            for position, index in enumerate(node.outputs):
                values[index] = outputs[position] if position < len(outputs) else Value(None, None)
        return {name: shape_of(name) for name in self._tracked_names}

    def constants(self, sized: SizeChoice) -> dict[str, Array]:
        """Return the values that the varying constants have at those sizes."""
        if sized is self.full:
            return self.varying_constants
        results = dict(self._stored_results)
        return {name: self._compute_constant(name, sized.shapes.__getitem__, results) for name in self._constant_steps}

    def with_constants(self, graph: Graph, sized: SizeChoice) -> Graph:
        """Return the graph with the constants for those sizes. Its inputs stay as they are."""
        arrays = self.constants(sized)
        return graph.edited(
            tensor.with_value(arrays[tensor.name]) if tensor.name in arrays else tensor for tensor in graph.tensors
        )

    def resize_graph(self, graph: Graph, sized: SizeChoice) -> Graph:
        """Return the graph resized. It is the file's graph, or a variant of it whose inputs are as in the file."""
        shapes = [sized.shapes[graph.tensors[index].name] for index in graph.inputs]
        return edits.with_input_shapes(self.with_constants(graph, sized), shapes)

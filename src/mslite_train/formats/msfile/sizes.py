"""Resizes a training graph along its dynamic dimensions, such as the batch or a sequence length.

The file is built for the largest sizes. At smaller ones its nodes stay the same. Only its inputs' shapes change, and
some constants. A record in the manifest says how. `DynamicSizes` is what the runtime needs of it, and `FittedSizes`
reads its version 1. The present version holds the compiler's operators, and so the compiler reads it.
"""

from __future__ import annotations

import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Manifest, decompress_field
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer_node, stored_value_of
from mslite_train.formats.msfile.structure import Graph, Shape

Array: TypeAlias = NDArray[Any]
_MAX_CACHED_SIZES = 4096


def _prefix(array: Array, sizes: Array) -> Array:
    """Return the first `sizes[axis]` entries along each axis."""
    if not (sizes.min() > 0 and (sizes <= array.shape).all()):
        raise ValueError(sizes)
    return array[tuple(slice(size) for size in sizes)]


# A step of the program is [kind, dtype, *arguments]. For the kinds in this table, the arguments are the numbers of
# earlier steps. There are two more kinds: "stored" holds an array, and "shape" gives the shape of a named tensor.
_STEPS: dict[str, Callable[..., Any]] = {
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


def record_version(manifest: Manifest) -> int:
    json_text, *_ = decompress_field(manifest.sizes).partition(b"\0")
    return int(json.loads(json_text)["version"])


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
    """One choice of sizes for the dynamic dimensions, and what follows from it."""

    key: tuple[int, ...]  # The size of each dimension, in the order of `DynamicSizes.largest`.
    shapes: Mapping[str, Shape]  # Of the inputs, the predictions and the varying constants, at least.
    # For each biased running variance, how many numbers a channel has in a batch. It is empty at the largest sizes.
    norm_counts: Mapping[str, int] = field(default_factory=dict)
    # For each input that indexes a dynamic axis, the size of that axis. It is empty at the largest sizes too.
    index_limits: Mapping[str, int] = field(default_factory=dict)


class DynamicSizes(ABC):
    """`choose` checks a choice of sizes, and `resize_graph` resizes the graph to that choice.

    A dynamic dimension has a name, and several axes may share one. Errors are ModelErrors with a clause.
    """

    def __init__(
        self, graph: Graph, axes: Mapping[str, Sequence[object]], constant_names: Iterable[str], batch: str | None
    ) -> None:
        tensors = {tensor.name: tensor for tensor in graph.tensors}
        self._input_names = [graph.tensors[index].name for index in graph.inputs]
        # For each input, the dimension's name at each of its dynamic axes.
        self.axes = {name: {i: str(axis) for i, axis in enumerate(names) if axis} for name, names in axes.items()}
        # Each dimension's size in the file.
        self.largest = {axis: tensors[name].shape[i] for name, named in self.axes.items() for i, axis in named.items()}
        self.batch = batch  # The name of the batch's dimension, if it is among them.
        self.why_static: dict[str, str] = {}  # A clause for each dimension that cannot change after all.
        # The constants that vary, with the values that they have in the file.
        self.varying_constants = {name: tensors[name].array().copy() for name in constant_names}
        self.full = SizeChoice(tuple(self.largest.values()), {name: x.shape for name, x in tensors.items()})
        self._choices: dict[tuple[int, ...], SizeChoice] = {}

    def choose(self, sizes: Mapping[str, int]) -> SizeChoice:
        """Return the shapes for these sizes, by dimension. Raises ModelError if the model cannot run at them."""
        key = tuple(sizes[dimension] for dimension in self.largest)
        if key == self.full.key:
            return self.full
        if key not in self._choices:
            for dimension, reason in self.why_static.items():
                if sizes.get(dimension) != self.largest.get(dimension):
                    raise ModelError(reason)
            if len(self._choices) == _MAX_CACHED_SIZES:
                self._choices.clear()
            self._choices[key] = self._choose(sizes)
        return self._choices[key]

    @abstractmethod
    def _choose(self, sizes: Mapping[str, int]) -> SizeChoice: ...

    @abstractmethod
    def _compute_constants(self, sized: SizeChoice) -> dict[str, Array]: ...

    def constants(self, sized: SizeChoice) -> dict[str, Array]:
        """Return the values that the varying constants have at those sizes."""
        return self.varying_constants if sized is self.full else self._compute_constants(sized)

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


class FittedSizes(DynamicSizes):
    """Version 1 of the record: a formula for each input's shape, and a small program for the constants."""

    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        record = json.loads(decompress_field(manifest.sizes))
        # For each constant that varies, this has the number of the step that computes it.
        self._constant_steps = {name: int(number) for name, number in record.get("constants", {}).items()}
        super().__init__(graph, record["axes"], self._constant_steps, batch=None)
        if reason := str(record.get("closed", "")):
            self.why_static = dict.fromkeys(self.largest, reason)
        # Shape inference needs only the values of the int32 constants.
        self._graph = edits.without_values(graph, {tensor.name for tensor in graph.tensors if tensor.type != INT32})
        self._unit = max(int(record.get("unit", 1)), 1)
        self._smallest = {dimension: int(record.get("least", {}).get(dimension, 1)) for dimension in self.largest}
        self._input_formulas = dict(record.get("inputs", {}))
        self._steps = list(record.get("steps", ()))
        self._stored_results = {
            number: _decode_stored_step(*step[1:]) for number, step in enumerate(self._steps) if step[0] == "stored"
        }
        # These are the tensors whose shapes a `SizeChoice` keeps.
        read_by_program = [step[2] for step in self._steps if step[0] == "shape"]
        self._tracked_names = {*read_by_program, *manifest.predictions, *self._constant_steps, *self._input_names}
        # This limit keeps a damaged program from allocating much more than the file holds.
        arrays = [*self.varying_constants.values(), *self._stored_results.values()]
        self._max_result_size = 2 * max((array.size for array in arrays), default=0)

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
            result = _STEPS[kind](*arrays)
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

    def _choose(self, sizes: Mapping[str, int]) -> SizeChoice:
        for dimension, size in sizes.items():
            if size < self._smallest[dimension]:
                raise ModelError(f"it needs {dimension} >= {self._smallest[dimension]}")
            if size % self._unit:
                raise ModelError(f"it takes only multiples of {self._unit}")
        try:
            sized = SizeChoice(tuple(sizes[dimension] for dimension in self.largest), self._infer_shapes(sizes))
        except ModelError:
            raise
        except DAMAGE_ERRORS:
            raise ModelError("its constants do not fit them") from None
        self._check_padding(sized)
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
        if not all(0 < size <= largest for size, largest in zip(shape, self.full.shapes[name], strict=True)):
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

    def _compute_constants(self, sized: SizeChoice) -> dict[str, Array]:
        results = dict(self._stored_results)
        return {name: self._compute_constant(name, sized.shapes.__getitem__, results) for name in self._constant_steps}

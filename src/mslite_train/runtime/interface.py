"""A model's inputs and outputs: their shapes, their batch axes, and the values that each input accepts."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mslite_train import capi
from mslite_train.arguments import as_array
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.formats.msfile import Graph
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import index_limits
from mslite_train.formats.msfile.sizes import DynamicSizes, SizeChoice
from mslite_train.runtime.arrays import Array, InputSpec, TensorInfo

_INT32_RANGE = -(2**31), 2**31 - 1


def describe(tensors: Iterable[capi.Tensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors)


def batch_first(array: Array, axis: int | None) -> Array:
    """Return a view with the batch axis, which is at `axis`, in front."""
    return np.moveaxis(array, axis, 0) if axis else array


def batch_restored(array: Array, axis: int | None) -> Array:
    """Undo `batch_first`."""
    return np.moveaxis(array, 0, axis) if axis else array


class Interface:
    """The inputs and outputs of `graph`, for one choice of sizes for its dynamic dimensions."""

    def __init__(
        self,
        graph: Graph,
        manifest: Manifest,
        inputs: tuple[TensorInfo, ...],
        outputs: tuple[TensorInfo, ...],
        features: Sequence[int],
        sizes: DynamicSizes | None = None,
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.outputs = outputs
        # These are the positions of the inputs that the outputs need. The others are labels.
        self.feature_positions = features
        # The first describes a training model's dynamic dimensions. The second is None while they are as in the file.
        self.sizes = sizes
        self.sized: SizeChoice | None = None
        # Whether each sample's outputs are known not to depend on the rest of its batch.
        self.is_batch_independent = manifest.batch_independent
        axes = manifest.batch_axes
        self.batch_size = next((info.shape[axes[info.name]] for info in inputs if info.name in axes), 1)
        self.output_batch_axes = [axes.get(info.name, 0) for info in outputs]
        limits = index_limits(graph)
        self.input_specs = [
            self._describe_input(manifest, info, limits.get(index))
            for info, index in zip(inputs, graph.inputs, strict=True)
        ]

    def _describe_input(self, manifest: Manifest, info: TensorInfo, index_limit: int | None) -> InputSpec:
        batch_axis = manifest.batch_axes.get(info.name)
        if batch_axis is not None and info.shape[batch_axis] != self.batch_size:
            batch_axis = None
        bounds = manifest.ranges.get(info.name, _INT32_RANGE)
        admits_every_index = index_limit is not None and bounds[0] <= 0 and bounds[1] >= index_limit - 1
        needs_bounds = bounds != _INT32_RANGE and not admits_every_index
        quantized = manifest.quantized.get(info.name)
        slot = InputSpec(info, index_limit, bounds if needs_bounds else None, batch_axis, quantized=quantized)

        term = next((term for term in manifest.terms if term.labels == (info.name,)), None)
        if term is None:
            return slot
        output_name = term.outputs[0]
        classifier = manifest.classifiers.get(output_name)
        if classifier and classifier.axis is not None:
            output = next(output for output in self.outputs if output.name == output_name)
            slot = replace(slot, index_limit=output.shape[classifier.axis], bounds=None, ignored_label=term.ignored)
        return replace(slot, output_name=output_name) if len(term.outputs) == 1 else slot

    def for_data(self, features: Sequence[object]) -> Interface:
        """Return the interface for the sizes that these arrays, one for each feature, give the dynamic dimensions."""
        if not self.sizes:
            return self
        sizes = self._read_sizes(self.sizes, features)
        if sizes is None:
            return self
        try:
            sized = self.sizes.choose(self.sizes.largest | sizes)
        except ModelError as error:
            raise InputError(f"The model cannot take the sizes {sizes}: {error}.") from None
        if sized is self.sizes.full:
            return self
        resized = copy.copy(self)
        resized.sized = sized
        resized.inputs = tuple(replace(info, shape=sized.shapes[info.name]) for info in self.inputs)
        resized.outputs = tuple(replace(info, shape=sized.shapes[info.name]) for info in self.outputs)
        resized.input_specs = [
            replace(slot, info=info) for slot, info in zip(self.input_specs, resized.inputs, strict=True)
        ]
        return resized

    def _read_sizes(self, dimensions: DynamicSizes, features: Sequence[object]) -> dict[str, int] | None:
        """Return the size of each dynamic dimension by its name, or None for a wrong rank, which is reported later."""
        sizes: dict[str, int] = {}
        first_inputs: dict[str, str] = {}
        for value, position in zip(features, self.feature_positions, strict=True):
            slot = self.input_specs[position]
            shape = as_array(value, slot).shape
            if len(shape) != len(slot.info.shape):
                return None
            for axis, name in dimensions.axes.get(slot.info.name, {}).items():
                if name == dimensions.batch:
                    continue
                _check_size(dimensions, name, shape[axis], f"{slot} got the shape {shape}, and along axis {axis} it")
                size = sizes.setdefault(name, shape[axis])
                first_input = first_inputs.setdefault(name, slot.info.name)
                if size != shape[axis]:
                    raise InputError(f"{slot} has {shape[axis]} along axis {axis}, and {first_input!r} has {size}.")
        return sizes


def _check_size(dimensions: DynamicSizes, name: str, size: int, subject: str) -> None:
    """Raise unless the dynamic dimension of that name can have that size. `subject` starts the message."""
    largest = dimensions.largest[name]
    if size == largest:
        return
    if name in dimensions.why_static:
        raise InputError(f"{subject} takes only {largest}: {dimensions.why_static[name]}.")
    if not 1 <= size <= largest:
        advice = "Pad it"
        if size > largest:
            advice = f"For more, give {Option.MAKE_TRAINABLE} larger sizes in {Option.INPUT_SHAPES}"
        raise InputError(f"{subject} takes from 1 to {largest}. {advice}.")

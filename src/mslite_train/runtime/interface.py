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
from mslite_train.formats.msfile.manifest import Manifest, Term
from mslite_train.formats.msfile.roles import index_limits
from mslite_train.formats.msfile.sizes import DynamicSizes, SizeChoice
from mslite_train.runtime.arrays import Array, InputSpec, TensorInfo, to_input_shape

_INT32_RANGE = -(2**31), 2**31 - 1
_MAX_CACHED_INTERFACES = 16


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
        # For each input of class labels, by name: the position of its output, and that output's class axis.
        self._class_axes = _find_class_axes(manifest, inputs, outputs)
        # The limit of those labels is the size of that axis. The limits of other indices take a search of the graph.
        other_inputs = [i for i, info in zip(graph.inputs, inputs, strict=True) if info.name not in self._class_axes]
        limits = index_limits(graph, other_inputs)
        self.input_specs = [
            self._describe_input(manifest, info, limits.get(index))
            for info, index in zip(inputs, graph.inputs, strict=True)
        ]
        # Whether the file names other dimensions than the batch, such as a length, whose sizes `for_data` reads.
        self.has_lengths = sizes is not None and any(name != sizes.batch for name in sizes.largest)
        # The position of the input that tells how many samples a batch has. It is -1 if the batch size cannot change.
        self.counted_input = -1
        if sizes and sizes.batch in sizes.largest and sizes.batch not in sizes.why_static and self.batch_size > 1:
            self.counted_input = next((i for i in features if self.input_specs[i].batch_axis is not None), -1)
        self._resized: dict[tuple[int, ...], Interface] = {}

    @property
    def has_dynamic_batch(self) -> bool:
        return self.counted_input >= 0

    def _describe_input(self, manifest: Manifest, info: TensorInfo, index_limit: int | None) -> InputSpec:
        batch_axis = manifest.batch_axes.get(info.name)
        if batch_axis is not None and info.shape[batch_axis] != self.batch_size:
            batch_axis = None
        bounds = manifest.ranges.get(info.name, _INT32_RANGE)
        admits_every_index = index_limit is not None and bounds[0] <= 0 and bounds[1] >= index_limit - 1
        needs_bounds = bounds != _INT32_RANGE and not admits_every_index
        quantized = manifest.quantized.get(info.name)
        slot = InputSpec(info, index_limit, bounds if needs_bounds else None, batch_axis, quantized=quantized)

        term = _term_with_labels(manifest, info.name)
        if term is None:
            return slot
        if info.name in self._class_axes:
            position, axis = self._class_axes[info.name]
            class_count = self.outputs[position].shape[axis]
            slot = replace(slot, index_limit=class_count, bounds=None, ignored_label=term.ignored)
        return replace(slot, output_name=term.outputs[0]) if len(term.outputs) == 1 else slot

    def for_data(self, features: Sequence[object]) -> Interface:
        """Return the interface for the sizes that these arrays, one for each feature, give the dynamic dimensions.

        The batch size stays the largest. `for_samples` changes it.
        """
        if not self.sizes or not self.has_lengths:
            return self
        sizes = self._read_sizes(self.sizes, features)
        if sizes is None:
            return self
        try:
            sized = self.sizes.choose(self.sizes.largest | sizes)
        except ModelError as error:
            raise InputError(f"The model cannot take the sizes {sizes}: {error}.") from None
        return self if sized is self.sizes.full else self._at_sizes(sized, self.batch_size)

    def for_samples(self, sample_count: int) -> Interface:
        """Return the interface for the smallest batch size that holds that many samples, and that the model takes."""
        if not self.sizes or not self.has_dynamic_batch:
            return self
        sizes = dict(zip(self.sizes.largest, (self.sized or self.sizes.full).key, strict=True))
        for batch_size in range(sample_count, self.batch_size):
            try:
                sized = self.sizes.choose(sizes | {str(self.sizes.batch): batch_size})
            except ModelError:
                continue
            return self._at_sizes(sized, batch_size)
        return self

    def count_samples(self, value: object) -> int:
        """Return how many samples the value for `counted_input` has. Raises if it does not fit that input otherwise."""
        slot = self.input_specs[self.counted_input]
        return int(to_input_shape(as_array(value, slot), slot, any_batch_size=True).shape[slot.batch_axis or 0])

    def takes_same_samples(self, other: Interface) -> bool:
        """Whether the inputs differ from those of `other` only along their batch axes."""
        return self.input_specs == other.input_specs_for(self.batch_size)

    def input_specs_for(self, sample_count: int) -> list[InputSpec]:
        """Return the inputs with that size along their batch axes, whether or not the model takes it."""
        if sample_count == self.batch_size:
            return self.input_specs
        slots = []
        for slot in self.input_specs:
            shape = tuple(sample_count if i == slot.batch_axis else size for i, size in enumerate(slot.info.shape))
            slots.append(replace(slot, info=replace(slot.info, shape=shape)))
        return slots

    def _at_sizes(self, sized: SizeChoice, batch_size: int) -> Interface:
        if cached := self._resized.get(sized.key):
            return cached
        resized = copy.copy(self)
        resized.sized = sized
        resized.batch_size = batch_size
        resized.inputs = tuple(replace(info, shape=sized.shapes[info.name]) for info in self.inputs)
        resized.outputs = tuple(replace(info, shape=sized.shapes[info.name]) for info in self.outputs)
        class_counts = {name: resized.outputs[i].shape[axis] for name, (i, axis) in self._class_axes.items()}
        limits = {**sized.index_limits, **class_counts}
        resized.input_specs = [
            replace(slot, info=info, index_limit=limits.get(info.name, slot.index_limit))
            for slot, info in zip(self.input_specs, resized.inputs, strict=True)
        ]
        resized._resized = {}  # noqa: SLF001 - A shared cache would be a reference cycle, which keeps the graph alive.
        if len(self._resized) >= _MAX_CACHED_INTERFACES:
            self._resized.clear()
        self._resized[sized.key] = resized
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


def _term_with_labels(manifest: Manifest, input_name: str) -> Term | None:
    return next((term for term in manifest.terms if term.labels == (input_name,)), None)


def _find_class_axes(
    manifest: Manifest, inputs: Iterable[TensorInfo], outputs: Iterable[TensorInfo]
) -> dict[str, tuple[int, int]]:
    output_names = [output.name for output in outputs]
    class_axes = {}
    for info in inputs:
        term = _term_with_labels(manifest, info.name)
        classifier = manifest.classifiers.get(term.outputs[0]) if term else None
        if term and classifier and classifier.axis is not None:
            class_axes[info.name] = output_names.index(term.outputs[0]), classifier.axis
    return class_axes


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

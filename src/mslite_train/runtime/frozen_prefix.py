"""Finds the frozen prefix of a training graph, and lists its results, the *features*, for the bridge to cache.

The prefix is the nodes that treat each sample alone, read nothing that training changes, and draw no random numbers.
So a sample's features are the same in each epoch, and at each batch size.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.composites import Composite
from mslite_train.formats.msfile.roles import CONVOLUTIONS, Roles
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Node
from mslite_train.runtime import batch_norms
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.sample_axes import RESHAPES, RULES, InputAxis, recurrent_rule

# Below this many multiplications for each cached number, computing it again costs about as much as caching it.
_MIN_WORK_PER_FEATURE = 32
_LAYERS = (*CONVOLUTIONS, "MatMulFusion", "FullConnection")
# The position of the input that does no more than give the output its shape.
_SHAPE_POSITIONS = {"Reshape": 1, "TileFusion": 1, "SliceFusion": 2, "StridedSlice": 2}
_ABSENT = Value(())


class _Step(NamedTuple):
    """A node, or all the nodes with which a recurrent layer computes one of its results. `node` is then the last."""

    node: Node
    inputs: dict[int, int]  # The tensors, by position.
    outputs: tuple[int, ...]
    is_recurrent: bool = False

    @property
    def is_layer(self) -> bool:
        return self.is_recurrent or self.node.op in _LAYERS


def with_features(file: ModelFile, composites: Sequence[Composite]) -> list[Composite]:
    """Return the composites, with one of the kind "feature" for each feature if caching those would save enough."""
    composites = [entry for entry in composites if entry.kind != "feature"]  # A file has no say in this.
    graph = file.graph
    changing = _changing_tensors(file.roles)
    if all(node.outputs[0] in changing for node in file.roles.forward if node.op in _LAYERS):
        return composites
    steps = _forward_steps(file, composites)
    frozen_steps = [step for step in steps if changing.isdisjoint((*step.inputs.values(), *step.outputs))]
    # Only inputs that reach a frozen layer count. Any other would needlessly become part of a sample's key.
    layer_outputs = [step.outputs[0] for step in frozen_steps if step.is_layer]
    inputs = _inputs_of(_ancestors(frozen_steps, layer_outputs)).intersection(graph.inputs)
    if not inputs:
        return composites
    try:
        tracer = _SampleTracer(file, frozen_steps, inputs)
    except ModelError:  # The file gives a wrong shape for a recurrent layer's result, which the runtime ignores.
        return composites

    forward_outputs = {node.outputs[0] for node in file.roles.forward}
    needed = {index for node in graph.nodes if node.outputs[0] not in forward_outputs for index in node.inputs}
    needed.update(file.roles.predictions)
    features: dict[int, int] = {}  # The batch axis of each.
    for step in reversed(steps):
        axes = {index: tracer.feature_axis(index) for index in needed.intersection(step.outputs)}
        if None in axes.values():
            needed.update(step.inputs.values())
        else:
            features |= {index: axis for index, axis in axes.items() if axis is not None}

    prefix = _ancestors(frozen_steps, features)
    multiplications = sum(_multiplications(step, tracer.values) for step in prefix if step.is_layer)
    is_worthwhile = multiplications > _MIN_WORK_PER_FEATURE * sum(tracer.values[index].size for index in features)
    if not is_worthwhile or _depends_on_other_inputs(file, _inputs_of(prefix)):
        return composites
    names = {graph.tensors[index].name: axis for index, axis in features.items()}
    return composites + [Composite("feature", (name,), (), options={"batch_axis": names[name]}) for name in names]


def _forward_steps(file: ModelFile, composites: Iterable[Composite]) -> list[_Step]:
    layers = [entry for entry in composites if entry.kind == "recurrent"]
    names = {name for layer in layers for name in (*layer.operands, *layer.results)}
    indices = {tensor.name: index for index, tensor in enumerate(file.graph.tensors) if tensor.name in names}
    operands: dict[int, dict[int, int]] = {}  # For each result of a recurrent layer.
    for layer in layers:
        inputs = {position: indices[name] for position, name in enumerate(layer.operands) if name}
        if inputs.keys() >= {0, 1, 2}:  # Only a damaged entry lacks x or one of the two weights.
            operands |= {indices[name]: inputs for name in layer.results if name}
    steps = []
    needed = set(file.roles.predictions)
    for node in reversed(file.roles.forward):
        if not needed.isdisjoint(node.outputs):
            is_recurrent = node.outputs[0] in operands
            inputs = operands[node.outputs[0]] if is_recurrent else dict(enumerate(node.inputs))
            steps.append(_Step(node, inputs, node.outputs, is_recurrent))
            needed.update(inputs.values())
    return steps[::-1]


def _changing_tensors(roles: Roles) -> set[int]:
    """Return the constants that training changes, and the results of the forward pass that depend on them."""
    changing = {*roles.trainable, *roles.optimizer_state.values()}
    for node in roles.forward:
        updates_statistics = node.op == "FusedBatchNorm" and node.attrs["mode"]
        if updates_statistics:
            changing.update(node.inputs[batch_norms.MEAN_INPUT :])
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
    return changing


def _ancestors(steps: Sequence[_Step], tensors: Iterable[int]) -> list[_Step]:
    """Return the steps that those tensors depend on, the last first."""
    needed = set(tensors)
    ancestors = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs.values())
            ancestors.append(step)
    return ancestors


def _inputs_of(steps: Iterable[_Step]) -> set[int]:
    return {index for step in steps for index in step.inputs.values()}


def _multiplications(step: _Step, values: Sequence[Value]) -> int:
    x, weight, output = values[step.inputs[0]], values[step.inputs[1]], values[step.outputs[0]]
    if step.is_recurrent:
        return math.prod(x.dims[:2]) * (weight.size + values[step.inputs[2]].size)
    if step.node.op in CONVOLUTIONS:
        return output.size * math.prod(weight.dims[1:])
    return x.size * math.prod(output.dims[-1:])


def _constants_changed_by(file: ModelFile, dimension: str | None) -> dict[str, list[Array]]:
    """Return the other values that constants have at a dynamic dimension's least or second largest size."""
    sizes = file.sizes
    changed: dict[str, list[Array]] = {}
    if not sizes or dimension not in sizes.largest or dimension in sizes.why_static:
        return changed
    smaller_sizes = range(1, sizes.largest[dimension])
    for candidates in smaller_sizes, reversed(smaller_sizes):
        for size in candidates:
            with contextlib.suppress(ModelError):  # The model may refuse that size.
                for name, array in sizes.constants(sizes.choose(sizes.largest | {dimension: size})).items():
                    if not np.array_equal(array, sizes.varying_constants[name]):
                        changed.setdefault(name, []).append(array)
                break
    return changed


def _depends_on_other_inputs(file: ModelFile, tensors: Iterable[int]) -> bool:
    """Whether a constant among the tensors changes with a dimension that no input among them has."""
    if not file.sizes:
        return False
    names = {file.graph.tensors[index].name for index in tensors}
    own_dimensions = {dimension for name in names for dimension in file.sizes.axes.get(name, {}).values()}
    others = file.sizes.largest.keys() - own_dimensions
    return any(not names.isdisjoint(_constants_changed_by(file, dimension)) for dimension in others)


class _SampleTracer:
    """Follows the samples of a batch through the steps, at the sizes that the file was built for.

    A tensor has the *run length* r if its i-th element depends only on the sample `i // r % batch_size`, and in the
    same way for each sample.
    """

    def __init__(self, file: ModelFile, steps: Sequence[_Step], inputs: Iterable[int]) -> None:
        graph = file.graph
        self._file = file
        self.values = infer_shapes(graph.edited(graph.tensors, [step.node for step in steps if not step.is_recurrent]))
        self._batch_size = math.prod(graph.tensors[min(inputs, key=graph.inputs.index)].shape[:1])
        self._constants = {index for index in _inputs_of(steps) if graph.tensors[index].is_constant}
        self._sample_tensors = {index for index in inputs if self._is_batch_first(index)}
        # Besides those tensors, this has the constants of which each sample has a copy.
        self._run_lengths = {index: self.values[index].size // self._batch_size for index in self._sample_tensors}
        for step in steps:
            self._trace(step)

    def feature_axis(self, index: int) -> int | None:
        """Return the axis that is cut into one slice for each sample, if the tensor has one and depends on samples."""
        axis = self._batch_axis(index) if index in self._sample_tensors else None
        if axis is None or math.prod(self.values[index].dims[axis:]) != self._run_lengths[index] * self._batch_size:
            return None
        return axis

    @functools.cached_property
    def _batch_constants(self) -> dict[str, list[Array]]:
        sizes = self._file.sizes
        return _constants_changed_by(self._file, sizes.batch if sizes else None)

    def _other_values(self, index: int) -> list[Array]:
        """Return the values that a constant has at other batch sizes, if it changes with them."""
        sizes, name = self._file.sizes, self._file.graph.tensors[index].name
        return self._batch_constants.get(name, []) if sizes and name in sizes.varying_constants else []

    def _is_batch_first(self, index: int) -> bool:
        return self._batch_size > 0 and (self.values[index].shape or ())[:1] == (self._batch_size,)

    def _stride(self, index: int, axis: int) -> int:
        return math.prod(self.values[index].dims[axis + 1 :])

    def _batch_axis(self, index: int) -> int | None:
        """Return the axis that contains the batch, or None if a reshape has spread the batch over several."""
        run_length, stride = self._run_lengths[index], self.values[index].size
        for axis, size in enumerate(self.values[index].dims):
            stride //= size
            if run_length % stride == 0 and stride * size % (run_length * self._batch_size) == 0:
                return axis
        return None

    def _trace(self, step: _Step) -> None:
        inputs = step.inputs.values()
        if not (step.is_recurrent or step.node.op in RULES or step.node.op in RESHAPES):
            return
        if not all(index in self._constants or index in self._sample_tensors for index in inputs):
            return
        reads_samples = not self._sample_tensors.isdisjoint(inputs)
        for output in step.outputs if step.node.op == "Split" else step.outputs[:1]:
            if not all(self.values[index].shape is not None and self.values[index].size for index in (*inputs, output)):
                continue
            if run_length := self._output_run_length(step, output):
                self._run_lengths[output] = run_length
            if (reads_samples and not run_length) or not self._is_alike_at_all_sizes(step, output):
                continue
            if reads_samples:
                self._sample_tensors.add(output)
            # A constant whose copies have been mixed is another one at each batch size.
            elif run_length or self._batch_size == 1 or self._run_lengths.keys().isdisjoint(inputs):
                self._constants.add(output)

    def _is_alike_at_all_sizes(self, step: _Step, output: int) -> bool:
        """Whether the batch size does no more to the step than set the length of the output's batch axis."""
        if not self._file.sizes:
            return True
        axis = self._batch_axis(output) if output in self._run_lengths else None
        for position, index in step.inputs.items():
            for other in self._other_values(index):
                if step.is_recurrent or position != _SHAPE_POSITIONS.get(step.node.op):
                    return False
                if np.flatnonzero(other != self.values[index].data).tolist() != [axis]:
                    return False
        # In a net that mixes samples, a reshape may keep them apart at the file's sizes only by chance.
        is_doubtful = not self._file.manifest.batch_independent and self._batch_size > 1
        if is_doubtful and step.node.op == "Reshape" and not step.is_recurrent and output in self._run_lengths:
            return axis == 0 and bool(self._other_values(step.inputs[1]))
        return True

    def _output_run_length(self, step: _Step, output: int) -> int | None:
        """Return None if the step may mix samples or treat them differently, or if it has none."""
        first, dims = step.inputs[0], self.values[output].dims
        if self._batch_size == 1:
            return math.prod(dims)
        if step.node.op in RESHAPES and not step.is_recurrent:
            return self._run_lengths.get(first)
        # Each sample gets its own copy of a constant, such as a class token.
        is_tile = step.node.op == "TileFusion" and not step.is_recurrent and first not in self._run_lengths
        if is_tile and self.values[first].dims[:1] == (1,) and self._is_batch_first(output):
            return math.prod(dims) // self._batch_size

        rule = recurrent_rule if step.is_recurrent else RULES[step.node.op]
        operands = [self.values[step.inputs[i]] if i in step.inputs else _ABSENT for i in range(max(step.inputs) + 1)]

        def output_axis(position: int, axis: int) -> int | None:
            return rule(InputAxis(step.node, operands, len(dims), position, axis))

        placements = set()  # The output's batch axis and run length, by each input that has samples.
        for position, index in step.inputs.items():
            if index not in self._run_lengths:
                continue
            axis = self._batch_axis(index)
            target = None if axis is None else output_axis(position, axis)
            if axis is None or target is None or dims[target : target + 1] != (operands[position].dims[axis],):
                return None
            indices_per_run = self._run_lengths[index] // self._stride(index, axis)
            placements.add((target, indices_per_run * self._stride(output, target)))
        if len(placements) != 1:
            return None
        batch_axis, run_length = placements.pop()
        # If another input varies along that axis, a sample's result depends on its index in the batch.
        for position, index in step.inputs.items():
            long_axes = [axis for axis, size in enumerate(operands[position].dims) if size > 1]
            if index not in self._run_lengths and any(output_axis(position, axis) == batch_axis for axis in long_axes):
                return None
        return run_length

"""Builds a source's graph for concrete input shapes, and finds out which axis of each input holds the batch.

A source may declare a dimension as dynamic (-1), or be exported for another batch size. An input with one dynamic
dimension is taken to have its batch there. Any further one must be in `input_shapes`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.arguments import check_integer, suggest_names
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape, Value
from mslite_train.compiler.passes import batch
from mslite_train.errors import InputError, InputTypeError, ModelError, Option, UnsupportedError


class NetworkBuilder:
    """Builds one source, given the user's arguments `input_shapes` and `batch_axis`, which it checks."""

    def __init__(self, source: Source, input_shapes: object, batch_axis: object) -> None:
        self._source = source
        self._given_shapes = parse_input_shapes(input_shapes, source.shapes)
        self._given_axes = _parse_batch_axis(batch_axis, source.shapes)
        self._given_shapes |= _implied_shapes(source, self._given_shapes)
        # By input, the dynamic axes that the user has given no size.
        self._unsized_axes = {
            name: [axis for axis, size in enumerate(shape) if size == -1]
            for name, shape in source.shapes.items()
            if name not in self._given_shapes and -1 in shape
        }

    def static_shapes(self, batch_size: int) -> dict[str, Shape]:
        """Return each input's shape with `batch_size` for its dynamic axis. A batch size in `input_shapes` wins."""
        for name, axes in self._unsized_axes.items():
            if len(axes) > 1:
                raise self._missing_shape_error(name)
        declared = self._source.shapes
        for name, shape in self._given_shapes.items():
            axis = self._given_axes.get(name, 0)
            if shape and declared[name][axis] == -1:
                batch_size = shape[axis]
                break
        shapes = {name: tuple(batch_size if size == -1 else size for size in shape) for name, shape in declared.items()}
        return shapes | self._given_shapes

    def with_dynamic_batch(self, batch_size: int) -> tuple[dict[str, Shape], dict[str, int]] | None:
        """Return the inputs' shapes and batch axes, if each input is dynamic along the axis that likely has the batch.

        That is axis 0, or the one in `batch_axis`. Only a build can confirm it.
        """
        shapes = self.static_shapes(batch_size)
        names = [name for name, shape in shapes.items() if shape]
        axes = {name: self._given_axes.get(name, self._given_axes.get(names[0], 0)) for name in names}
        for name, axis in axes.items():
            is_dynamic = axis < len(shapes[name]) and self._source.is_dynamic(name, axis)
            if not is_dynamic or self._unsized_axes.get(name, [axis]) != [axis]:
                return None
        if len({shapes[name][axis] for name, axis in axes.items()}) != 1:
            return None
        return shapes | {name: ops.with_sizes(shapes[name], [axis], [batch_size]) for name, axis in axes.items()}, axes

    def as_declared(self) -> Graph:
        """Build the graph with the source's own batch size, or with 1 if that is dynamic."""
        return self._find_batch_axes(self._build(self.static_shapes(1)), None)

    def for_training(self, batch_size: int) -> Graph:
        """Build the graph for `batch_size`, even if the source was exported for another."""
        graph = self._find_batch_axes(self._build(self.static_shapes(batch_size)), batch_size)
        graph = self._rebuild_dynamic_batch(graph, batch_size)
        old_size = batch.batch_size_of(graph)
        if old_size == batch_size or not graph.batch_axes:
            return _with_inferred_batch_size(graph)
        try:
            return batch.with_batch_size(graph, batch_size)
        except ModelError as error:
            raise ModelError(
                f"its batch size of {old_size} cannot be changed to {batch_size}: {error}. "
                f"Export it with a dynamic batch axis, or with a batch of {batch_size}"
            ) from None

    def for_inference(self) -> Graph:
        """Build the graph with 1 for a dynamic batch size. Running samples one by one must not change their results."""
        batched = None
        if self.static_shapes(1) != self.static_shapes(3):
            with contextlib.suppress(ModelError):  # A source may declare a dynamic batch size, and yet fit only one.
                batched = self._source.build(self.static_shapes(3))
        graph = self._for_single_sample(self._find_batch_axes(batched, None)) if batched else self.as_declared()
        return _with_inferred_batch_size(graph)

    def _for_single_sample(self, batched: Graph) -> Graph:
        single = self._rebuild_dynamic_batch(batched, 1)
        # NumPy cannot run a .ms file's native nodes, which take the batch first anyway.
        with contextlib.suppress(UnsupportedError):
            if batched.batch_independent:
                pair = self._rebuild_dynamic_batch(batched, 2)
                if _literal_ranges(batched) == _literal_ranges(pair):
                    return single
            if not batch.agree_per_sample(single, batched):
                raise self._not_a_batch_error(next(iter(self._unsized_axes)))
        return single

    def _build(self, shapes: Mapping[str, Shape]) -> Graph:
        """Build the source. If that fails, the likely cause is a dynamic axis that was wrongly taken for the batch."""
        try:
            axis = self._changed_static_batch_axis(shapes)
            return self._source.build(shapes) if axis is None else self._build_with_changed_batch(shapes, axis)
        except ModelError:
            for name, axes in self._unsized_axes.items():
                if axes != [self._given_axes.get(name, 0)]:
                    raise self._missing_shape_error(name) from None
            raise

    def _changed_static_batch_axis(self, shapes: Mapping[str, Shape]) -> int | None:
        """Return the first input's batch axis, if the source has a static size there and `shapes` has another."""
        name = next((name for name, shape in shapes.items() if shape), None)
        if name is None:
            return None
        shape, declared = shapes[name], self._source.shapes[name]
        changed = [i for i, size in enumerate(shape) if size != declared[i] and not self._source.is_dynamic(name, i)]
        if name in self._given_axes:
            return self._given_axes[name] if self._given_axes[name] in changed else None
        if len(declared) == 3 and declared[:2] == (1, 1) and shape[1] == 1:
            return None  # This may be one step of a time-first sequence, which is to get more steps.
        if len(declared) > 2 and changed == [1] and declared[0] > 1 and declared[1] == 1:
            return 1  # This is a time-first sequence that was exported for one sample.
        return 0 if 0 in changed else None

    def _build_with_changed_batch(self, shapes: Mapping[str, Shape], axis: int) -> Graph:
        """Build a source for another batch size than its static one.

        The old size may stand in its slices and reshapes, where it would mix the samples. So unless a direct build
        keeps them independent, the source is built for its own size, and that graph is resized.
        """
        with contextlib.suppress(ModelError):
            direct = self._source.build(shapes)
            if batch.with_batch_axes(direct, axis, self._given_axes).batch_independent:
                return direct
        first_input = next(name for name, shape in shapes.items() if shape)
        old_size = self._source.shapes[first_input][axis]
        new_size = shapes[first_input][axis]
        old_shapes = {}
        for name, shape in shapes.items():
            sizes = zip(self._source.shapes[name], shape, strict=True)
            old_shapes[name] = tuple(old if (old, new) == (old_size, new_size) else new for old, new in sizes)
        original = batch.with_batch_axes(self._source.build(old_shapes), axis, self._given_axes)
        if original.batch_independent is not None:
            resized = batch.with_batch_size(original, new_size)
            if all(x.shape == shapes[x.name] for x in resized.inputs):
                return resized
        direct = self._source.build(shapes)
        with contextlib.suppress(UnsupportedError):  # NumPy cannot run native nodes.
            if old_size == 1 and not batch.agree_per_sample(original, replace(direct, batch_axes=original.batch_axes)):
                raise ModelError(
                    f"it is made for a batch of 1, and mixes the {new_size} samples that {Option.INPUT_SHAPES} gives "
                    f"{first_input!r}. Export it with a dynamic batch axis"
                )
        return direct

    def _find_batch_axes(self, graph: Graph, batch_size: int | None) -> Graph:
        """Return the graph with its `batch_axes`. Axis 0 holds the batch, unless it gets mixed and another does not."""
        first = next((x for x in graph.inputs if x.rank), None)
        if first is None:
            return graph
        result = batch.with_batch_axes(graph, self._given_axes.get(first.name, 0), self._given_axes)
        if result.batch_independent is None and first.name not in self._given_axes:
            axis_0_fits = first.shape[0] == batch_size and not batch.mixes_samples(result)
            if not axis_0_fits:
                result = self._try_other_batch_axes(graph, first, batch_size) or result
        if result.batch_independent and batch.batch_size_of(result) == 1:
            result = self._with_dynamic_axes_as_batch(result, first) or result
        for name, (axis,) in self._unsized_axes.items():
            if name in result.batch_axes and axis != result.batch_axes[name]:
                raise self._not_a_batch_error(name) if axis == 0 else self._missing_shape_error(name)
        return result

    def _with_dynamic_axes_as_batch(self, graph: Graph, first: Value) -> Graph | None:
        """With one sample, a state of shape (layers, batch, units) also passes for an input that all samples share."""
        missing = {name: axis for name, (axis,) in self._unsized_axes.items() if name not in graph.batch_axes}
        if not missing:
            return None
        result = batch.with_batch_axes(graph, graph.batch_axes[first.name], {**graph.batch_axes, **missing})
        return result if result.batch_independent else None

    def _try_other_batch_axes(self, graph: Graph, first: Value, batch_size: int | None) -> Graph | None:
        """Return the graph with the batch along a later axis of its `first` input, or None if none fits."""
        candidates = {axis: batch.with_batch_axes(graph, axis, self._given_axes) for axis in range(1, first.rank)}
        independent = [axis for axis, candidate in candidates.items() if candidate.batch_independent]

        def is_plausible(axis: int) -> bool:
            return batch_size in (None, first.shape[axis]) or self._unsized_axes.get(first.name) == [axis]

        fitting = [axis for axis in independent if is_plausible(axis)]
        if not fitting and not is_plausible(0):
            fitting = independent
        if independent and batch_size and len(fitting) != 1:
            raise ModelError(
                f"it mixes the entries along axis 0 of {first.name!r} and keeps those along axis {independent[0]} "
                f"apart, so either may hold the batch. Pass {Option.BATCH_AXIS}"
            )
        return candidates[fitting[0]] if fitting else None

    def _rebuild_dynamic_batch(self, graph: Graph, batch_size: int) -> Graph:
        """Build again, with `batch_size` along those batch axes of `graph` that are dynamic in the source."""
        shapes = self.static_shapes(batch_size)
        for name, axis in graph.batch_axes.items():
            if name in shapes and self._source.is_dynamic(name, axis):
                shapes[name] = ops.with_sizes(shapes[name], [axis], [batch_size])
        if all(x.shape == shapes[x.name] for x in graph.inputs):
            return graph
        first_input = next(x.name for x in graph.inputs if x.rank)
        return batch.with_batch_axes(self._build(shapes), graph.batch_axes[first_input], graph.batch_axes)

    def _missing_shape_error(self, name: str) -> InputError:
        return InputError(
            f"Input {name!r} has the shape {self._source.shapes[name]}, with a dynamic dimension besides the batch. "
            f"Pass {Option.INPUT_SHAPE_OF.spell(name)} with every size."
        )

    def _not_a_batch_error(self, name: str) -> ModelError:
        return ModelError(
            f"its results depend on how many entries {name!r} has along its dynamic axis, so that is no batch. "
            f"Pass {Option.INPUT_SHAPE_OF.spell(name)} with every size"
        )


def _with_inferred_batch_size(graph: Graph) -> Graph:
    """Let each reshape infer the batch size, if the batch can be followed through the graph."""
    return graph if graph.batch_independent is None else batch.with_batch_size(graph, batch.batch_size_of(graph))


def _literal_ranges(graph: Graph) -> list[str]:
    """Summarize the graph's literals. The result differs between batch sizes if the graph computes with that size."""
    literals = (x.literal_data for y in graph.values() for x in y.inputs)
    return [f"{data.min()} {data.max()}" for data in literals if data is not None and data.size]


def _implied_shapes(source: Source, given_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shapes that follow from the given ones, such as a mask's, whose axes are named as its text's are."""
    sizes: dict[str | None, int] = {}
    for name in source.dynamic_axes.keys() & given_shapes:
        sizes.update(zip(source.dynamic_axes[name], given_shapes[name], strict=True))
    implied = {}
    for name, axis_names in source.dynamic_axes.items():
        declared = source.shapes[name]
        if name not in given_shapes and declared.count(-1) > 1 and sizes.keys() >= set(axis_names) - {None}:
            implied[name] = tuple(sizes[axis] if axis else n for axis, n in zip(axis_names, declared, strict=True))
    return implied


def parse_input_shapes(argument: object, declared: Mapping[str, Shape]) -> dict[str, Shape]:
    if argument is None:
        return {}
    if not isinstance(argument, Mapping) or not all(isinstance(shape, Sequence) for shape in argument.values()):
        raise InputTypeError(f"input_shapes must be a dict of shapes by input name, got {argument!r}.")
    shapes = {
        name: tuple(check_integer(f"A size of {name!r}", n, 1) for n in shape) for name, shape in argument.items()
    }
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(
                f"{Option.INPUT_SHAPES} names {name!r}, which is no input. {suggest_names(name, declared)}"
            )
        if len(shape) != len(declared[name]):
            raise InputError(f"Input {name!r} has the shape {declared[name]}, and {Option.INPUT_SHAPES} gives {shape}.")
    return shapes


def _parse_batch_axis(argument: object, declared: Mapping[str, Shape]) -> dict[str, int]:
    """Return the batch axes by input name. A single number is for the first input that is no scalar."""
    if argument is None:
        return {}
    first_input = next((name for name, shape in declared.items() if shape), "")
    axes = argument if isinstance(argument, Mapping) else {first_input: argument}
    for name in axes:
        if name not in declared:
            raise InputError(f"batch_axis names {name!r}, which is no input. {suggest_names(name, declared)}")
    return {
        name: check_integer(f"The batch axis of {name!r}", axis, 0, len(declared[name]) - 1)
        for name, axis in axes.items()
    }

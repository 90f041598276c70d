"""Builds a source for the sizes that it is to have, and finds out which of its axes holds the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.arguments import suggestion, whole_number
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.passes import batch
from mslite_train.errors import InputError, InputTypeError, ModelError, UnsupportedError


class Sizing:
    """It takes the `input_shapes` and the `batch_axis` that a user gave."""

    def __init__(self, source: Source, shapes: object, axes: object) -> None:
        self._source, self._given, self._axes = (
            source,
            _parse_shapes(shapes, source.shapes),
            _parse_axes(axes, source.shapes),
        )
        self._given |= _implied(source, self._given)
        self._open = {
            name: [axis for axis, size in enumerate(shape) if size == -1]
            for name, shape in source.shapes.items()
            if name not in self._given and -1 in shape
        }

    def _ask_for_shape(self, name: str) -> InputError:
        return InputError(
            f"Input {name!r} has the shape {self._source.shapes[name]}, with an open size besides the batch. "
            f"Pass input_shapes={{{name!r}: (...)}} with every size."
        )

    def closed(self, rows: int) -> dict[str, Shape]:
        """With that size for each open axis, unless the user gave one for an open batch."""
        declared = self._source.shapes
        for name in (name for name, axes in self._open.items() if len(axes) > 1):
            raise self._ask_for_shape(name)
        given = ((shape, self._axes.get(name, 0), declared[name]) for name, shape in self._given.items() if shape)
        rows = next((shape[axis] for shape, axis, own in given if own[axis] == -1), rows)
        return {name: tuple(rows if n == -1 else n for n in shape) for name, shape in declared.items()} | self._given

    def _built(self, shapes: Mapping[str, Shape]) -> Graph:
        try:
            return self._with_given_batch(shapes)
        except ModelError:
            for name in (name for name, axes in self._open.items() if axes != [self._axes.get(name, 0)]):
                raise self._ask_for_shape(name) from None
            raise

    def _static_batch_axis(self, shapes: Mapping[str, Shape]) -> int | None:
        """The batch axis of the first input, if the source has a static size there and `shapes` has another."""
        name = next((name for name, shape in shapes.items() if shape), None)
        if name is None:
            return None
        declared = self._source.shapes[name]
        changed = [
            at for at, size in enumerate(shapes[name]) if size != declared[at] and not self._source.is_dynamic(name, at)
        ]
        if name in self._axes:
            return self._axes[name] if self._axes[name] in changed else None
        if len(declared) == 3 and declared[:2] == shapes[name][1:2] * 2 == (1, 1):
            return None  # This may be one step of a time-first sequence, which is to get more steps.
        if len(declared) > 2 and changed == [1] and declared[0] > declared[1] == 1:
            return 1
        return 0 if 0 in changed else None

    def _with_given_batch(self, shapes: Mapping[str, Shape]) -> Graph:
        """A source with a static batch may have that size in its slices and reshapes, where it would mix samples."""
        build, axis = self._source.build, self._static_batch_axis(shapes)
        if axis is None:
            return build(shapes)
        with contextlib.suppress(ModelError):
            if batch.batched_along(direct := build(shapes), axis, self._axes).batch_independent:
                return direct
        first = next(name for name, shape in shapes.items() if shape)
        old, new = self._source.shapes[first][axis], shapes[first][axis]
        stored = {
            name: tuple(
                old if (own, n) == (old, new) else n for own, n in zip(self._source.shapes[name], shape, strict=True)
            )
            for name, shape in shapes.items()
        }
        model = batch.batched_along(build(stored), axis, self._axes)
        if model.batch_independent is not None:
            grown = batch.with_batch_size(model, new)
            if all(x.shape == shapes[x.name] for x in grown.inputs):
                return grown
        direct = build(shapes)
        with contextlib.suppress(UnsupportedError):  # NumPy cannot run native nodes.
            if old == 1 and not batch.agree_row_by_row(model, replace(direct, batch_axes=model.batch_axes)):
                raise ModelError(
                    f"it is made for a batch of 1, and mixes the {new} samples that input_shapes gives {first!r}. "
                    "Export it with a dynamic batch axis"
                )
        return direct

    def _batched(self, graph: Graph, rows: int | None) -> Graph:
        """The first axis holds the batch, unless its entries get mixed and those of another do not."""
        first = next((x for x in graph.inputs if x.rank), None)
        found = batch.batched_along(graph, self._axes.get(first.name, 0) if first else 0, self._axes)
        settled = not first or first.name in self._axes or (first.shape[0] == rows and not batch.mixes_rows(found))
        if first and found.batch_independent is None and not settled:
            trials = {axis: batch.batched_along(graph, axis, self._axes) for axis in range(1, first.rank)}
            others = [axis for axis, trial in trials.items() if trial.batch_independent]
            likely = [
                axis
                for axis in range(first.rank)
                if rows in (first.shape[axis], None) or self._is_open(first.name, axis)
            ]
            chosen = [axis for axis in others if axis in likely] or ([] if 0 in likely else others)
            if others and rows and len(chosen) != 1:
                raise ModelError(
                    f"it mixes the entries along axis 0 of {first.name!r} and keeps those along axis {others[0]} "
                    "apart, so either may hold the batch. Pass batch_axis="
                )
            found = trials[chosen[0]] if chosen else found
        for name, (axis,) in self._open.items():
            if name in found.batch_axes and axis != found.batch_axes[name]:
                if axis:
                    raise self._ask_for_shape(name)
                raise self._open_axis_is_no_batch(name)
        return found

    def _is_open(self, name: str, axis: int) -> bool:
        return self._open.get(name) == [axis]

    def _open_axis_is_no_batch(self, name: str) -> ModelError:
        return ModelError(
            f"its results depend on how many entries {name!r} has along its open axis, so that is no batch. "
            f"Pass input_shapes={{{name!r}: (...)}} with every size"
        )

    def as_declared(self) -> Graph:
        return self._batched(self._built(self.closed(1)), None)

    def _at(self, model: Graph, rows: int) -> Graph:
        """Built again, with `rows` along those batch axes of `model` that the source leaves open."""
        shapes = self.closed(rows)
        for name, axis in model.batch_axes.items():
            if name in shapes and self._source.is_dynamic(name, axis):
                shapes[name] = (*shapes[name][:axis], rows, *shapes[name][axis + 1 :])
        if all(x.shape == shapes[x.name] for x in model.inputs):
            return model
        first = next(x.name for x in model.inputs if x.rank)
        return batch.batched_along(self._built(shapes), model.batch_axes[first], model.batch_axes)

    def for_training(self, rows: int) -> Graph:
        graph = self._at(self._batched(self._built(self.closed(rows)), rows), rows)
        old = batch.batch_size_of(graph)
        if old == rows or not graph.batch_axes:
            return graph if graph.batch_independent is None else batch.with_batch_size(graph, old)
        try:
            return batch.with_batch_size(graph, rows)
        except ModelError as error:
            raise ModelError(
                f"its batch size of {old} cannot be changed to {rows}: {error}. "
                f"Export it with a dynamic batch axis, or with a batch of {rows}"
            ) from None

    def for_inference(self) -> Graph:
        """An open batch size becomes 1, if running the rows one by one gives the same as running them together."""
        several = None
        if self.closed(1) != self.closed(3):
            with contextlib.suppress(ModelError):  # A source may leave its batch size open, and fit only one.
                several = self._source.build(self.closed(3))
        graph = self._one_row_of(self._batched(several, None)) if several else self.as_declared()
        return graph if graph.batch_independent is None else batch.with_batch_size(graph, batch.batch_size_of(graph))

    def _one_row_of(self, several: Graph) -> Graph:
        one = self._at(several, 1)
        with contextlib.suppress(UnsupportedError):  # Native nodes take the batch first.
            proven = several.batch_independent and _numbers_in(several) == _numbers_in(self._at(several, 2))
            if not (proven or batch.agree_row_by_row(one, several)):
                raise self._open_axis_is_no_batch(next(iter(self._open)))
        return one


def _implied(source: Source, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Such as a mask's shape, whose axes are named as those of its text are."""
    axes = source.dynamic_axes
    sizes = {label: n for name in axes.keys() & given for label, n in zip(axes[name], given[name], strict=True)}
    return {
        name: tuple(sizes[label] if label else size for label, size in zip(labels, source.shapes[name], strict=True))
        for name, labels in axes.items()
        if name not in given and source.shapes[name].count(-1) > 1 and sizes.keys() >= set(labels) - {None}
    }


def _numbers_in(graph: Graph) -> list[str]:
    """They differ between two batch sizes if the graph computes with its batch size."""
    literals = (x.literal_data for y in graph.values() for x in y.inputs if x.literal_data is not None and x.size)
    return [f"{data.min()} {data.max()}" for data in literals]


def _parse_shapes(given: object, declared: Mapping[str, Shape]) -> dict[str, Shape]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(shape, Sequence) for shape in given.values()):
        raise InputTypeError(f"input_shapes must be a dict of shapes by input name, got {given!r}.")
    shapes = {name: tuple(whole_number(f"A size of {name!r}", n, 1) for n in shape) for name, shape in given.items()}
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(f"input_shapes names {name!r}, which is no input. {suggestion(name, declared)}")
        if len(shape) != len(declared[name]):
            raise InputError(f"Input {name!r} has the shape {declared[name]}, and input_shapes gives {shape}.")
    return shapes


def _parse_axes(given: object, declared: Mapping[str, Shape]) -> dict[str, int]:
    """One number is for the first input that has axes."""
    if given is None:
        return {}
    axes = given if isinstance(given, Mapping) else {next((name for name in declared if declared[name]), ""): given}
    for name in (name for name in axes if name not in declared):
        raise InputError(f"batch_axis names {name!r}, which is no input. {suggestion(name, declared)}")
    return {
        name: whole_number(f"The batch axis of {name!r}", axis, 0, len(declared[name]) - 1)
        for name, axis in axes.items()
    }

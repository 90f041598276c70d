"""Joins the programs of one model for several sizes into one for any.

The graph knows concrete sizes only. So a model is built for a few unrelated ones, and each constant that differs
between those trials is computed from the sizes of tensors instead. A *size* here is a tuple, with a number per trial.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler.backends.program import Labels, Node, Program, Tensor, holding
from mslite_train.compiler.ir import BOOL, FLOAT, Array, DType, Shape
from mslite_train.compiler.passes.folding import origin_of

Size: TypeAlias = tuple[int, ...]
Formula: TypeAlias = tuple[int, tuple[Size, ...], int]  # A factor, the sizes that it multiplies, and a term to add.

_LONGEST_LIST, _MOST_AXES = 64, 5


class StaticSizeError(Exception):
    """The trials follow no rule that is known here. The text is a clause."""


@dataclass(frozen=True)
class Dialect:
    """How a format computes with sizes. With `copies`, a 0 among a reshape's sizes stands for its input's.

    `nodes` has a function of the result and the inputs for each of: shape, gather, add, multiply, concat, tile, cumsum,
    reshape, cast, and prefix, which takes the given sizes from the start of each axis and fails if there are fewer.
    One that `wraps` would count a negative place from the end, where a short input should be an error.
    One that `trains` has one batch size, and also has divide, to compute single numbers such as one over a count.
    """

    dtype: DType
    reshape: str
    copies: bool
    nodes: Mapping[str, Callable[..., Sequence[Node]]]
    wraps: bool = False
    trains: bool = False


def _varies(size: Size) -> bool:
    return len(set(size)) > 1


def _sizes(shapes: Sequence[Shape]) -> list[Size]:
    if len({len(shape) for shape in shapes}) > 1:
        raise StaticSizeError("its number of axes depends on the sizes")
    return list(zip(*shapes, strict=True))


def _products(known: Sequence[Size]) -> Iterator[tuple[Size, ...]]:
    for count in (1, 2, 3):
        yield from itertools.combinations_with_replacement(known[: 200 // count**2], count)


def formulas(size: Size, known: Sequence[Size]) -> Iterator[Formula]:
    """The simplest first."""
    wanted = np.array(size)
    if size in known:
        yield 1, (size,), 0
    for factors in _products(known):
        product = np.prod(factors, 0)
        if (wanted == wanted[0] // product[0] * product).all():
            yield int(wanted[0] // product[0]), factors, 0
    for other in (other for other in known if len(set(other)) > 2):
        at = next(at for at, number in enumerate(other) if number != other[0])
        slope = (size[at] - size[0]) // (other[at] - other[0])
        if not _varies(rest := tuple((wanted - slope * np.array(other)).tolist())):
            yield slope, (other,), rest[0]


def _are_equal(arrays: Sequence[Array]) -> bool:
    first = arrays[0]
    return all(a is first or np.array_equal(a, first, equal_nan=first.dtype.kind == "f") for a in arrays[1:])


def _head(array: Array, axis: int) -> Array:
    return array[(slice(None),) * axis + (slice(1),)]


class _Merger:
    def __init__(self, dialect: Dialect, batch: Size) -> None:
        self._dialect, self._batch, self.nodes = dialect, batch, list[Node]()
        self.sizes: dict[Tensor, list[Size]] = {}
        self.known: dict[Size, tuple[Tensor, int]] = {}  # Where a size can be read.
        self._made: dict[object, Tensor] = {}
        self._name = ""

    def note(self, x: Tensor, shapes: Sequence[Shape]) -> None:
        self.sizes[x] = _sizes(shapes)
        for axis, size in enumerate(self.sizes[x]):
            if _varies(size):
                self.known.setdefault(size, (x, axis))

    def _emit(self, kind: str, shapes: Sequence[Shape], *inputs: Tensor, dtype: DType | None = None) -> Tensor:
        key = kind, inputs, dtype
        if key not in self._made:
            own = inputs[0].dtype if dtype is None else dtype
            self._made[key] = y = Tensor(shapes[0], own, quant_params=inputs[0].quant_params if dtype is None else None)
            self.sizes[y] = _sizes(shapes)
            self.nodes += self._dialect.nodes[kind](y, *inputs)
        return self._made[key]

    def _numbers(self, numbers: Sequence[int]) -> Tensor:
        return self._made.setdefault(tuple(numbers), holding(numbers, self._dialect.dtype))

    def _read(self, size: Size) -> Tensor:
        x, axis = self.known[size]
        shape = self._emit("shape", [(len(x.shape),)], x, dtype=self._dialect.dtype)
        return self._emit("gather", [(1,)], shape, self._numbers([axis]))

    def _size(self, size: Size) -> Tensor:
        if not _varies(size):
            return self._numbers(size[:1])
        if not (formula := next(formulas(size, list(self.known)), None)):
            raise StaticSizeError(f"its layer {self._name!r} computes with a size in a way that cannot be followed")
        factor, sizes, term = formula
        y, *others = [*map(self._read, sizes), *[self._numbers([factor])] * (factor != 1)]
        for other in others:
            y = self._emit("multiply", [(1,)], y, other)
        y = self._emit("add", [(1,)], y, self._numbers([term])) if term else y
        if self._dialect.wraps and min(factor, term) < 0 <= min(size):  # That fails for a negative number.
            return self._emit("shape", [(1,)], self._emit("tile", [(n,) for n in size], self._numbers([1]), y))
        return y

    def _list(self, sizes: Sequence[Size]) -> Tensor:
        parts: list[Tensor] = []
        for varies, group in itertools.groupby(sizes, _varies):
            run = list(group)
            parts += map(self._size, run) if varies else [self._numbers([size[0] for size in run])]
        return parts[0] if len(parts) == 1 else self._emit("concat", [(len(sizes),)], *parts)

    def _target(self, sizes: Sequence[Size], own: Sequence[Size] = ()) -> Tensor:
        """For a reshape of a tensor that has its `own` sizes."""
        copied = [self._dialect.copies and tuple(own[at : at + 1]) == (size,) for at, size in enumerate(sizes)]
        target = [(0,) if same and _varies(size) else size for size, same in zip(sizes, copied, strict=True)]
        unread = sorted((at for at, size in enumerate(target) if _varies(size)), key=lambda at: sizes[at] in self.known)
        return self._list([(-1,) if at in unread[:1] else size for at, size in enumerate(target)])

    def _reshape(self, x: Tensor, shapes: Sequence[Shape]) -> Tensor:
        return self._emit("reshape", shapes, x, self._target(_sizes(shapes)))

    def _cast(self, x: Tensor, dtype: DType, shapes: Sequence[Shape]) -> Tensor:
        return x if x.dtype == dtype else self._emit("cast", shapes, x, dtype=dtype)

    def _table(self, arrays: Sequence[Array], like: Tensor, *, stored: bool = True) -> Tensor:
        """A tensor that has each of those arrays in its trial. Only with `stored` may it be the start of a long one."""
        shapes, dtype = [a.shape for a in arrays], arrays[0].dtype
        sizes = _sizes(shapes)
        axes = [axis for axis, size in enumerate(sizes) if _varies(size)]
        if not axes and _are_equal(arrays):
            # Such as a class token, once its copies for each row are one again.
            origin = like.value and like.name and origin_of(like.value)
            name = origin.name if origin and np.array_equal(np.asarray(origin.data), arrays[0]) else like.name
            return replace(like, name=name, shape=shapes[0], dtype=dtype, data=arrays[0])
        if dtype == BOOL:
            return self._cast(self._table([a.astype(FLOAT) for a in arrays], holding(0)), BOOL, shapes)
        for axis in axes:
            if all(a.strides[axis] == 0 or (a == _head(a, axis)).all() for a in arrays):
                repeats = self._list([size if at == axis else (1,) for at, size in enumerate(sizes)])
                head = self._table([_head(a, axis) for a in arrays], like, stored=stored)
                return self._emit("tile", shapes, head, repeats)
        if not like.value or like.value.literal_data is not None:
            with np.errstate(invalid="ignore"), contextlib.suppress(StaticSizeError):
                whole = [a.astype(self._dialect.dtype) for a in arrays]
                if not like.quant_params and all((a == b).all() for a, b in zip(arrays, whole, strict=True)):
                    return self._cast(self._counted(whole, axes), dtype, shapes)
        if self._dialect.trains and all(a.size == 1 for a in arrays):
            return self._quotient(arrays)
        return self._prefix(arrays, like, axes if stored else ())

    def _quotient(self, arrays: Sequence[Array]) -> Tensor:
        shapes, numbers = [a.shape for a in arrays], np.array([a.item() for a in arrays])
        for factors in _products(list(self.known)):
            if np.allclose(top := numbers * (size := np.prod(factors, 0)), top[0], 1e-6, 0):
                count = self._cast(self._size(tuple(size.tolist())), FLOAT, shapes)
                return self._emit("divide", shapes, holding(np.full(shapes[0], top[0], FLOAT)), count)
        raise StaticSizeError(f"its layer {self._name!r} has a number that was computed for one size")

    def _counted(self, arrays: Sequence[Array], axes: Sequence[int]) -> Tensor:
        """For whole numbers: a list of sizes, or places that rise in even steps."""
        shapes, plain = [a.shape for a in arrays], holding(0)
        if not axes and arrays[0].size <= _LONGEST_LIST:
            listed = self._list(_sizes([tuple(a.ravel().tolist()) for a in arrays]))
            return listed if len(shapes[0]) <= 1 else self._reshape(listed, shapes)
        for axis in axes:
            steps = [np.unique(np.diff(a, axis=axis)) for a in arrays]
            if all(len(step) == 1 for step in steps):
                rises = self._steps(shapes, axis, tuple(int(step[0]) for step in steps))
                return self._emit("add", shapes, rises, self._table([_head(a, axis) for a in arrays], plain))
        for axis, known, order in itertools.product(axes if len(shapes[0]) < _MOST_AXES else (), self.known, (1, -1)):
            if all(shape[axis] > n and not shape[axis] % n for shape, n in zip(shapes, known, strict=True)):
                pairs = zip(arrays, known, strict=True)
                split = [a.reshape(*a.shape[:axis], *(n, -1)[::order], *a.shape[axis + 1 :]) for a, n in pairs]
                with contextlib.suppress(StaticSizeError):
                    return self._reshape(self._table(split, plain, stored=self._dialect.trains), shapes)
        raise StaticSizeError

    def _steps(self, shapes: Sequence[Shape], axis: int, step: Size) -> Tensor:
        """Zero and its multiples, along that axis."""
        lines = [(shape[axis],) for shape in shapes]
        ones = self._emit("tile", lines, self._numbers([1]), self._size(_sizes(lines)[0]))
        places = self._emit("add", lines, self._emit("cumsum", lines, ones), self._numbers([-1]))
        places = places if set(step) == {1} else self._emit("multiply", lines, places, self._size(step))
        thin = [tuple(n if at == axis else 1 for at, n in enumerate(shape)) for shape in shapes]
        return places if thin == lines else self._reshape(places, thin)

    def _prefix(self, arrays: Sequence[Array], like: Tensor, axes: Sequence[int]) -> Tensor:
        """For the start of a table of positions, or of a mask. The table ends where the model's or the trials' does."""
        shapes, largest = [a.shape for a in arrays], max(arrays, key=lambda a: a.size)
        sizes, tables = _sizes(shapes), [largest]
        if like.value and not like.quant_params and (whole := origin_of(like.value).data) is not None:
            with contextlib.suppress(ValueError):
                stretched = [-1 if axis in axes else size for axis, size in enumerate(largest.shape)]
                tables.insert(0, whole if whole.ndim == largest.ndim else whole.reshape(stretched))
        by_batch = any(self._batch in next(formulas(sizes[axis], list(self.known)), (0, (), 0))[1] for axis in axes)
        for table in tables if axes and not by_batch else ():
            if all(_are_equal([table[tuple(map(slice, a.shape))], a]) for a in arrays):
                key = table.shape, table.dtype, like.name, like.quant_params, table.tobytes()
                stored = self._made.setdefault(key, replace(like, shape=table.shape, dtype=table.dtype, data=table))
                return self._emit("prefix", shapes, stored, self._list(sizes))
        raise StaticSizeError(f"its layer {self._name!r} has a constant that was computed for one size")

    def checked(self, x: Tensor) -> Tensor:
        """A copy, whose making fails if `x` has other sizes along its closed axes."""
        shapes = [x.shape, tuple(n + bool(label) for n, label in itertools.zip_longest(x.shape, x.labels))]
        self.note(x, shapes)
        y = self._emit("reshape", shapes, x, self._list(self.sizes[x]))
        y.labels = x.labels
        if not self._dialect.copies:  # Else it would be joined with a reshape that follows.
            (y := self._emit("concat", shapes, y)).labels = x.labels
        return y

    def add(self, nodes: Sequence[Node], places: Sequence[Mapping[Tensor, int]]) -> None:
        """`nodes` has the same node of each trial. `places` numbers each trial's tensors that are no constants."""
        first = nodes[0]
        self._name = first.name

        def outline(node: Node, numbers: Mapping[Tensor, int]) -> Any:
            return (
                node.op,
                node.attrs,
                [numbers.get(x, (x.dtype, x.quant_params)) for x in (*node.inputs, *node.outputs)],
            )

        if any(outline(node, own) != outline(first, places[0]) for node, own in zip(nodes, places, strict=True)):
            raise StaticSizeError(f"its layer {first.name!r} is not the same at every size")
        inputs = list(first.inputs)
        for position, x in enumerate(first.inputs):
            arrays = [data for node in nodes if (data := node.inputs[position].data) is not None]
            if position == 1 and first.op == self._dialect.reshape:
                own, result = ([getattr(node, side)[0].shape for node in nodes] for side in ("inputs", "outputs"))
                inputs[1] = self._target(_sizes(result), _sizes(own)) if result[0] else x
            elif arrays and not _are_equal(arrays):
                if not (first.outputs[0].shape or self._dialect.trains):
                    raise StaticSizeError(f"its layer {first.name!r} computes a single number from a size")
                if (key := tuple(node.inputs[position] for node in nodes)) not in self._made:
                    self._made[key] = self._table(arrays, x)
                inputs[position] = self._made[key]
        self.nodes.append(replace(first, inputs=inputs))
        for position, y in enumerate(first.outputs):
            self.note(y, [node.outputs[position].shape for node in nodes])


def _merger_of(trials: Sequence[Program], dialect: Dialect, batch: Size) -> _Merger:
    if len({len(trial.nodes) for trial in trials}) > 1:
        rows = itertools.zip_longest(*(trial.nodes for trial in trials))
        node = next(filter(None, next(row for row in rows if len({node and node.op for node in row}) > 1)))
        raise StaticSizeError(f"its nodes depend on the sizes at the layer {node.name!r}")
    merger = _Merger(dialect, batch)
    for inputs in zip(*(trial.inputs for trial in trials), strict=True):
        merger.note(inputs[0], [x.shape for x in inputs])
    places = [{x: at for at, x in enumerate(x for x in trial.tensors() if x.data is None)} for trial in trials]
    for nodes in zip(*(trial.nodes for trial in trials), strict=True):
        merger.add(nodes, places)
    return merger


def merged_nodes(trials: Sequence[Program], dialect: Dialect) -> list[Node]:
    """For trials of one batch size: the first one's nodes, among those that compute their constants. Raises Closed."""
    return _merger_of(trials, dialect, ()).nodes


def merged(
    trials: Sequence[Program], dialect: Dialect, labels: Sequence[Labels], defaults: Sequence[Shape], batch: Size
) -> Program:
    """Raises Closed. Each input has its `labels`, and a default shape, which the other tensors' shapes follow.

    `batch` is the number of rows in each trial.
    """
    merger, first = _merger_of(trials, dialect, batch), trials[0]
    read = ((size, first.inputs.index(x), axis) for size, (x, axis) in merger.known.items() if x in first.inputs)
    given = {size: (labels[at][axis], defaults[at][axis]) for size, at, axis in read}
    found = dict(given)
    for size in {size: None for sizes in merger.sizes.values() for size in sizes if _varies(size)}:
        if size not in found:
            factor, factors, term = next(formulas(size, list(given)), (size[0], (), 0))
            found[size] = f"size_{len(found)}", factor * int(np.prod([given[other][1] for other in factors])) + term
    for x, sizes in merger.sizes.items():
        x.labels = tuple(found[size][0] if _varies(size) else None for size in sizes)
        x.shape = tuple(found[size][1] if _varies(size) else size[0] for size in sizes)
    return replace(first, nodes=merger.nodes).pruned()


def with_sizes_checked(program: Program, dialect: Dialect, inputs: Sequence[Tensor]) -> Program:
    """MindSpore Lite and LiteRT let an app resize any axis, whatever the file says."""
    nodes, copies = list[Node](), dict[Tensor, Tensor]()
    for x in inputs:
        copies[x] = (merger := _Merger(dialect, ())).checked(x)
        nodes += merger.nodes
    nodes += (replace(node, inputs=[copies.get(x, x) for x in node.inputs]) for node in program.nodes)
    return replace(program, nodes=nodes)

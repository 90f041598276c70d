"""Writes nodes that compute, at run time, a constant that depends on the model's input sizes.

`dynamic_sizes.py` compares the programs of a few sample builds, and comes here with each constant that differs between
them, such as a reshape's target, a range of positions or a causal mask. Throughout, `shapes` and `arrays` have an entry
for each build, and so does a `Size`. A single entry, as in the size `(1,)`, stands for all builds. The new tensors have
the shapes of the first build.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mslite_train.compiler.backends.program import Node, Tensor, constant_tensor
from mslite_train.compiler.backends.size_formulas import (
    Size,
    StaticSizeError,
    candidate_factors,
    fit_formula,
    is_dynamic,
    sizes_of,
)
from mslite_train.compiler.ir import BOOL, FLOAT, Array, DType, Shape
from mslite_train.compiler.passes.folding import unfolded_constant_of

_MAX_LIST_LENGTH = 64  # A longer array is not computed entry by entry.
_MAX_RANK = 5  # An array's axes are split up to this rank, in search of a pattern.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a file format computes with sizes.

    `operations` has a function `(output, *inputs) -> nodes` for each of: shape, gather, add, multiply, concat, tile,
    cumsum, reshape, cast and prefix. Prefix takes the given sizes from the start of each axis, and fails if an axis is
    shorter.
    """

    dtype: DType  # The integer type of sizes.
    operations: Mapping[str, Callable[..., Sequence[Node]]]
    reshape_op: str | None = None  # The operator whose second input is a target shape, which may have a -1.
    zero_copies_size: bool = False  # Whether a 0 in such a target stands for the input's size along that axis.
    # Whether a negative index counts from the end. If so, a size that turns negative for a short input needs a check.
    wraps_negative_indices: bool = False
    is_training: bool = False  # A training file also has the operation divide, for numbers such as one over a count.


def single_node(op: str, *last_inputs: Tensor, **attrs: Any) -> Callable[..., list[Node]]:
    """Return an entry for `Dialect.operations` that is the one node `op`."""
    return lambda output, *inputs: [Node(op, [*inputs, *last_inputs], [output], attrs)]


def are_equal(arrays: Sequence[Array]) -> bool:
    first = arrays[0]
    equal_nan = first.dtype.kind == "f"
    return all(array is first or np.array_equal(array, first, equal_nan=equal_nan) for array in arrays[1:])


def _no_original() -> Tensor:
    """Return the `original` for arrays that replace no constant of the model: it has no name or quantization."""
    return constant_tensor(0)


def _first_slice(array: Array, axis: int) -> Array:
    return array[(slice(None),) * axis + (slice(1),)]


def _repeats_along(array: Array, axis: int) -> bool:
    return array.strides[axis] == 0 or bool((array == _first_slice(array, axis)).all())


def _split_axis(array: Array, axis: int, sizes: tuple[int, int]) -> Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])


class SizeNodes:
    """Appends the nodes to `nodes`. A constant that grows with `batch_size` is never cut from a stored table."""

    def __init__(self, dialect: Dialect, batch_size: Size | None = None) -> None:
        self.nodes: list[Node] = []
        self.sizes: dict[Tensor, list[Size]] = {}  # The size of each computed tensor along each axis.
        self.readable: dict[Size, tuple[Tensor, int]] = {}  # For each dynamic size, a tensor and an axis that have it.
        self.layer_name = ""  # For error messages.
        self._dialect = dialect
        self._batch_size = batch_size
        self._cache: dict[object, Tensor] = {}

    def register(self, x: Tensor, shapes: Sequence[Shape]) -> None:
        """Record a tensor of the model, whose sizes the nodes after it may read."""
        self.sizes[x] = sizes_of(shapes)
        for axis, size in enumerate(self.sizes[x]):
            if is_dynamic(size):
                self.readable.setdefault(size, (x, axis))

    def emit(self, operation: str, shapes: Sequence[Shape], *inputs: Tensor, dtype: DType | None = None) -> Tensor:
        """Add one of the dialect's operations, unless it exists. Without `dtype`, it keeps its first input's type."""
        key = operation, inputs, dtype
        if key not in self._cache:
            if dtype is None:
                output = Tensor(shapes[0], inputs[0].dtype, quant_params=inputs[0].quant_params)
            else:
                output = Tensor(shapes[0], dtype)
            self._cache[key] = output
            self.sizes[output] = sizes_of(shapes)
            self.nodes += self._dialect.operations[operation](output, *inputs)
        return self._cache[key]

    def _integers(self, numbers: Sequence[int]) -> Tensor:
        return self._cache.setdefault(tuple(numbers), constant_tensor(numbers, self._dialect.dtype))

    def _reshape(self, x: Tensor, shapes: Sequence[Shape]) -> Tensor:
        return self.emit("reshape", shapes, x, self.reshape_target(sizes_of(shapes)))

    def _cast(self, x: Tensor, dtype: DType, shapes: Sequence[Shape]) -> Tensor:
        return x if x.dtype == dtype else self.emit("cast", shapes, x, dtype=dtype)

    def _read_size(self, size: Size) -> Tensor:
        x, axis = self.readable[size]
        shape = self.emit("shape", [(len(x.shape),)], x, dtype=self._dialect.dtype)
        return self.emit("gather", [(1,)], shape, self._integers([axis]))

    def _compute_size(self, size: Size) -> Tensor:
        """Return a tensor whose one entry is `size`."""
        if not is_dynamic(size):
            return self._integers(size[:1])
        formula = fit_formula(size, list(self.readable))
        if not formula:
            raise StaticSizeError(
                f"its layer {self.layer_name!r} computes with a size in a way that cannot be followed"
            )
        result, *factors = [self._read_size(factor) for factor in formula.factors]
        if formula.coefficient != 1:
            factors.append(self._integers([formula.coefficient]))
        for factor in factors:
            result = self.emit("multiply", [(1,)], result, factor)
        if formula.offset:
            result = self.emit("add", [(1,)], result, self._integers([formula.offset]))
        could_turn_negative = min(formula.coefficient, formula.offset) < 0 <= min(size)
        if could_turn_negative and self._dialect.wraps_negative_indices:
            # Making a tensor of that length fails if the length is negative.
            ones = self.emit("tile", [(length,) for length in size], self._integers([1]), result)
            return self.emit("shape", [(1,)], ones)
        return result

    def size_list(self, sizes: Sequence[Size]) -> Tensor:
        """Return a tensor with one axis, whose entries are `sizes`."""
        parts: list[Tensor] = []
        for are_dynamic, run in itertools.groupby(sizes, is_dynamic):
            if are_dynamic:
                parts += [self._compute_size(size) for size in run]
            else:
                parts.append(self._integers([size[0] for size in run]))
        return parts[0] if len(parts) == 1 else self.emit("concat", [(len(sizes),)], *parts)

    def reshape_target(self, sizes: Sequence[Size], input_sizes: Sequence[Size] = ()) -> Tensor:
        """Return the target of a reshape from `input_sizes` to `sizes`, with 0 and -1 where they save nodes."""
        target = list(sizes)
        if self._dialect.zero_copies_size:
            for axis, (size, input_size) in enumerate(zip(sizes, input_sizes, strict=False)):
                if size == input_size and is_dynamic(size):
                    target[axis] = (0,)
        if dynamic_axes := [axis for axis, size in enumerate(target) if is_dynamic(size)]:
            # The -1 is best spent on a size that would need a formula.
            unreadable_axes = [axis for axis in dynamic_axes if sizes[axis] not in self.readable]
            target[(unreadable_axes or dynamic_axes)[0]] = (-1,)
        return self.size_list(target)

    def compute_constant(self, arrays: Sequence[Array], original: Tensor, *, may_store: bool = True) -> Tensor:
        """Return a tensor that equals each of `arrays` in its build. `original` is the constant that it replaces.

        With `may_store`, the last resort is to store a long table, and to take its start.
        """
        shapes = [array.shape for array in arrays]
        dtype = arrays[0].dtype
        sizes = sizes_of(shapes)
        dynamic_axes = [axis for axis, size in enumerate(sizes) if is_dynamic(size)]
        if not dynamic_axes and are_equal(arrays):
            return _static_constant(arrays[0], original)
        if dtype == BOOL:
            floats = self.compute_constant([array.astype(FLOAT) for array in arrays], _no_original())
            return self._cast(floats, BOOL, shapes)
        for axis in dynamic_axes:
            if all(_repeats_along(array, axis) for array in arrays):
                repeats = self.size_list([size if other == axis else (1,) for other, size in enumerate(sizes)])
                slices = [_first_slice(array, axis) for array in arrays]
                return self.emit("tile", shapes, self.compute_constant(slices, original, may_store=may_store), repeats)
        # Only a literal may be computed from its numbers, since those of a weight can change.
        is_weight = original.value and original.value.literal_data is None
        if not is_weight and not original.quant_params:
            with np.errstate(invalid="ignore"), contextlib.suppress(StaticSizeError):
                integers = [array.astype(self._dialect.dtype) for array in arrays]
                if all((array == rounded).all() for array, rounded in zip(arrays, integers, strict=True)):
                    return self._cast(self._compute_integers(integers, dynamic_axes), dtype, shapes)
        if self._dialect.is_training and all(array.size == 1 for array in arrays):
            return self._compute_quotient(arrays)
        table = self._find_table(arrays, original, dynamic_axes) if may_store else None
        if table is None:
            raise StaticSizeError(f"its layer {self.layer_name!r} has a constant that was computed for one size")
        key = table.shape, table.dtype, original.name, original.quant_params, table.tobytes()
        stored = self._cache.setdefault(key, replace(original, shape=table.shape, dtype=table.dtype, data=table))
        return self.emit("prefix", shapes, stored, self.size_list(sizes))

    def _compute_quotient(self, arrays: Sequence[Array]) -> Tensor:
        """Compute a single number as a constant over a product of sizes, as in the gradient of a mean."""
        shapes = [array.shape for array in arrays]
        quotients = np.array([array.item() for array in arrays])
        for factors in candidate_factors(list(self.readable)):
            denominators = np.prod(factors, 0)
            numerators = quotients * denominators
            if np.allclose(numerators, numerators[0], rtol=1e-6, atol=0):
                denominator = self._cast(self._compute_size(tuple(denominators.tolist())), FLOAT, shapes)
                numerator = constant_tensor(np.full(shapes[0], numerators[0], FLOAT))
                return self.emit("divide", shapes, numerator, denominator)
        raise StaticSizeError(f"its layer {self.layer_name!r} has a number that was computed for one size")

    def _compute_integers(self, arrays: Sequence[Array], dynamic_axes: Sequence[int]) -> Tensor:
        """Compute a short list of sizes, or indices that rise in even steps along an axis."""
        shapes = [array.shape for array in arrays]
        rank = len(shapes[0])
        if not dynamic_axes and arrays[0].size <= _MAX_LIST_LENGTH:
            # Each array is read as a shape, so that each of its entries becomes a `Size`.
            entries = self.size_list(sizes_of([tuple(array.ravel().tolist()) for array in arrays]))
            return entries if rank <= 1 else self._reshape(entries, shapes)
        for axis in dynamic_axes:
            differences = [np.unique(np.diff(array, axis=axis)) for array in arrays]
            if all(len(distinct) == 1 for distinct in differences):
                ramp = self._compute_ramp(shapes, axis, step=tuple(int(distinct[0]) for distinct in differences))
                start = self.compute_constant([_first_slice(array, axis) for array in arrays], _no_original())
                return self.emit("add", shapes, ramp, start)
        if rank < _MAX_RANK:
            return self._compute_unflattened(arrays, dynamic_axes)
        raise StaticSizeError

    def _compute_unflattened(self, arrays: Sequence[Array], dynamic_axes: Sequence[int]) -> Tensor:
        """Look for a pattern after splitting an axis, which may be the product of two, such as batch and time."""
        shapes = [array.shape for array in arrays]
        for axis, size in itertools.product(dynamic_axes, self.readable):
            if not all(shape[axis] > n and shape[axis] % n == 0 for shape, n in zip(shapes, size, strict=True)):
                continue
            for splits in ([(n, -1) for n in size], [(-1, n) for n in size]):
                unflattened = [_split_axis(array, axis, split) for array, split in zip(arrays, splits, strict=True)]
                with contextlib.suppress(StaticSizeError):
                    result = self.compute_constant(unflattened, _no_original(), may_store=self._dialect.is_training)
                    return self._reshape(result, shapes)
        raise StaticSizeError

    def _compute_ramp(self, shapes: Sequence[Shape], axis: int, step: Size) -> Tensor:
        """Compute 0, step, 2 * step and so on along `axis`. The other axes of `shapes` get the size 1."""
        flat_shapes = [(shape[axis],) for shape in shapes]
        (length,) = sizes_of(flat_shapes)
        ones = self.emit("tile", flat_shapes, self._integers([1]), self._compute_size(length))
        ramp = self.emit("add", flat_shapes, self.emit("cumsum", flat_shapes, ones), self._integers([-1]))
        if set(step) != {1}:
            ramp = self.emit("multiply", flat_shapes, ramp, self._compute_size(step))
        final_shapes = [tuple(n if other == axis else 1 for other, n in enumerate(shape)) for shape in shapes]
        return ramp if final_shapes == flat_shapes else self._reshape(ramp, final_shapes)

    def _find_table(self, arrays: Sequence[Array], original: Tensor, dynamic_axes: Sequence[int]) -> Array | None:
        """Return an array that starts with each of `arrays`, as position embeddings or a causal mask do.

        It is the model's whole weight if the arrays were cut from one, and else the largest of them.
        """
        sizes = sizes_of([array.shape for array in arrays])
        if not dynamic_axes or any(self._grows_with_batch(sizes[axis]) for axis in dynamic_axes):
            return None
        largest = max(arrays, key=lambda array: array.size)
        candidates = [largest]
        weight = unfolded_constant_of(original.value).data if original.value and not original.quant_params else None
        if weight is not None:
            shape = [-1 if axis in dynamic_axes else size for axis, size in enumerate(largest.shape)]
            with contextlib.suppress(ValueError):
                candidates.insert(0, weight if weight.ndim == largest.ndim else weight.reshape(shape))
        for table in candidates:
            if all(are_equal([table[tuple(map(slice, array.shape))], array]) for array in arrays):
                return table
        return None

    def _grows_with_batch(self, size: Size) -> bool:
        if self._batch_size is None:
            return False
        formula = fit_formula(size, list(self.readable))
        return formula is not None and self._batch_size in formula.factors


def _static_constant(data: Array, original: Tensor) -> Tensor:
    """Return `data` as a constant. A weight that was tiled over the batch, such as a class token, regains its name."""
    name = original.name
    if original.value and original.name:
        weight = unfolded_constant_of(original.value)
        if np.array_equal(np.asarray(weight.data), data):
            name = weight.name
    return replace(original, name=name, shape=data.shape, dtype=data.dtype, data=data)

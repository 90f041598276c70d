"""Recognizes the norms that exporters write out.

PyTorch's older opsets have `(x - mean) / sqrt(variance + epsilon) * scale + shift`, and TensorFlow has
`x * factor + (shift - mean * factor)`. Both are the same sum of products once they are multiplied out, so that is what
is compared. PyTorch writes a group norm as an instance norm between two reshapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Shape, Value, ancestors
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes.patterns import ARITHMETIC_OPS
from mslite_train.compiler.passes.recognition.matches import Lookup, Match, Readers

_MAX_NODES_AHEAD = 16  # How many nodes are tried as the end of a norm.
_MAX_DEPTH = 8  # Of the expression that is multiplied out.
_FOLLOWED_OPS = (*ARITHMETIC_OPS, ops.negative, ops.reshape, ops.broadcast)
_SWAP = (0, 2, 1)


class _Term(NamedTuple):
    """A product in a sum. Its `variables` are sorted, and its `weights` depend on no input."""

    sign: int
    variables: tuple[str, ...] = ()
    weights: tuple[Value, ...] = ()


# Returns the variable that a value is, or if the flag is set, that its reciprocal is.
_Namer: TypeAlias = Callable[[Value, bool], str | None]


class _Affine(NamedTuple):
    """`result` is a normalized value times `scale`, plus `shift`."""

    result: Value
    scale: Value | None
    shift: Value | None

    def weights(self, new: Lookup) -> list[Value | None]:
        return [x and new(x) for x in (self.scale, self.shift)]


def match_norm(deviation: Value, readers: Readers) -> Match | None:
    """Match the layer, instance or RMS norm that divides by the square root `deviation`."""
    variance, epsilon = _without_epsilon(_skip_reshapes(deviation.inputs[0]))
    variance, subtracted_mean = _without_squared_mean(variance)
    squares, axes = _match_mean(variance) or (None, ())
    base = squares and _base_of_square(squares)
    if not base:
        return None
    x = base
    if subtracted_mean:
        data, mean_axes = _match_mean(subtracted_mean) or (None, ())
        if not data or mean_axes != axes or not _is_same(data, x):
            return None
    reduced_shape = ops.with_sizes(x.shape, axes, [1] * len(axes))

    def statistic_in(y: Value) -> Value | None:
        """Look through reshapes and a broadcast, if they leave one number for each set of normalized elements."""
        y = y.inputs[0] if y.op is ops.broadcast else y
        return _skip_reshapes(y) if (1,) * (x.rank - y.rank) + y.shape == reduced_shape else None

    def is_mean_of(y: Value, data: Value) -> bool:
        statistic = statistic_in(y)
        return bool(statistic and _match_mean(statistic) == (data, axes))

    is_centred = x.op is ops.subtract and is_mean_of(x.inputs[1], x.inputs[0])
    if is_centred:
        x = x.inputs[0]
    centre = is_centred or subtracted_mean is not None

    def name_of(y: Value, is_divisor: bool) -> str | None:
        statistic = statistic_in(y)
        if is_divisor:
            return "reciprocal" if statistic is deviation else None
        if y is x:
            return "x"
        if statistic and statistic.op is ops.divide and statistic.inputs[0].fill_value == 1:
            return "reciprocal" if _skip_reshapes(statistic.inputs[1]) is deviation else None
        return "mean" if centre and is_mean_of(y, x) else None

    normalized = [_Term(1, ("reciprocal", "x"))]
    if centre:
        normalized.append(_Term(-1, ("mean", "reciprocal")))
    affine = _find_affine(deviation, x, normalized, name_of, readers)
    if not affine:
        return None
    return Match(affine.result, lambda new: ops.normalize(new(x), axes, epsilon, *affine.weights(new), centre=centre))


def match_group_norm(norm: Value, readers: Readers) -> Match | None:
    """Match the group norm around an instance norm of `(batch, groups, the rest)`, which has its channels last here."""
    swapped, *weights = norm.inputs
    is_plain = norm.attrs["centre"] and norm.attrs["groups"] == 1 and not any(map(ops.if_given, weights))
    if not is_plain or norm.attrs["axes"] != (1,) or not _is_swap(swapped) or swapped.inputs[0].op is not ops.reshape:
        return None
    batch_size, groups, _ = swapped.inputs[0].shape
    x = swapped.inputs[0].inputs[0]
    if x.rank < 3 or x.shape[0] != batch_size or is_dynamic([groups, x.shape[1]]) or x.shape[1] % groups:
        return None
    restored = (y for swap in readers[norm] if _is_swap(swap) for y in readers[swap] if y.op is ops.reshape)
    image = next((y for y in restored if y.shape == x.shape), None)
    if not image:
        return None

    def name_of(y: Value, is_divisor: bool) -> str | None:
        return "normalized" if y is image and not is_divisor else None

    affine = _find_affine(image, x, [_Term(1, ("normalized",))], name_of, readers)
    if not affine:
        return None
    axes = (*range(2, x.rank), 1)
    epsilon = norm.attrs["epsilon"]
    return Match(affine.result, lambda new: ops.normalize(new(x), axes, epsilon, *affine.weights(new), groups=groups))


def _is_same(a: Value, b: Value) -> bool:
    """A converter may compute `x - mean` twice, once inside a squared difference."""
    return a is b or (a.op is b.op is ops.subtract and a.inputs == b.inputs)


def _is_swap(y: Value) -> bool:
    return y.op is ops.transpose and y.attrs["order"] == _SWAP


def _skip_reshapes(y: Value) -> Value:
    while y.op is ops.reshape:
        y = y.inputs[0]
    return y


def _without_epsilon(y: Value) -> tuple[Value, float]:
    """Split `variance + epsilon`. An epsilon that is a parameter could train, and so is none."""
    if y.op is ops.add:
        for variance, epsilon in (y.inputs, y.inputs[::-1]):
            if epsilon.fill_value is not None and math.isfinite(epsilon.fill_value) and variance.size == y.size:
                return _skip_reshapes(variance), epsilon.fill_value
    return y, 0.0


def _base_of_square(y: Value) -> Value | None:
    return y.inputs[0] if y.op is ops.square or (y.op is ops.multiply and len(set(y.inputs)) == 1) else None


def _without_squared_mean(variance: Value) -> tuple[Value, Value | None]:
    """Split `mean(x * x) - mean(x) ** 2`, as Keras 3 writes a variance, into the two means. It may be clipped at 0."""
    difference = variance
    if variance.op is ops.relu or (variance.op is ops.maximum and variance.inputs[1].fill_value == 0):
        difference = variance.inputs[0]
    if difference.op is not ops.subtract or any(x.shape != variance.shape for x in difference.inputs):
        return variance, None
    mean_of_squares, squared_mean = map(_skip_reshapes, difference.inputs)
    mean = _base_of_square(squared_mean)
    return (mean_of_squares, _skip_reshapes(mean)) if mean else (variance, None)


def _match_mean(y: Value) -> tuple[Value, Shape] | None:
    """Return the data and the axes if `y` is a mean, or a sum that is divided by the number of its terms."""
    if y.op is ops.reduce_mean:
        return y.inputs[0], tuple(sorted(y.attrs["axes"]))
    if y.op not in (ops.multiply, ops.divide):
        return None
    total, number = _skip_reshapes(y.inputs[0]), y.inputs[1].fill_value
    if total.op is not ops.reduce_sum or total.size != y.size or not number:
        return None
    count = math.prod(total.inputs[0].shape[axis] for axis in total.attrs["axes"])
    divisor = number if y.op is ops.divide else 1 / number
    if is_dynamic(count) or not math.isclose(divisor, count, rel_tol=2e-7):
        return None
    return total.inputs[0], tuple(sorted(total.attrs["axes"]))


def _find_affine(start: Value, x: Value, normalized: list[_Term], name_of: _Namer, readers: Readers) -> _Affine | None:
    """Return the last node after `start` that is the sum `normalized` of `x`, with a scale and a shift or without."""
    candidates = [start]
    for y in candidates:  # It grows.
        if len(candidates) < _MAX_NODES_AHEAD and (y.size != x.size or y is start or _multiply_out(y, name_of)):
            candidates += [reader for reader in readers[y] if reader.op in _FOLLOWED_OPS and reader not in candidates]
    for y in sorted(candidates, key=lambda y: -y.serial):
        if y.shape != x.shape or y.dtype != x.dtype:
            continue
        affine = _as_affine(y, _multiply_out(y, name_of) or [], normalized)
        if affine and readers.is_self_contained(y, {x}):
            return affine
    return None


def _as_affine(y: Value, terms: list[_Term], normalized: list[_Term]) -> _Affine | None:
    scaled = [term for term in terms if term.variables]
    shifts = [term for term in terms if not term.variables]
    if sorted(term._replace(weights=()) for term in scaled) != sorted(normalized):
        return None
    scales = scaled[0].weights
    if len(scales) > 1 or any(term.weights != scales for term in scaled):
        return None
    if len(shifts) > 1 or any(term.sign < 0 or len(term.weights) > 1 for term in shifts):
        return None
    return _Affine(y, scales[0] if scales else None, shifts[0].weights[0] if shifts else None)


def _is_weight(y: Value) -> bool:
    """Whether `y` is the same in every step, but for training. A random mask or a table cut to a length is not."""
    if y.depends_on_inputs or is_dynamic(y.shape):
        return False
    return not any(x.op and (x.op.random or x.is_size_constant) for x in ancestors([y]))


def _multiply_out(y: Value, name_of: _Namer, depth: int = _MAX_DEPTH) -> list[_Term] | None:
    """Return `y` as a sum of products, or None if it is more than arithmetic on the variables and on weights."""
    if name := name_of(y, False):
        return [_Term(1, (name,))]
    if _is_weight(y):
        return [] if y.fill_value == 0 else [_Term(1, weights=(y,))]
    if not depth or y.op not in (*ARITHMETIC_OPS, ops.negative):
        return None
    left = _multiply_out(y.inputs[0], name_of, depth - 1)
    if left is None:
        return None
    if y.op is ops.negative:
        return _negated(left)
    if y.op is ops.divide:
        name = name_of(y.inputs[1], True)
        return _products(left, [_Term(1, (name,))]) if name else None
    right = _multiply_out(y.inputs[1], name_of, depth - 1)
    if right is None:
        return None
    if y.op is ops.multiply:
        return _products(left, right) if len(left) * len(right) <= _MAX_DEPTH else None
    return left + (right if y.op is ops.add else _negated(right))


def _negated(terms: list[_Term]) -> list[_Term]:
    return [term._replace(sign=-term.sign) for term in terms]


def _products(left: list[_Term], right: list[_Term]) -> list[_Term]:
    return [
        _Term(a.sign * b.sign, tuple(sorted(a.variables + b.variables)), a.weights + b.weights)
        for a in left
        for b in right
    ]

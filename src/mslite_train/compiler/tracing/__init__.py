"""Turns a loss that a user wrote in NumPy into a graph, by tracing.

The function is called once with a `Tracer` in place of each array, which records the operators that it applies. The
graph is then checked against the function itself on random arrays.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Shape, Value, evaluate
from mslite_train.compiler.ir.sizes import Binding, Dimensions, Size, StaticSizeError, bind
from mslite_train.compiler.tracing.tables import LIBRARY_FOLDERS, with_tables
from mslite_train.compiler.tracing.tracer import Tracer
from mslite_train.errors import Error, InputError, UnsupportedError


def trace_loss(
    loss: Callable[..., Any], labels: Sequence[Value], outputs: Sequence[Value], examples: Sequence[Array] | None
) -> Value:
    """Return the graph of `loss(labels, outputs)`. `examples` has real samples of the labels, for the check.

    The batch is the first axis of each array. If the function fails with dynamic sizes, the batch size becomes static
    first, since that is the one that losses tend to compute with.
    """
    sizes = [size for x in (*outputs, *labels) for size in x.shape if isinstance(size, Size)]
    if not sizes:
        return _trace_and_check(loss, labels, outputs, examples, [{}])
    try:
        return _trace_and_check(loss, labels, outputs, examples, _sizes_to_check(sizes[0].dimensions))
    except StaticSizeError as error:
        names, location = error.names, _line_in_user_code(error)
    except Error:
        names, location = sizes[0].names, ""
    raise StaticSizeError(names, f"its loss needs a fixed size{location}")


def _sizes_to_check(dimensions: Dimensions) -> Iterator[Binding]:
    """Yield the largest sizes, and then smaller ones if the guards allow those."""
    yield dimensions.examples
    smaller = {name: max(size - 1, min(size, 2)) for name, size in dimensions.examples.items()}
    if smaller != dimensions.examples and all(guard.holds(smaller) for guard in dimensions.guards):
        yield smaller


def _trace_and_check(
    loss: Callable[..., Any],
    labels: Sequence[Value],
    outputs: Sequence[Value],
    examples: Sequence[Array] | None,
    bindings: Iterable[Binding],
) -> Value:
    result = _call_loss(with_tables(loss), [Tracer(x) for x in labels], [Tracer(y) for y in outputs])
    if not isinstance(result, Tracer):
        raise InputError(
            f"The loss must return an array that it computes from the outputs, got a {type(result).__name__}."
        )
    value = ops.as_float(result.value)
    random = np.random.default_rng(0)
    for sizes in bindings:
        # The first draw looks like logits. The second looks like probabilities, whose logarithm is not NaN.
        for draw in (partial(random.normal, 0, 1), partial(random.uniform, 0.05, 0.95)):
            arrays = _random_arrays(draw, labels, outputs, examples, sizes)
            expected = _call_loss(loss, [arrays[x].copy() for x in labels], [arrays[y].copy() for y in outputs])
            (from_graph,) = evaluate([value], arrays, sizes)
            _check_trace(from_graph, np.asarray(expected, float))
    return value


def _random_arrays(
    draw: Callable[[Shape], object],
    labels: Sequence[Value],
    outputs: Sequence[Value],
    examples: Sequence[Array] | None,
    sizes: Binding,
) -> dict[Value, Array]:
    """Return an array for each label and output. Labels repeat their examples, if there are any."""
    shapes = {x: tuple(bind(size, sizes) for size in x.shape) for x in (*labels, *outputs)}
    arrays = {x: np.asarray(draw(shape), np.float32) for x, shape in shapes.items()}
    for label, example in zip(labels, examples or (), strict=False):
        cropped = example[tuple(map(slice, (None, *shapes[label][1:])))]
        arrays[label] = np.resize(cropped, shapes[label]).astype(label.dtype)
    return arrays


def is_per_sample(
    losses: Value, labels: Sequence[Value], outputs: Sequence[Value], examples: Sequence[Array] | None, sizes: Binding
) -> bool:
    """Whether a vector has one loss for each sample, and not, say, one for each class.

    It does if rotating the batch by one sample rotates the losses by one.
    """
    arrays = _random_arrays(
        lambda shape: np.random.default_rng(shape).uniform(0.05, 0.95, shape), labels, outputs, examples, sizes
    )
    for y in outputs:  # The shape is the seed, so an output would otherwise equal a label of its shape.
        arrays[y] = arrays[y] ** 2
    batch_size = bind(losses.size, sizes)
    rotated = {x: np.roll(array, len(array) // batch_size, 0) if array.ndim else array for x, array in arrays.items()}
    (before,) = evaluate([losses], arrays, sizes)
    (after,) = evaluate([losses], rotated, sizes)
    return np.allclose(np.roll(before, 1), after, rtol=1e-4, atol=1e-6, equal_nan=True)


def _call_loss(loss: Callable[..., Any], labels: list[Any], outputs: list[Any]) -> Any:
    """Call the user's function, and turn what it raises into an error that names the line in their code."""
    try:
        with np.errstate(all="ignore"):
            return loss(_single_or_tuple(labels), _single_or_tuple(outputs))
    except MemoryError:
        raise
    except Exception as error:
        location = _location_in_user_code(error)
        cause = error.__cause__ or error  # NumPy wraps what a conversion raises.
        if isinstance(cause, UnsupportedError):
            raise UnsupportedError(f"The loss cannot be traced{location}: {cause}") from None
        raise InputError(
            f"The loss failed{location}: {type(error).__name__}: {str(error).rstrip('. ')}. It is called with NumPy's "
            f"labels {_describe(labels)} and outputs {_describe(outputs)}. "
            "For other labels, pass an example as labels=."
        ) from error


def _single_or_tuple(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _describe(arrays: list[Any]) -> str:
    return "; ".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or "none"


def _location_in_user_code(error: Exception) -> str:
    """Return " at line ..." for the innermost frame outside libraries, or else for the loss function itself."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:
        return ""
    user_frames = [frame for frame in frames if not frame.filename.startswith(LIBRARY_FOLDERS)]
    frame = user_frames[-1] if user_frames else frames[0]
    location = f" at line {frame.lineno} of {frame.filename}"
    return f"{location}, `{frame.line}`" if frame.line else location


def _line_in_user_code(error: BaseException) -> str:
    """Return " in `code`" for the innermost frame outside libraries. It goes into the file, and so has no path."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if frame.line and not frame.filename.startswith(LIBRARY_FOLDERS)]
    return f" in `{lines[-1]}`" if lines else ""


def _check_trace(from_graph: Array, expected: Array) -> None:
    margin = 1e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
    if from_graph.shape == expected.shape and np.allclose(from_graph, expected, rtol=1e-3, atol=margin, equal_nan=True):
        return
    raise UnsupportedError(
        f"On real arrays the loss gives {expected.ravel()[:3]}, and its trace gives {from_graph.ravel()[:3]}. It must "
        "not draw random numbers, keep state between calls, test its arguments' types, write to a view, or rely on "
        "the order that np.partition leaves."
    )

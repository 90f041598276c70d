"""Runs a NumPy function once on stand-ins for its arrays, and so finds the operators that it consists of."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Shape, Value, evaluate
from mslite_train.compiler.tracing.tables import with_tables
from mslite_train.compiler.tracing.tracer import Tracer
from mslite_train.errors import InputError, UnsupportedError

_PACKAGE = str(Path(__file__).parents[2])
_LIBRARIES = (_PACKAGE, sysconfig.get_path("purelib"), os.path.dirname(np.__file__))


def traced(
    loss: Callable[..., Any], labels: Sequence[Value], outputs: Sequence[Value], examples: Sequence[Array] | None
) -> Value:
    """What `loss(labels, outputs)` returns. `examples` has some real rows of the labels."""
    result = _called(with_tables(loss), [*map(Tracer, labels)], [*map(Tracer, outputs)])
    if not isinstance(result, Tracer):
        raise InputError(
            f"The loss must return an array that it computes from the outputs, got a {type(result).__name__}."
        )
    value, random = ops.as_float(result.value), np.random.default_rng(0)
    for draw in (partial(random.normal, 0, 1), partial(random.uniform, 0.05, 0.95)):
        given = _trial(draw, labels, outputs, examples)
        wanted = _called(loss, *([given[x].copy() for x in side] for side in (labels, outputs)))
        _compare(evaluate([value], given)[0], np.asarray(wanted, float))
    return value


def _trial(
    draw: Callable[[Shape], object], labels: Sequence[Value], outputs: Sequence[Value], examples: Sequence[Array] | None
) -> dict[Value, Array]:
    given = {x: np.asarray(draw(x.shape), np.float32) for x in (*labels, *outputs)}
    return given | {x: np.resize(a, x.shape).astype(x.dtype) for x, a in zip(labels, examples or (), strict=False)}


def is_per_sample(
    each: Value, labels: Sequence[Value], outputs: Sequence[Value], examples: Sequence[Array] | None
) -> bool:
    """Whether those losses move along with the rows. Those of a list of classes, say, stay where they are."""
    given = _trial(lambda shape: np.random.default_rng(shape).uniform(0.05, 0.95, shape), labels, outputs, examples)
    given |= {y: given[y] ** 2 for y in outputs}  # They differ from labels of their shape.
    moved = {x: np.roll(a, len(a) // each.size, 0) if a.ndim else a for x, a in given.items()}
    (before,), (after,) = evaluate([each], given), evaluate([each], moved)
    return np.allclose(np.roll(before, 1), after, 1e-4, 1e-6, equal_nan=True)


def _called(loss: Callable[..., Any], *sides: list[Any]) -> Any:
    """Several labels or outputs come as a tuple."""
    try:
        with np.errstate(all="ignore"):
            return loss(*(side[0] if len(side) == 1 else tuple(side) for side in sides))
    except MemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames[:1]
        place = "".join(f" at line {f.lineno} of {f.filename}" + f", `{f.line}`" * bool(f.line) for f in own[-1:])
        # NumPy wraps what a conversion raises.
        if isinstance(cause := error.__cause__ or error, UnsupportedError):
            raise UnsupportedError(f"The loss cannot be traced{place}: {cause}") from None
        shapes = ["; ".join(f"{x.dtype}{list(x.shape)}" for x in side) or "none" for side in sides]
        raise InputError(
            f"The loss failed{place}: {type(error).__name__}: {str(error).rstrip('. ')}. It is called with NumPy's "
            f"labels {shapes[0]} and outputs {shapes[1]}. For other labels, pass an example as labels=."
        ) from error


def _compare(got: Array, wanted: Array) -> None:
    margin = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) + 1e-6
    if got.shape != wanted.shape or not np.allclose(got, wanted, 1e-3, margin, equal_nan=True):
        raise UnsupportedError(
            f"On real arrays the loss gives {wanted.ravel()[:3]}, and its trace gives {got.ravel()[:3]}. It must not "
            "draw random numbers, keep state between calls, test its arguments' types, write to a view, or rely on "
            "the order that np.partition leaves."
        )

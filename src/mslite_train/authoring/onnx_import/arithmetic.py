"""Element-wise operators and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from mslite_train.authoring.canonical import prelu
from mslite_train.authoring.onnx_import.values import (
    TRUTH,
    Call,
    Delegate,
    Placed,
    Rule,
    Term,
    place,
    shared_order,
    stored_type,
)
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import FLOAT32, Activation, ReduceMode

_LARGEST = float(np.finfo(np.float32).max)
# Stands for infinity in masks. Sums of a few stay finite, and its product with zero is zero.
_HUGE = 1e30


def _pointwise(build: Callable[..., int], dtype: np.dtype[Any] | None = None) -> Rule:
    """`build(builder, *tensors)` computes the result from the inputs, which are in one order."""

    def rule(call: Call) -> Term:
        order = shared_order(call.terms)
        result = build(call.b, *(place(call.b, term, order) for term in call.terms))
        return Placed.of(call.b, result, order, dtype or call.terms[0].dtype)

    return rule


def _chain(op: str) -> Rule:
    return _pointwise(lambda b, *tensors: reduce(lambda left, right: b.emit(op, left, right), tensors))


def _function(op: str) -> Rule:
    return _pointwise(lambda b, x: b.emit(op, x))


def _comparison(op: str) -> Rule:
    return _pointwise(lambda b, *pair: b.compare(op, *pair), TRUTH)


def _activation(kind: Activation, alpha: float = 0.0) -> Rule:
    return lambda call: _activate(call, kind, alpha=call.attrs.get("alpha", alpha))


def _activate(call: Call, kind: Activation, **attrs: Any) -> Term:
    return call.like(call.x, call.b.activation(call.x.index, kind, **attrs))


def _add(call: Call) -> Term:
    """A sum with one number for each channel becomes a BiasAdd, which an export fuses with its product."""

    def build(b: Builder, *pair: int) -> int:
        x, bias = sorted(pair, key=lambda index: b.tensors[index].constant)
        fits = b.tensors[bias].constant and len(b.shape(x)) > 1 and b.shape(bias) == b.shape(x)[-1:]
        return b.emit("BiasAdd", x, bias) if fits and b.values[x].type == FLOAT32 else b.add(*pair)

    return _pointwise(build)(call)  # type: ignore[return-value]


def _clip(call: Call) -> Term:
    (low,), (high,) = call.numbers(1, "min", [-_LARGEST]), call.numbers(2, "max", [_LARGEST])
    low, high, b, x = max(low, -_LARGEST), min(high, _LARGEST), call.b, call.x
    if low == 0 and high in (6, _LARGEST) and x.dtype.kind == "f":
        return _activate(call, Activation.RELU6 if high == 6 else Activation.RELU)
    clipped = b.activation(b.cast(x.index, FLOAT32), Activation.HARD_TANH, min_val=float(low), max_val=float(high))
    return call.like(x, b.cast(clipped, stored_type(x.dtype)))


def _hard_sigmoid(call: Call) -> Term:
    slope, shift, b = call.attrs.get("alpha", 0.2), call.attrs.get("beta", 0.5), call.b
    if math.isclose(slope, 1 / 6, rel_tol=1e-5) and shift == 0.5:
        return _activate(call, Activation.HSIGMOID)
    line = b.add(b.mul(call.x.index, slope), shift)
    return call.like(call.x, b.activation(line, Activation.HARD_TANH, min_val=0.0, max_val=1.0))


def _selu(call: Call) -> Term:
    y = call.b.activation(call.x.index, Activation.ELU, alpha=call.attrs.get("alpha", 1.6732632))
    return call.like(call.x, call.b.mul(y, call.attrs.get("gamma", 1.050701)))


def _length(call: Call) -> Term:
    """The tiny term gives a vector of zeros the gradient zero, as in PyTorch, and not NaN."""
    squares = _reduction(ReduceMode.SUM, "Square")(call)
    return call.like(squares, call.b.emit("Sqrt", call.b.add(squares.index, 1e-36)))


def _power(call: Call) -> Term:
    exponent, b, x = call.terms[1], call.b, call.x
    if not isinstance(exponent, np.ndarray) or exponent.size != 1 or x.dtype.kind != "f":
        raise Delegate
    power = float(exponent.flat[0])
    op = {2.0: "Square", 0.5: "Sqrt"}.get(power)
    return call.like(x, b.emit(op, x.index) if op else b.emit("PowFusion", x.index, power))


def _where(call: Call) -> Term:
    """The kernel does not broadcast, so this is a sum of products."""
    b, order, dtype = call.b, shared_order(call.terms), call.terms[1].dtype
    finite = (
        np.asarray(x.clip(-_HUGE, _HUGE)) if isinstance(x, np.ndarray) and x.dtype == "f4" else x for x in call.terms
    )
    mask, chosen, other = (b.cast(place(b, term, order), FLOAT32) for term in finite)
    result = b.add(b.mul(chosen, mask), b.mul(other, b.sub(1.0, mask)))
    return Placed.of(b, b.cast(result, stored_type(dtype)), order, dtype)


def _cast(call: Call) -> Term:
    b, x = call.b, call.x
    dtype = helper.tensor_dtype_to_np_dtype(call.attrs["to"]) if "to" in call.attrs else call.terms[1].dtype
    if dtype == call.terms[0].dtype:
        return call.terms[0]
    index = b.emit("NotEqual", b.cast(x.index, FLOAT32), 0.0) if dtype == TRUTH else x.index
    return replace(x, index=b.cast(index, stored_type(dtype)), dtype=dtype)


def _cast_like(call: Call) -> Term:
    term = call.terms[0]
    return term.astype(call.terms[1].dtype) if isinstance(term, np.ndarray) else _cast(call)


def reduced(b: Builder, x: Placed, axes: list[int], mode: ReduceMode, *, keep: bool) -> Placed:
    result = b.reduce(x.index, map(x.order.index, axes), mode, keep=keep)
    left = [axis for axis in x.order if keep or axis not in axes]
    return Placed.of(b, result, map(sorted(left).index, left), x.dtype)


def _reduction(mode: ReduceMode, before: str = "") -> Callable[[Call], Placed]:
    def rule(call: Call) -> Placed:
        b, x = call.b, call.x
        every = range(len(x.shape))
        axes = [every[axis] for axis in call.numbers(1, "axes")]
        if not axes and not call.attrs.get("noop_with_empty_axes"):
            axes = list(every)
        x = call.like(x, b.emit(before, x.index)) if before else x
        return reduced(b, x, axes, mode, keep=bool(call.attrs.get("keepdims", 1)))

    return rule


RULES: dict[str, Rule] = {
    "Add": _add,
    **{name: _chain(f"{name}Fusion") for name in ("Sub", "Mul", "Div")},
    "Sum": _chain("AddFusion"),
    "Max": _chain("Maximum"),
    "Min": _chain("Minimum"),
    "And": _chain("MulFusion"),
    "Or": _chain("Maximum"),
    "Not": _pointwise(lambda b, x: b.sub(1.0, x)),
    **{name: _comparison(name) for name in ("Equal", "Greater", "Less")},
    **{f"{name}OrEqual": _comparison(f"{name}Equal") for name in ("Greater", "Less")},
    "IsNaN": _pointwise(lambda b, x: b.sub(1.0, b.compare("GreaterEqual", x, x)), TRUTH),
    "Where": _where,
    "Cast": _cast,
    "CastLike": _cast_like,
    **{name: _function(name) for name in ("Abs", "Ceil", "Cos", "Erf", "Floor", "Log", "Neg", "Sin", "Sqrt")},
    "Exp": _function("ExpFusion"),
    "Reciprocal": _pointwise(lambda b, x: b.div(1.0, x)),
    "Pow": _power,
    "Relu": _activation(Activation.RELU),
    "LeakyRelu": _activation(Activation.LEAKY_RELU, 0.01),
    "Elu": _activation(Activation.ELU, 1.0),
    "Selu": _selu,
    "Sigmoid": _activation(Activation.SIGMOID),
    "Tanh": _activation(Activation.TANH),
    "HardSwish": _activation(Activation.HSWISH),
    "Softplus": _activation(Activation.SOFTPLUS),
    "Mish": _pointwise(lambda b, x: b.mul(x, b.activation(b.activation(x, Activation.SOFTPLUS), Activation.TANH))),
    "Gelu": lambda call: _activate(call, Activation.GELU, approximate=call.attrs.get("approximate") == "tanh"),
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "PRelu": _pointwise(prelu),
    "ReduceMean": _reduction(ReduceMode.MEAN),
    "ReduceSum": _reduction(ReduceMode.SUM),
    "ReduceMax": _reduction(ReduceMode.MAX),
    "ReduceMin": _reduction(ReduceMode.MIN),
    "ReduceL1": _reduction(ReduceMode.SUM, "Abs"),
    "ReduceL2": _length,
    "ReduceSumSquare": _reduction(ReduceMode.SUM, "Square"),
}

"""Element-wise operators, casts and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, as_int64, dtype_of, fixed, widened
from mslite_train.compiler.ir import BOOL, FLOAT, Array, DType, Op, Value, literal, require

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "Div": ops.divide, "Pow": ops.exponentiate,
    "Abs": ops.absolute, "Neg": ops.negative, "Sign": ops.sign, "Sqrt": ops.sqrt, "Exp": ops.exp, "Expm1": ops.expm1,
    "Log": ops.log, "Erf": ops.erf, "Floor": ops.floor, "Ceil": ops.ceil, "Round": ops.rint,
    "Sin": ops.sin, "Cos": ops.cos, "Tan": ops.tan, "Asin": ops.arcsin, "Acos": ops.arccos, "Atan": ops.arctan,
    "Sinh": ops.sinh, "Cosh": ops.cosh, "Tanh": ops.tanh, "Asinh": ops.arcsinh, "Acosh": ops.arccosh,
    "Atanh": ops.arctanh, "Sigmoid": ops.sigmoid, "HardSwish": ops.hard_swish, "Softplus": ops.softplus,
    "Equal": ops.equal, "Less": ops.less, "LessOrEqual": ops.less_equal, "And": ops.minimum, "Or": ops.maximum,
    "Xor": ops.not_equal, "Not": ops.logical_not, "IsNaN": ops.is_nan,
}  # fmt: skip


def _plain(function: Callable[..., Value]) -> Rule:
    return lambda call, *inputs: function(*inputs)


def _chain(op: Op) -> Rule:
    return lambda call, *inputs: functools.reduce(op, inputs)


def _clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if all(bound is None or bound.literal_data is not None for bound in (low, high)):
        return ops.clip(x, *call.numbers(low, "min", [-math.inf]), *call.numbers(high, "max", [math.inf]))
    x = ops.maximum(x, low) if low else x
    return ops.minimum(x, high) if high else x


def _hard_sigmoid(call: Call, x: Value) -> Value:
    slope, shift = call.get("alpha", 0.2), call.get("beta", 0.5)
    return (
        ops.hard_sigmoid(x)
        if math.isclose(slope, 1 / 6, rel_tol=1e-5) and shift == 0.5
        else ops.clip(x * slope + shift, 0, 1)
    )


def _gelu(call: Call, x: Value) -> Value:
    require((form := call.get("approximate", "none")) in ("none", "tanh"), f"its approximation {form!r} is unknown")
    return ops.tanh_gelu(x) if form == "tanh" else ops.gelu(x)


def _prelu(call: Call, x: Value, slope: Value) -> Value:
    return ops.prelu(x, ops.unsqueeze(slope, *range(1, x.rank - 1)) if call.opset < 7 and slope.rank == 1 else slope)


def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    """PyTorch's exporter masks attention with the least number, and so a row that is masked throughout sees all."""
    masks = call.notes.attention and b.fill_value == np.finfo(np.float32).min
    return ops.where(condition, a, ops.full(b.shape, -math.inf, b.dtype) if masks else b)


def _log1p(call: Call, x: Value) -> Value:
    require(
        x.dtype == FLOAT or not x.depends_on_inputs,
        "float64 cannot be told from -1 as closely as it needs: runs are in float32",
    )
    return ops.log1p(x)


def _is_inf(call: Call, x: Value) -> Value:
    above, below = (ops.equal(x, math.inf * side) for side in (1, -1))
    return ops.maximum(
        ops.minimum(above, bool(call.get("detect_positive", 1))),
        ops.minimum(below, bool(call.get("detect_negative", 1))),
    )


def _cast(call: Call, x: Value) -> Value:
    call.ignore("saturate", "round_mode")  # They are for 8-bit floats.
    dtype = dtype_of(call.get("to"))
    if x.literal_data is None:
        return ops.cast(x, dtype=dtype)
    with np.errstate(all="ignore"):
        return literal(widened(x.literal_data.astype(helper.tensor_dtype_to_np_dtype(call.get("to")))))


def _cast_like(call: Call, x: Value, like: Value) -> Value:
    call.ignore("saturate", "round_mode")
    return ops.cast(x, dtype=dtype_of(helper.np_dtype_to_tensor_dtype(like.dtype)))


def _bitwise(numpy: Callable[..., Array], logical: Callable[..., Value]) -> Rule:
    def rule(call: Call, *inputs: Value) -> Value:
        if all(x.literal_data is not None for x in inputs):
            return literal(numpy(*(x.literal_data for x in inputs)))
        require(inputs[0].dtype == BOOL, "it is supported on constants only")
        return logical(*inputs)

    return rule


def _per_axis(call: Call, x: Value, setting: Value) -> Value:
    """A scale or a zero point that broadcasts to `x`."""
    axis, block = call.get("axis", 1), call.get("block_size", 0)
    setting = call.setting(setting)
    if block:
        return ops.gather_at(setting, axis, np.arange(x.shape[axis]) // block)
    return (
        ops.view(setting)
        if setting.size == 1
        else ops.view(setting, -1, *[1] * (x.rank - 1 - ops.axis_of(axis, x.rank)))
    )


def _quantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    call.ignore("saturate", "precision")
    dtype: DType = dtype_of(call.get("output_dtype") or (helper.np_dtype_to_tensor_dtype(zero.dtype) if zero else 2))
    require(dtype.kind in "iu", f"it cannot quantize to {dtype}")
    steps = ops.rint(
        ops.as_float(x) / (scale if scale.depends_on_inputs and scale.size == 1 else _per_axis(call, x, scale))
    )
    steps = (
        steps + ops.as_float(zero if zero.depends_on_inputs and zero.size == 1 else _per_axis(call, x, zero))
        if zero
        else steps
    )
    return ops.cast(ops.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype=dtype)


def _dequantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    call.ignore("output_dtype")
    steps = ops.cast(x, dtype=FLOAT)
    return (steps - ops.cast(_per_axis(call, x, zero), dtype=FLOAT) if zero else steps) * _per_axis(call, x, scale)


def _reduction(function: Callable[[Value, list[int]], Value]) -> Rule:
    def rule(call: Call, x: Value, listed: Value | None = None) -> Value:
        every = [] if call.get("noop_with_empty_axes") else list(range(x.rank))
        axes = call.numbers(listed, "axes") or every
        y = function(x, axes)
        return y if call.get("keepdims", 1) else ops.squeeze(y, *axes)

    return rule


def _length(x: Value, axes: list[int]) -> Value:
    return ops.cast(ops.l2_norm(ops.as_float(x), axes), dtype=x.dtype)


def _extreme_place(*, largest: bool) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        axis = call.axis(x, 0)
        places = as_int64(ops.arg_extreme(x, axis, largest=largest, last=bool(call.get("select_last_index"))))
        return places if call.get("keepdims", 1) else ops.squeeze(places, axis)

    return rule


def _shifted(call: Call, x: Value, axis: int, fill: int) -> Value:
    """For a running sum or product that leaves each entry's own value out."""
    return ops.padded(x, {axis: (-1, 1) if call.get("reverse") else (1, -1)}, fill) if call.get("exclusive") else x


def _cumsum(call: Call, x: Value, along: Value) -> Value:
    axis = ops.axis_of(fixed(along).item(), x.rank)
    return ops.cumsum(_shifted(call, x, axis, 0), axes=(axis,), reverse=bool(call.get("reverse")))


def _cumprod(call: Call, x: Value, along: Value) -> Value:
    axis = ops.axis_of(fixed(along).item(), x.rank)
    return ops.cumprod(_shifted(call, x, axis, 1), axis, reverse=bool(call.get("reverse")))


def _top_k(call: Call, x: Value, count: Value | None = None) -> tuple[Value, Value]:
    call.ignore("sorted")
    (k,) = call.numbers(count, "k")
    values, places = ops.top_k(x, k, call.get("axis", -1), largest=bool(call.get("largest", 1)))
    return values, as_int64(places)


def _hardmax(call: Call, x: Value) -> Value:
    axis = call.axis(x, -1 if call.opset >= 13 else 1)
    rows = x if call.opset >= 13 else ops.view(x, *x.shape[:axis], -1)
    places = ops.squeeze(ops.arg_extreme(rows, axis, largest=True), axis)
    return ops.view(ops.one_hot(places, rows.shape[axis], axis, literal(0, x.dtype), literal(1, x.dtype)), *x.shape)


RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _FUNCTIONS.items()},
    "Sum": _chain(ops.add),
    "Max": _chain(ops.maximum),
    "Min": _chain(ops.minimum),
    "Mean": lambda call, *inputs: functools.reduce(ops.add, inputs) / len(inputs),
    "Mod": lambda call, a, b: ops.remainder(a, b) if call.get("fmod") else ops.modulo(a, b),
    "Reciprocal": lambda call, x: 1 / x,
    "Greater": lambda call, a, b: a > b,
    "GreaterOrEqual": lambda call, a, b: a >= b,
    "Log1p": _log1p,
    "Where": _where,
    "IsInf": _is_inf,
    "BitwiseAnd": _bitwise(np.bitwise_and, ops.minimum),
    "BitwiseOr": _bitwise(np.bitwise_or, ops.maximum),
    "BitwiseXor": _bitwise(np.bitwise_xor, ops.not_equal),
    "BitwiseNot": _bitwise(np.bitwise_not, ops.logical_not),
    "Cast": _cast,
    "CastLike": _cast_like,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Relu": lambda call, x: ops.clip(x, 0),
    "LeakyRelu": lambda call, x: ops.leaky_relu(x, alpha=call.get("alpha", 0.01)),
    "PRelu": _prelu,
    "Elu": lambda call, x: ops.elu(x, alpha=call.get("alpha", 1.0)),
    "Selu": lambda call, x: ops.elu(x, alpha=call.get("alpha", 1.6732632)) * call.get("gamma", 1.050701),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Gelu": _gelu,
    "ReduceSum": _reduction(functools.partial(ops.reduce, ops.reduce_sum)),
    "ReduceMean": _reduction(functools.partial(ops.reduce, ops.reduce_mean)),
    "ReduceMax": _reduction(functools.partial(ops.reduce, ops.reduce_max)),
    "ReduceMin": _reduction(functools.partial(ops.reduce, ops.reduce_min)),
    "ReduceProd": _reduction(functools.partial(ops.reduce, ops.reduce_prod)),
    "ReduceL1": _reduction(lambda x, axes: ops.reduce(ops.reduce_sum, ops.absolute(x), axes)),
    "ReduceL2": _reduction(_length),
    "ReduceSumSquare": _reduction(lambda x, axes: ops.reduce(ops.reduce_sum, x * x, axes)),
    "ReduceLogSum": _reduction(lambda x, axes: ops.log(ops.reduce(ops.reduce_sum, x, axes))),
    "ReduceLogSumExp": _reduction(ops.log_sum_exp),
    "ArgMax": _extreme_place(largest=True),
    "ArgMin": _extreme_place(largest=False),
    "CumSum": _cumsum,
    "CumProd": _cumprod,
    "TopK": _top_k,
    "Hardmax": _hardmax,
}

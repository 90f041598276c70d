"""The rules for ONNX's element-wise operators, casts and reductions. `call.py` says what a rule is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import as_rule, shape_along
from mslite_train.compiler.frontends.onnx.call import Call, Rule, as_int64, constant_data, dtype_of, widen_half_floats
from mslite_train.compiler.ir import BOOL, FLOAT, Array, Op, Value, literal, require

# The operators that have no attributes. On booleans, the minimum is "and" and the maximum is "or".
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


def _variadic(op: Op) -> Rule:
    return lambda call, *inputs: functools.reduce(op, inputs)


def _clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if all(bound is None or bound.literal_data is not None for bound in (low, high)):
        return ops.clip(x, *call.numbers(low, "min", [-math.inf]), *call.numbers(high, "max", [math.inf]))
    if low:
        x = ops.maximum(x, low)
    return ops.minimum(x, high) if high else x


def _hard_sigmoid(call: Call, x: Value) -> Value:
    slope = call.get("alpha", 0.2)
    shift = call.get("beta", 0.5)
    if math.isclose(slope, 1 / 6, rel_tol=1e-5) and shift == 0.5:  # The compiler's operator has these.
        return ops.hard_sigmoid(x)
    return ops.clip(x * slope + shift, 0, 1)


def _gelu(call: Call, x: Value) -> Value:
    approximation = call.get("approximate", "none")
    require(approximation in ("none", "tanh"), f"its approximation {approximation!r} is unknown")
    return ops.tanh_gelu(x) if approximation == "tanh" else ops.gelu(x)


def _prelu(call: Call, x: Value, slope: Value) -> Value:
    if call.opset < 7 and slope.rank == 1:  # It has an entry for each channel, and does not broadcast from the right.
        slope = ops.unsqueeze(slope, *range(1, x.rank - 1))
    return ops.prelu(x, slope)


def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    # PyTorch's exporter masks attention with the least float32, where PyTorch itself has -inf. A query whose keys are
    # all masked would then attend to all of them.
    if call.hints.in_attention and b.fill_value == np.finfo(np.float32).min:
        b = ops.full(b.shape, -math.inf, b.dtype)
    return ops.where(condition, a, b)


def _log1p(call: Call, x: Value) -> Value:
    require(
        x.dtype == FLOAT or not x.depends_on_inputs,
        "float64 cannot be told from -1 as closely as it needs: runs are in float32",
    )
    return ops.log1p(x)


def _is_inf(call: Call, x: Value) -> Value:
    is_positive = ops.equal(x, math.inf)
    is_negative = ops.equal(x, -math.inf)
    return ops.maximum(
        ops.minimum(is_positive, bool(call.get("detect_positive", 1))),
        ops.minimum(is_negative, bool(call.get("detect_negative", 1))),
    )


def _cast(call: Call, x: Value) -> Value:
    call.ignore("saturate", "round_mode")  # They are for 8-bit floats.
    type_code = call.get("to")
    dtype = dtype_of(type_code)
    if x.literal_data is None or not x.size:
        return ops.cast(x, dtype=dtype)
    # A literal is rounded to the type that the node names, even if that is computed as float32.
    with np.errstate(all="ignore"):
        return literal(widen_half_floats(x.literal_data.astype(helper.tensor_dtype_to_np_dtype(type_code))))


def _cast_like(call: Call, x: Value, like: Value) -> Value:
    call.ignore("saturate", "round_mode")
    return ops.cast(x, dtype=dtype_of(helper.np_dtype_to_tensor_dtype(like.dtype)))


def _bitwise(on_literals: Callable[..., Array], on_booleans: Callable[..., Value]) -> Rule:
    def rule(call: Call, *inputs: Value) -> Value:
        if all(x.literal_data is not None for x in inputs):
            return literal(on_literals(*(x.literal_data for x in inputs)))
        require(inputs[0].dtype == BOOL, "it is supported on constants only")
        return on_booleans(*inputs)

    return rule


def _align_quant_param(call: Call, x: Value, param: Value) -> Value:
    """Return a constant scale or zero point as a literal that broadcasts to `x`."""
    axis = call.get("axis", 1)
    block_size = call.get("block_size", 0)
    param = literal(constant_data(param))
    if block_size:
        return ops.gather_at(param, axis, np.arange(x.shape[axis]) // block_size)
    if param.size == 1:
        return ops.view(param)
    return ops.view(param, *shape_along(ops.normalize_axis(axis, x.rank), x.rank))


def _quantize(call: Call, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """Only a graph that `dequantization.py` could not make a float32 one still has this operator and its inverse."""
    call.ignore("saturate", "precision")
    type_code = call.get("output_dtype")
    if not type_code:
        type_code = helper.np_dtype_to_tensor_dtype(zero_point.dtype) if zero_point else TensorProto.UINT8
    dtype = dtype_of(type_code)
    require(dtype.kind in "iu", f"it cannot quantize to {dtype}")

    def align(param: Value) -> Value:
        is_dynamic = param.depends_on_inputs and param.size == 1
        return param if is_dynamic else _align_quant_param(call, x, param)

    y = ops.rint(ops.as_float(x) / align(scale))
    if zero_point:
        y = y + ops.as_float(align(zero_point))
    return ops.cast(ops.clip(y, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype=dtype)


def _dequantize(call: Call, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    call.ignore("output_dtype")
    y = ops.cast(x, dtype=FLOAT)
    if zero_point:
        y = y - ops.cast(_align_quant_param(call, x, zero_point), dtype=FLOAT)
    return y * _align_quant_param(call, x, scale)


def _reduction(function: Callable[[Value, list[int]], Value]) -> Rule:
    """Return the rule for a function that reduces the given axes to a size of 1."""

    def rule(call: Call, x: Value, axes_input: Value | None = None) -> Value:
        default_axes = [] if call.get("noop_with_empty_axes") else list(range(x.rank))
        axes = call.numbers(axes_input, "axes") or default_axes
        y = function(x, axes)
        return y if call.get("keepdims", 1) else ops.squeeze(y, *axes)

    return rule


def _l2_norm(x: Value, axes: list[int]) -> Value:
    return ops.cast(ops.l2_norm(ops.as_float(x), axes), dtype=x.dtype)


def _arg_extreme(*, largest: bool) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        axis = call.axis(x, default=0)
        indices = as_int64(ops.arg_extreme(x, axis, largest=largest, last=bool(call.get("select_last_index"))))
        return indices if call.get("keepdims", 1) else ops.squeeze(indices, axis)

    return rule


def _shift_if_exclusive(call: Call, x: Value, axis: int, *, neutral: int) -> Value:
    """Shift `x` by one entry if its running sum or product is to leave out each entry's own value."""
    if not call.get("exclusive"):
        return x
    return ops.pad_or_crop(x, {axis: (-1, 1) if call.get("reverse") else (1, -1)}, neutral)


def _cumsum(call: Call, x: Value, axis_input: Value) -> Value:
    axis = ops.normalize_axis(constant_data(axis_input).item(), x.rank)
    return ops.cumsum(_shift_if_exclusive(call, x, axis, neutral=0), axes=(axis,), reverse=bool(call.get("reverse")))


def _cumprod(call: Call, x: Value, axis_input: Value) -> Value:
    axis = ops.normalize_axis(constant_data(axis_input).item(), x.rank)
    return ops.cumprod(_shift_if_exclusive(call, x, axis, neutral=1), axis, reverse=bool(call.get("reverse")))


def _top_k(call: Call, x: Value, count: Value | None = None) -> tuple[Value, Value]:
    call.ignore("sorted")
    (k,) = call.numbers(count, "k")
    values, indices = ops.top_k(x, k, call.get("axis", -1), largest=bool(call.get("largest", 1)))
    return values, as_int64(indices)


def _hardmax(call: Call, x: Value) -> Value:
    axis = call.axis(x, default=-1 if call.opset >= 13 else 1)
    scores = x if call.opset >= 13 else ops.view(x, *x.shape[:axis], -1)  # Older opsets take all later axes as one.
    indices = ops.squeeze(ops.arg_extreme(scores, axis, largest=True), axis)
    y = ops.one_hot(indices, scores.shape[axis], axis, literal(0, x.dtype), literal(1, x.dtype))
    return ops.view(y, *x.shape)


RULES: dict[str, Rule] = {
    **{name: as_rule(function) for name, function in _FUNCTIONS.items()},
    "Sum": _variadic(ops.add),
    "Max": _variadic(ops.maximum),
    "Min": _variadic(ops.minimum),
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
    "ReduceL2": _reduction(_l2_norm),
    "ReduceSumSquare": _reduction(lambda x, axes: ops.reduce(ops.reduce_sum, x * x, axes)),
    "ReduceLogSum": _reduction(lambda x, axes: ops.log(ops.reduce(ops.reduce_sum, x, axes))),
    "ReduceLogSumExp": _reduction(ops.log_sum_exp),
    "ArgMax": _arg_extreme(largest=True),
    "ArgMin": _arg_extreme(largest=False),
    "CumSum": _cumsum,
    "CumProd": _cumprod,
    "TopK": _top_k,
    "Hardmax": _hardmax,
}

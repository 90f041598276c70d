"""The C expression for each element-wise operator. Its operands are called p, q and r."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.backends.c import layers
from mslite_train.compiler.backends.c.text import number
from mslite_train.compiler.ir import DType, Op, Value

FORMULAS = {
    ops.add: "p + q", ops.subtract: "p - q", ops.multiply: "p * q", ops.divide: "p / q", ops.remainder: "fmodf(p, q)",
    ops.power: "powf(p, q)", ops.maximum: "p > q || p != p ? p : q", ops.minimum: "p < q || p != p ? p : q",
    ops.negative: "-p", ops.absolute: "fabsf(p)", ops.square: "p * p", ops.sqrt: "sqrtf(p)", ops.exp: "expf(p)",
    ops.log: "logf(p)", ops.log1p: "log1pf(p)", ops.sin: "sinf(p)", ops.cos: "cosf(p)", ops.arctan: "atanf(p)",
    ops.erf: "erff(p)", ops.floor: "floorf(p)", ops.rint: "rintf(p)", ops.tanh: "tanhf(p)", ops.equal: "p == q",
    ops.not_equal: "p != q", ops.less: "p < q", ops.less_equal: "p <= q", ops.where: "p ? q : r",
    ops.relu: layers.ACTIVATION_TEMPLATES[ops.relu].format("p"),
    ops.relu6: layers.ACTIVATION_TEMPLATES[ops.relu6].format("p"),
    ops.sigmoid: "1.0f / (1.0f + expf(-p))",
    ops.hard_sigmoid: "p < -3.0f ? 0.0f : p > 3.0f ? 1.0f : p / 6.0f + 0.5f",
    ops.hard_swish: "p < -3.0f ? 0.0f : p > 3.0f ? p : p * (p / 6.0f + 0.5f)",
    ops.gelu: "0.5f * p * (1.0f + erff(p * 0.70710678f))",
    ops.leaky_relu: "p > 0.0f ? p : p * {alpha}",
    ops.elu: "p > 0.0f ? p : {alpha} * expm1f(p)",
    ops.softplus: "(p > 0.0f ? p : 0.0f) + log1pf(expf(-fabsf(p)))",
    ops.clamp: "p < {low} ? {low} : p > {high} ? {high} : p",
}  # fmt: skip
# Unsigned numbers wrap around, where signed ones have no defined result.
_INTEGER_FORMULAS = {
    **{
        op: f"(int32_t)((uint32_t)p {sign} (uint32_t)q)"
        for op, sign in ((ops.add, "+"), (ops.subtract, "-"), (ops.multiply, "*"))
    },
    ops.divide: "q == 0 ? 0 : q == -1 ? (int32_t)-(uint32_t)p : p / q",
    ops.remainder: "q == 0 || q == -1 ? 0 : p % q",
    ops.negative: "(int32_t)-(uint32_t)p",
    ops.absolute: "p < 0 ? (int32_t)-(uint32_t)p : p",
    ops.maximum: "p > q ? p : q",
    ops.minimum: "p < q ? p : q",
}


def formula(op: Op, dtype: DType) -> str:
    return _INTEGER_FORMULAS[op] if dtype.kind != "f" and op in _INTEGER_FORMULAS else FORMULAS[op]


def formula_of(y: Value) -> str:
    """Return the formula of the node `y`, with its attributes filled in."""
    assert y.op
    return formula(y.op, y.inputs[-1].dtype).format(**{name: number(float(item)) for name, item in y.attrs.items()})

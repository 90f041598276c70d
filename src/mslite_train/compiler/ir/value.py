"""Values, and the operators that compute them. A computed value is its own node: every operator has one result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mslite_train.compiler.ir.bounds import Bounds
from mslite_train.compiler.ir.quant_params import QuantParams
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_TENSOR_BYTES

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Value | float | Array"

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)


class Role(Enum):
    INPUT = auto()
    LABEL = auto()
    PARAMETER = auto()
    STATISTIC = auto()  # A batch norm's running mean or variance.
    BUFFER = auto()  # It never trains, but keeps its name, so that it can be set.
    STATE = auto()  # The optimizer's.
    LITERAL = auto()
    COMPUTED = auto()


class Phase(Enum):
    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    UPDATE = auto()


_scope: ContextVar[tuple[str, Phase]] = ContextVar("scope", default=("", Phase.FORWARD))
_serials = itertools.count()
_OPS: dict[str, Op] = {}


class scope:
    """The values made inside belong to that layer, and to that phase or the present one."""

    def __init__(self, layer: str, phase: Phase | None = None) -> None:
        self._place = layer, phase or _scope.get()[1]

    def __enter__(self) -> None:
        self._token = _scope.set(self._place)

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ModelError(otherwise)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """`name` and `layer` are labels for people. A constant has `data`, and a computed value an `op`."""

    shape: Shape
    dtype: DType
    role: Role
    name: str = ""
    data: Array | None = None
    op: Op | None = None
    inputs: tuple[Value, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    depends_on_inputs: bool = False  # Whether it depends on the model's inputs.
    quant_params: QuantParams | None = None  # How a quantized export stores it.
    layer: str = field(default_factory=lambda: _scope.get()[0])
    phase: Phase = field(default_factory=lambda: _scope.get()[1])
    serial: int = field(default_factory=_serials.__next__, init=False)  # Higher than those of its inputs.

    __array_ufunc__ = None  # An array on the left leaves the arithmetic to the methods below.

    def __post_init__(self) -> None:
        if not self.op:
            self.depends_on_inputs |= self.role in (Role.INPUT, Role.LABEL)
        if 4 * self.size > MAX_TENSOR_BYTES:
            raise ModelError(
                f"a tensor of shape {self.shape} takes {4 * self.size} bytes, and the limit is {MAX_TENSOR_BYTES}"
            )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def literal_data(self) -> Array | None:
        """A literal's numbers. Those of any other constant may change."""
        return self.data if self.role is Role.LITERAL else None

    @property
    def fill_value(self) -> float | None:
        """The one number that fills a literal."""
        if (data := self.literal_data) is None or not data.size or data.flat[0] != data.flat[-1]:
            return None
        return float(data.flat[0]) if (data == data.flat[0]).all() else None

    def __repr__(self) -> str:
        what = f"{self.op.name} in {self.layer!r}" if self.op else f"{self.role.name.lower()} {self.name!r}"
        return f"<{what} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Value:
        return _OPS["add"](self, other)

    def __sub__(self, other: Operand) -> Value:
        return _OPS["subtract"](self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _OPS["subtract"](other, self)

    def __mul__(self, other: Operand) -> Value:
        return _OPS["multiply"](self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _OPS["divide"](self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _OPS["divide"](other, self)

    def __neg__(self) -> Value:
        return _OPS["negative"](self)

    def __lt__(self, other: Value | float) -> Value:
        return _OPS["less"](self, other)

    def __le__(self, other: Value | float) -> Value:
        return _OPS["less_equal"](self, other)

    def __gt__(self, other: Value | float) -> Value:
        return _OPS["less"](other, self)

    def __ge__(self, other: Value | float) -> Value:
        return _OPS["less_equal"](other, self)

    __radd__, __rmul__ = __add__, __mul__


def literal(data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.shape, array.dtype, Role.LITERAL, data=array)


def constant(name: str, data: Array, role: Role, **attrs: Any) -> Value:
    """A weight, a buffer or optimizer state."""
    return Value(data.shape, FLOAT, role, name, data.astype(FLOAT, copy=False), attrs=attrs)


@dataclass(frozen=True, eq=False)
class Op:
    """One entry of the operator table. Calling it with inputs and attributes gives the result's Value.

    Each function but `axis` also gets the attributes, as keywords.

    - `infer(*inputs)` checks the inputs, and gives the result's shape and dtype.
    - `compute(*arrays)` is the definition, in NumPy. An operator without one is never folded or merged.
    - `gradient(dy, y, *inputs)` gives one for each input, or None. An element-wise operator's keep `y`'s shape.
    - `axis(y, position, axis)` is the axis of `y` whose i-th entry reads only the i-th along that axis of that input.
    - `bounds(y, *bounds of the inputs)` encloses the result.
    - `simplify(*inputs)` gives an equal and simpler value, or None.

    The attribute `axes` lists the axes along which an operator works, if it keeps the rank. The attribute `shape` is
    the result's.
    """

    name: str
    infer: Callable[..., tuple[Shape, DType]]
    compute: Callable[..., Any] | None
    gradient: Callable[..., Sequence[Value | None]] | None = None
    axis: Callable[[Value, int, int], int | None] = lambda y, position, axis: None
    bounds: Callable[..., Bounds] | None = None
    simplify: Callable[..., Value | None] | None = None
    elementwise: bool = False
    random: bool = False

    def __post_init__(self) -> None:
        _OPS[self.name] = self

    def __call__(self, *operands: Operand, **attrs: Any) -> Value:
        inputs = _values(operands)
        return self.applied(inputs, attrs, *self.infer(*inputs, **attrs))

    def applied(self, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> Value:
        """For a caller who knows what `infer` gives."""
        if not math.prod(shape):
            return literal(np.empty(shape, dtype))
        if self.simplify and (simpler := self.simplify(*inputs, **attrs)) is not None:
            return simpler
        varies = any(x.depends_on_inputs for x in inputs)
        y = Value(shape, dtype, Role.COMPUTED, "", None, self, inputs, attrs, varies, None, *_scope.get())
        if self.compute and not self.random and all(x.role is Role.LITERAL or 0 in x.shape for x in inputs):
            with np.errstate(all="ignore"):
                return literal(np.asarray(self.compute(*(x.data for x in inputs), **attrs)).astype(dtype, copy=False))
        return y


def operator_named(name: str) -> Op:
    return _OPS[name]


def _values(operands: Sequence[Operand]) -> tuple[Value, ...]:
    """A plain number takes the dtype of the value beside it, and that of a condition only if there is no other."""
    dtypes = sorted((x.dtype for x in operands if isinstance(x, Value)), key=lambda dtype: dtype.kind == "b")

    def value(x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        own = BOOL if isinstance(x, bool) else FLOAT if isinstance(x, float) else INT
        fits = dtypes and dtypes[0].kind in ("f" if own == FLOAT else "fiu")
        return literal(x, None if isinstance(x, np.ndarray) else dtypes[0] if fits else own)

    return tuple(map(value, operands))

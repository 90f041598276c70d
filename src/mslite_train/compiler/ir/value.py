"""Values (tensors of a static shape), and the operators that compute them.

Every operator has one result, so a computed value is also its node in the graph: it holds its operator, inputs and
attributes. Calling an operator builds such a value, and simplifies it or folds it to a literal where it can.
"""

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
    """Where a value's data comes from."""

    INPUT = auto()
    LABEL = auto()
    PARAMETER = auto()
    STATISTIC = auto()  # A batch norm's running mean or variance.
    BUFFER = auto()  # A constant that never trains, but keeps its name, so that users can set it.
    STATE = auto()  # Optimizer state, such as a momentum.
    LITERAL = auto()  # A constant that never changes, and so may be folded.
    COMPUTED = auto()


class Phase(Enum):
    """The part of a training step to which a value belongs."""

    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    UPDATE = auto()


_scope: ContextVar[tuple[str, Phase]] = ContextVar("scope", default=("", Phase.FORWARD))
_serials = itertools.count()
_OPS: dict[str, Op] = {}  # Every operator by name. Creating an `Op` registers it.


class scope:
    """A context manager that tags the values created inside it with a layer, and with a phase if one is given."""

    def __init__(self, layer: str, phase: Phase | None = None) -> None:
        self._tags = layer, phase or _scope.get()[1]

    def __enter__(self) -> None:
        self._token = _scope.set(self._tags)

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)


def require(condition: object, otherwise: str) -> None:
    """Raise a ModelError unless the condition holds. The message is a clause, to which a caller adds the node."""
    if not condition:
        raise ModelError(otherwise)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor in the graph. A constant has `data`, and a computed value has an `op`, `inputs` and `attrs`.

    Values compare by identity, and are always true. `name` and `layer` label a value in files and messages.
    """

    shape: Shape
    dtype: DType
    role: Role
    name: str = ""
    data: Array | None = None
    op: Op | None = None
    inputs: tuple[Value, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    depends_on_inputs: bool = False  # Whether the model's inputs or labels reach this value.
    quant_params: QuantParams | None = None  # How a quantized export stores this value.
    layer: str = field(default_factory=lambda: _scope.get()[0])
    phase: Phase = field(default_factory=lambda: _scope.get()[1])
    # The order of creation. A value is created after its inputs, so sorting by serial is a topological sort.
    serial: int = field(default_factory=_serials.__next__, init=False)

    __array_ufunc__ = None  # Makes `array + value` call `__radd__` below, and not NumPy's addition.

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
        """The data of a literal. None for any other value: the data of other constants may change at run time."""
        return self.data if self.role is Role.LITERAL else None

    @property
    def fill_value(self) -> float | None:
        """The number that every element equals, if this is such a literal."""
        data = self.literal_data
        if data is None or not data.size:
            return None
        if data.flat[0] != data.flat[-1]:  # This spares most large literals the full comparison.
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
    """Return a named float32 constant: a parameter, a statistic, a buffer or optimizer state."""
    return Value(data.shape, FLOAT, role, name, data.astype(FLOAT, copy=False), attrs=attrs)


@dataclass(frozen=True, eq=False)
class Op:
    """One entry of the operator table. Calling it with inputs and attributes returns the resulting Value.

    In the rules below, `y` is the result and `dy` its gradient. `infer`, `compute`, `gradient` and `simplify` also get
    the attributes, as keywords.

    - `infer(*inputs)` checks the inputs, and returns the result's shape and dtype.
    - `compute(*arrays)` defines the operator in NumPy. An operator without it is never folded or merged.
    - `gradient(dy, y, *inputs)` returns a gradient, or None, for each input. Those of an element-wise operator have
      the shape of `y`, and the caller sums them over the broadcast axes.
    - `axis(y, position, axis)` follows an axis of the input at `position` to the result. It returns the axis of `y`
      whose i-th entry reads only the input's i-th entry, or None if entries get mixed. This tracks the batch axis.
    - `bounds(y, *bounds_of_inputs)` returns an interval that holds the result.
    - `simplify(*inputs)` returns an equal but simpler value, or None.

    Two attributes mean the same for all operators: `axes` lists the axes along which a rank-preserving operator works,
    and `shape` is the shape of the result.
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
        inputs = _as_values(operands)
        return self.apply_unchecked(inputs, attrs, *self.infer(*inputs, **attrs))

    def apply_unchecked(self, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> Value:
        """Like calling the operator, but without `infer`: the caller knows the result's shape and dtype."""
        if not math.prod(shape):
            return literal(np.empty(shape, dtype))
        if self.simplify:
            simpler = self.simplify(*inputs, **attrs)
            if simpler is not None:
                return simpler
        layer, phase = _scope.get()
        # The value is created even if it is folded below, since that checks its size against the limit.
        y = Value(
            shape,
            dtype,
            Role.COMPUTED,
            op=self,
            inputs=inputs,
            attrs=attrs,
            depends_on_inputs=any(x.depends_on_inputs for x in inputs),
            layer=layer,
            phase=phase,
        )
        if self.compute and not self.random and all(x.role is Role.LITERAL or 0 in x.shape for x in inputs):
            with np.errstate(all="ignore"):
                folded = np.asarray(self.compute(*(x.data for x in inputs), **attrs))
                return literal(folded.astype(dtype, copy=False))
        return y


def operator_named(name: str) -> Op:
    return _OPS[name]


def _as_values(operands: Sequence[Operand]) -> tuple[Value, ...]:
    """Turn the operands that are arrays or Python numbers into literals."""
    return tuple(x if isinstance(x, Value) else literal(x, _literal_dtype(x, operands)) for x in operands)


def _literal_dtype(number: float | Array, operands: Sequence[Operand]) -> DType:
    """A Python number takes the dtype of the first numeric Value among the operands, unless that would truncate it."""
    if isinstance(number, np.ndarray):
        return number.dtype
    neighbour = next((x.dtype for x in operands if isinstance(x, Value) and x.dtype.kind != "b"), None)
    if isinstance(number, float):
        return neighbour if neighbour is not None and neighbour.kind == "f" else FLOAT
    if neighbour is not None and neighbour.kind in "fiu":
        return neighbour
    return BOOL if isinstance(number, bool) else INT

"""Values (the tensors of a graph), and the operators that compute them.

A computed value is also its node in the graph: it holds its operator, inputs and attributes. A node with several
results is one value for each, and those differ only in the attribute `of`. Calling an operator builds such a value, and
simplifies it or folds it to a literal where it can.

A shape may have dynamic sizes. What is computed from those and from literals alone, such as a causal mask, cannot be
folded: it is a *size constant*, which is known as soon as the sizes are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mslite_train.compiler.ir.bounds import Bounds
from mslite_train.compiler.ir.quant_params import QuantParams
from mslite_train.compiler.ir.scopes import Phase, current_layer, current_phase
from mslite_train.compiler.ir.sizes import Size, example_of, examples_of, is_dynamic, is_equal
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


_serials = itertools.count()
_OPS: dict[str, Op] = {}  # Every operator by name. Creating an `Op` registers it.
_MAX_SIZE_LIST = 64  # A longer array is never taken for a list of sizes.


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
    data: Array | None = None  # In an export, that of a large weight may be a `LazyArray`.
    op: Op | None = None
    inputs: tuple[Value, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    depends_on_inputs: bool = False  # Whether the model's inputs or labels reach this value.
    quant_params: QuantParams | None = None  # How a quantized export stores this value.
    layer: str = field(default_factory=current_layer)
    phase: Phase = field(default_factory=current_phase)
    is_size_constant: bool = False
    # The order of creation. A value is created after its inputs, so sorting by serial is a topological sort.
    serial: int = field(default_factory=_serials.__next__, init=False)

    __array_ufunc__ = None  # Makes `array + value` call `__radd__` below, and not NumPy's addition.

    def __post_init__(self) -> None:
        if not self.op:
            self.depends_on_inputs |= self.role in (Role.INPUT, Role.LABEL)
        size_in_bytes = 4 * example_of(self.size)
        if size_in_bytes > MAX_TENSOR_BYTES:
            raise ModelError(
                f"a tensor of shape {self.shape} takes {size_in_bytes} bytes, and the limit is {MAX_TENSOR_BYTES}"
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
        """The number that every element equals, if this is such a literal, or a size constant made of such."""
        if self.is_size_constant:
            return self._fill_of_size_constant()
        data = self.literal_data
        if data is None or not data.size:
            return None
        if data.flat[0] != data.flat[-1]:  # This spares most large literals the full comparison.
            return None
        return float(data.flat[0]) if (data == data.flat[0]).all() else None

    def _fill_of_size_constant(self) -> float | None:
        assert self.op
        assert self.op.compute
        if "shape" in self.attrs or "order" in self.attrs or "starts" in self.attrs:  # It only rearranges its input.
            return self.inputs[0].fill_value if self.inputs else None
        if not self.op.elementwise or is_dynamic(list(self.attrs.values())):
            return None
        fills = []
        for x in self.inputs:
            if (fill := x.fill_value) is None:
                return None
            fills.append(np.array(fill).astype(x.dtype))
        with np.errstate(all="ignore"):
            fill = float(np.asarray(self.op.compute(*fills, **self.attrs)).astype(self.dtype))
        return None if math.isnan(fill) else fill

    @property
    def size_entries(self) -> Array | None:
        """The elements as an array of Python objects, if this is a short list of integers or of dynamic sizes."""
        if self.op is _OPS["sizes"]:
            entries = np.empty(len(self.attrs["entries"]), object)
            entries[:] = self.attrs["entries"]
            return entries.reshape(self.shape)
        data = self.literal_data
        is_short = data is not None and data.dtype.kind in "iu" and data.size <= _MAX_SIZE_LIST
        return np.asarray(data).astype(object) if is_short else None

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
    """Return a constant that never changes. If `data` has dynamic sizes, the result is a size constant instead."""
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()
    if is_dynamic(data):
        entries = np.array(data, object)
        dtype = np.dtype(dtype or np.int64)
        sizes = _OPS["sizes"](
            entries=tuple(entries.flat), shape=entries.shape, dtype=dtype if dtype.kind == "i" else INT
        )
        return _OPS["cast"](sizes, dtype=dtype)
    array = np.asarray(data, dtype)
    return Value(array.shape, array.dtype, Role.LITERAL, data=array)


def empty(shape: Shape, dtype: DType) -> Value:
    """Return a literal without elements. Unlike any other literal, it may have dynamic sizes besides its 0."""
    return Value(shape, dtype, Role.LITERAL, data=np.empty(examples_of(shape), dtype))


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
    - `on_sizes(*arrays)` is `compute` for object arrays of integers and dynamic sizes. It lets arithmetic on a shape
      fold to a list of sizes, whose static entries are literals again.
    - `decompose(*inputs)` makes the operator a composite, and builds its results of others. See `ops/composites.py`.

    An `opaque` operator is never folded, even if its inputs are constants.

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
    on_sizes: Callable[..., Any] | None = None
    decompose: Callable[..., Sequence[Value]] | None = None
    opaque: bool = False

    def __post_init__(self) -> None:
        _OPS[self.name] = self

    def __call__(self, *operands: Operand, **attrs: Any) -> Value:
        inputs = _as_values(operands)
        return self.apply_unchecked(inputs, attrs, *self.infer(*inputs, **attrs))

    def apply_unchecked(self, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> Value:
        """Like calling the operator, but without `infer`: the caller knows the result's shape and dtype."""
        size = math.prod(shape)
        if isinstance(size, Size) and size.low < 1:  # This adds a guard for each size that could be zero or less.
            shape = tuple(n if n > 0 or not is_equal(n, 0) else 0 for n in shape)
            size = math.prod(shape)
        if size == 0:
            return empty(shape, dtype)
        if self.simplify:
            simpler = self.simplify(*inputs, **attrs)
            if simpler is not None:
                return simpler
        # The value is created even if it is folded below, since that checks its size against the limit.
        depends_on_inputs = any(x.depends_on_inputs for x in inputs)
        y = Value(shape, dtype, Role.COMPUTED, op=self, inputs=inputs, attrs=attrs, depends_on_inputs=depends_on_inputs)
        if depends_on_inputs or not self.compute or self.random or self.opaque:
            return y
        if not all(x.role is Role.LITERAL or x.is_size_constant or 0 in x.shape for x in inputs):
            return y
        if any(x.is_size_constant for x in inputs) or is_dynamic([shape, *attrs.values()]):
            y.is_size_constant = True
            return self._fold_sizes(y) or y
        with np.errstate(all="ignore"):
            folded = np.asarray(self.compute(*(x.data for x in inputs), **attrs))
            return literal(folded.astype(dtype, copy=False))

    def _fold_sizes(self, y: Value) -> Value | None:
        """Return the size constant `y` as a list of sizes, if it is a short one that is computed from such lists."""
        if not self.on_sizes or y.dtype.kind != "i" or is_dynamic([y.shape, *y.attrs.values()]):
            return None
        operands = [x.size_entries for x in y.inputs]
        if y.size > _MAX_SIZE_LIST or any(operand is None for operand in operands):
            return None
        return literal(np.asarray(self.on_sizes(*operands, **y.attrs), object), y.dtype)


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

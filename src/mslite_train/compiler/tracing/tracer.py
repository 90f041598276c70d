"""The stand-in for an array. NumPy hands it each call through `__array_ufunc__` and `__array_function__`.

Each call is first made on zeros. So NumPy itself checks the arguments, and says what the result's type is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Shape, Value, literal
from mslite_train.compiler.tracing.rules import FUNCTIONS, UFUNCS, indexed
from mslite_train.errors import UnsupportedError

_METHODS = {
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "copy", "cumsum", "diagonal", "dot", "max", "mean",
    "min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}


def _narrow(dtype: DType) -> DType:
    if dtype.kind not in "biuf":
        raise UnsupportedError(f"it computes with {dtype}, and a graph has only real numbers.")
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, INT)


def value_of(item: Any) -> Value:
    if isinstance(item, Tracer):
        return item.value
    array = np.array(item)
    narrow = array.astype(_narrow(array.dtype))
    if array.dtype.kind in "iu" and (narrow != array).any():
        raise UnsupportedError("it has a whole number past 32 bits. Write it as a float.")
    return literal(narrow)


def _mapped(function: Callable[[Tracer], Any], item: Any) -> Any:
    """With each Tracer in it replaced."""
    if isinstance(item, tuple | list):
        return type(item)(_mapped(function, part) for part in item)
    if isinstance(item, dict):
        return {name: _mapped(function, part) for name, part in item.items()}
    return function(item) if isinstance(item, Tracer) else item


def _zeros(item: Any) -> Any:
    return _mapped(lambda x: np.zeros(x.shape, x.dtype), item)


def _values(item: Any) -> Any:
    return _mapped(lambda x: x.value, item)


def _result(found: Any, like: Any) -> Any:
    """What a rule found, in the form of what NumPy gave."""
    if isinstance(like, tuple | list):
        return type(like)(map(_result, found, like))
    return Tracer(ops.view(ops.cast(found, dtype=_narrow(np.result_type(like))), *np.shape(like)))


def _refuse(why: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(why)

    return refuse


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value: Value) -> None:
        self._value: Value | None = value
        self._relatives = [self]  # Those that would share its memory.

    @property
    def value(self) -> Value:
        if self._value is None:
            raise UnsupportedError("it reads an array after writing to a view of it. Use np.where, or copy the view.")
        return self._value

    @value.setter
    def value(self, new: Value) -> None:
        for other in self._relatives:
            other._value = None  # noqa: SLF001
        self._value = new

    def _with_views(self, result: Any) -> Any:
        for view in result if isinstance(result, list | tuple) else [result]:
            self._relatives.append(view)
            view._relatives = self._relatives  # noqa: SLF001
        return result

    __bool__ = _refuse("it branches on the data. Use np.where, np.maximum or np.clip, which compute both sides.")
    __float__ = __int__ = __index__ = item = tolist = _refuse(
        "it needs the data as a Python number or as an index of a plain array. Use NumPy's functions throughout. "
        "For one-hot labels, write labels[:, None] == np.arange(classes)."
    )
    __array__ = _refuse(
        "it makes a plain array of the data, or indexes one with it. Leave out np.array and np.asarray, and join with "
        "np.stack. To index a table, give it a name outside the function. For one-hot labels, write "
        "labels[:, None] == np.arange(classes)."
    )

    def __repr__(self) -> str:
        return f"<traced array {self.dtype}{list(self.shape)}>"

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return len(_zeros(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a NumPy array has no attribute {name!r}")
        raise UnsupportedError(f"there is no rule for an array's .{name}.")

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        return Tracer(ops.cast(self.value, dtype=_narrow(np.dtype(dtype)))) if copy or dtype != self.dtype else self

    def reshape(self, *shape: Any) -> Any:
        return self._with_views(Tracer(ops.view(self.value, *_zeros(self).reshape(*shape).shape)))

    def flatten(self) -> Tracer:
        return Tracer(ops.view(self.value, -1))

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def sort(self, *args: Any, **options: Any) -> None:
        self.value = value_of(np.sort(self, *args, **options))  # type: ignore[call-overload, unused-ignore]

    def partition(self, *args: Any, **options: Any) -> None:
        self.value = value_of(np.partition(self, *args, **options))  # type: ignore[call-overload, unused-ignore]

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, Tracer) and part.dtype == BOOL for part in parts):
            raise UnsupportedError("a mask selects a number of values that depends on the data. Use np.where.")
        like = (blank := _zeros(self))[_zeros(key)]
        result = _result(indexed(self.value, _values(parts)), like)
        return self._with_views(result) if np.may_share_memory(like, blank) else result

    def __setitem__(self, key: Any, fill: Any) -> None:
        if np.ndim(_zeros(fill)):
            raise UnsupportedError("it assigns an array to a part of another. Use np.where or np.concatenate.")
        if isinstance(key, Tracer) and key.dtype == BOOL:
            _zeros(self)[_zeros(key)]
            mask = key.reshape(*key.shape, *[1] * (self.ndim - key.ndim))
        else:
            mask = np.zeros(self.shape, bool)
            mask[key] = True
        self.value = np.where(mask, fill, self).astype(self.dtype).value  # type: ignore[attr-defined]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **options: Any) -> Any:
        name = ufunc.__name__
        like = getattr(ufunc, method)(*_zeros(inputs), **_zeros(options))
        if method == "reduce" and name in _REDUCTIONS and not out:
            return _applied(_REDUCTIONS[name], inputs, {"axis": 0} | options, like)
        if method != "__call__" or name not in UFUNCS or options:
            spelling = name + f".{method}" * (method != "__call__") + "".join(f" with {key}=" for key in options)
            raise UnsupportedError(f"there is no rule for np.{spelling}.")
        operands = [value_of(item) for item in inputs]
        common = _narrow(np.result_type(like, *(x.dtype for x in operands)))
        result = _result(UFUNCS[name](*(ops.cast(x, dtype=common) for x in operands)), like)
        if out and isinstance(out[0], Tracer):  # As in `x += y`.
            ufunc(*_zeros(inputs), out=_zeros(out))
            out[0].value = result.value
            return out[0]
        return result

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        name = function.__name__
        if name == "fill_diagonal" and len(args) == 2 and self.ndim == 2:
            self[np.eye(*self.shape, dtype=bool)] = args[1]
            return None
        if name not in (*FUNCTIONS, "shape", "ndim", "size", "zeros_like", "ones_like", "full_like"):
            raise UnsupportedError(f"there is no rule for np.{name}.")
        if name == "full_like" and any(isinstance(item, Tracer) for item in (*args[1:], *options.values())):
            raise UnsupportedError("np.full_like fills with a plain number. Add the array to np.zeros_like.")
        like = function(*(blanks := _zeros(args)), **_zeros(options))
        if name in FUNCTIONS:
            result, first = _applied(name, args, options, like), like[0] if isinstance(like, list) else like
            views = args and args[0] is self and np.may_share_memory(first, blanks[0])
            return self._with_views(result) if views else result
        return Tracer(value_of(like)) if isinstance(like, np.ndarray) else like


def _applied(name: str, args: Any, options: dict[str, Any], like: Any) -> Any:
    """A rule's arguments whose annotation says Value are made one."""
    rule = FUNCTIONS[name]
    if np.dtype(options.get("dtype") or int).kind == "f":  # A graph has one type of real numbers.
        options = {key: item for key, item in options.items() if key != "dtype"}
    try:
        call = inspect.signature(rule).bind(*args, **options)
    except TypeError:
        known = ", ".join(inspect.signature(rule).parameters)
        raise UnsupportedError(f"the rule for np.{name} takes the arguments ({known}) and no others.") from None
    for key, item in call.arguments.items():
        kind = call.signature.parameters[key].annotation
        if kind == "Sequence[Value]" or key == "operands":
            call.arguments[key] = [value_of(part) for part in item]
        elif kind.startswith("Value") and item is not None:
            call.arguments[key] = value_of(item)
        elif isinstance(item, Tracer):
            raise UnsupportedError(f"{key} of np.{name} must not depend on the data.")
    return _result(rule(*call.args, **call.kwargs), like)

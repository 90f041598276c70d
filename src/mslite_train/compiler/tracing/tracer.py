"""The tracer: an object that behaves like a NumPy array, and builds a graph of what is computed from it.

NumPy hands it each call through `__array_ufunc__` and `__array_function__`. The tracer first makes the same call on
arrays of zeros, so that NumPy itself checks the arguments and gives the result's shape and dtype. Then it applies the
function's rule. The zeros have the examples of any dynamic sizes, and the result takes those sizes from the rule.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Shape, Value, literal
from mslite_train.compiler.ir.sizes import Size, example_of, examples_of, is_dynamic, is_equal
from mslite_train.compiler.tracing.rules import FUNCTIONS, UFUNCS, as_shape, diagonal_offsets
from mslite_train.compiler.tracing.subscripts import subscript
from mslite_train.compiler.tracing.traced_size import TracedSize
from mslite_train.errors import UnsupportedError

# The methods of an array that only call NumPy's function of the same name.
_METHODS = {
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "copy", "cumsum", "diagonal", "dot", "max", "mean",
    "min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
}  # fmt: skip
# The function that a ufunc's `reduce` amounts to.
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
# These read only the shape and dtype of their argument.
_SHAPE_FUNCTIONS = ("shape", "ndim", "size", "zeros_like", "ones_like", "full_like")
_SIZE_PARAMETERS = ("shape", "newshape", "k", "kth")  # The rules take dynamic sizes for these, and for no others.


def _graph_dtype(dtype: DType) -> DType:
    """A traced graph has only float32, int32 and bool."""
    if dtype.kind not in "biuf":
        raise UnsupportedError(f"it computes with {dtype}, and a graph has only real numbers.")
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, INT)


def value_of(item: Any) -> Value:
    """Return a tracer's value, or a literal of a plain number or array."""
    if isinstance(item, Tracer):
        return item.value
    if isinstance(item, TracedSize):
        return literal(item.size, INT)
    array = np.array(item)
    narrowed = array.astype(_graph_dtype(array.dtype))
    if array.dtype.kind in "iu" and (narrowed != array).any():
        raise UnsupportedError("it has a whole number past 32 bits. Write it as a float.")
    return literal(narrowed)


def _map_instances(kind: type, function: Callable[[Any], Any], item: Any) -> Any:
    """Apply the function to each instance of `kind` in nested tuples, lists, dicts and slices."""
    if isinstance(item, tuple | list):
        return type(item)(_map_instances(kind, function, part) for part in item)
    if isinstance(item, dict):
        return {name: _map_instances(kind, function, part) for name, part in item.items()}
    if isinstance(item, slice):
        return slice(*_map_instances(kind, function, (item.start, item.stop, item.step)))
    return function(item) if isinstance(item, kind) else item


def _wrap_sizes(item: Any) -> Any:
    return _map_instances(Size, lambda size: TracedSize(size, lambda number: Tracer(literal(number, INT))), item)


def unwrap_sizes(item: Any) -> Any:
    return _map_instances(TracedSize, lambda traced: traced.size, item)


def _zeros(item: Any) -> Any:
    """Replace each tracer by an array of zeros, and each dynamic size by its example."""
    item = _map_instances(TracedSize, lambda traced: example_of(traced.size), item)
    return _map_instances(Tracer, lambda x: np.zeros(examples_of(x.value.shape), x.dtype), item)


def filled(shape: Any, fill: Any, dtype: Any) -> Tracer:
    """Return `np.full` as a tracer."""
    value = ops.cast(value_of(_wrap_sizes(fill)), dtype=_graph_dtype(np.dtype(dtype)))
    return Tracer(ops.expand(value, as_shape(shape)))


def _wrap_like(result: Any, numpy_result: Any) -> Any:
    """Wrap a rule's result in tracers, with the nesting, shapes and dtypes of NumPy's result on zeros."""
    if isinstance(numpy_result, tuple | list):
        return type(numpy_result)(map(_wrap_like, result, numpy_result))
    value = ops.cast(result, dtype=_graph_dtype(np.result_type(numpy_result)))
    return Tracer(ops.view(value, *_with_dynamic_sizes(np.shape(numpy_result), value.shape)))


def _with_dynamic_sizes(numpy_shape: Shape, rule_shape: Shape) -> Shape:
    """Return NumPy's shape with the dynamic sizes of the rule's, which may differ from it only in axes of size one."""
    if not is_dynamic(rule_shape):
        return numpy_shape
    long_sizes = [size for size in rule_shape if example_of(size) != 1 or not is_equal(size, 1)]
    assert examples_of(long_sizes) == tuple(size for size in numpy_shape if size != 1)
    remaining = iter(long_sizes)
    return tuple(1 if size == 1 else next(remaining) for size in numpy_shape)


def _refuse(reason: str) -> Callable[..., NoReturn]:
    """Return a method that always raises."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(reason)

    return refuse


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    """Wraps a Value of the graph.

    An in-place write replaces the value. In NumPy it would also change the array's views, which a graph cannot do. So
    the write invalidates the tracers that would share its memory, and reading one of them later is an error.
    """

    def __init__(self, value: Value) -> None:
        self._value: Value | None = value
        self._aliases = [self]  # The tracers that would share memory. All of them hold this same list.

    @property
    def value(self) -> Value:
        if self._value is None:
            raise UnsupportedError("it reads an array after writing to a view of it. Use np.where, or copy the view.")
        return self._value

    @value.setter
    def value(self, new: Value) -> None:
        for alias in self._aliases:
            alias._value = None  # noqa: SLF001
        self._value = new

    def _register_views(self, result: Any) -> Any:
        """Record that the tracers in `result` are views of this one, and return it."""
        views = result if isinstance(result, list | tuple) else [result]
        for view in views:
            self._aliases.append(view)
            view._aliases = self._aliases  # noqa: SLF001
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
    def shape(self) -> Any:
        return _wrap_sizes(self.value.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def size(self) -> Any:
        return _wrap_sizes(self.value.size)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return int(self.shape[0]) if self.ndim else len(_zeros(self))  # NumPy raises for a scalar.

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a NumPy array has no attribute {name!r}")
        raise UnsupportedError(f"there is no rule for an array's .{name}.")

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        if not copy and dtype == self.dtype:
            return self
        return Tracer(ops.cast(self.value, dtype=_graph_dtype(np.dtype(dtype))))

    def reshape(self, *shape: Any) -> Any:
        _zeros(self).reshape(*_zeros(shape))  # NumPy raises if the shape does not fit.
        sizes = unwrap_sizes(shape[0] if len(shape) == 1 else shape)
        return self._register_views(Tracer(FUNCTIONS["reshape"](self.value, sizes)))

    def flatten(self) -> Tracer:
        return Tracer(ops.view(self.value, -1))

    def transpose(self, *axes: Any) -> Any:
        if len(axes) == 1:  # The permutation came as one tuple.
            return np.transpose(self, axes[0])
        return np.transpose(self, axes or None)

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
        zeros = _zeros(self)
        numpy_result = zeros[_zeros(key)]
        result = _wrap_like(subscript(self.value, _map_instances(Tracer, value_of, unwrap_sizes(parts))), numpy_result)
        return self._register_views(result) if np.may_share_memory(numpy_result, zeros) else result

    def __setitem__(self, key: Any, fill: Any) -> None:
        """Only a scalar can be assigned. That becomes a `where` with a mask of the selected elements."""
        if np.ndim(_zeros(fill)):
            raise UnsupportedError("it assigns an array to a part of another. Use np.where or np.concatenate.")
        if isinstance(key, Tracer) and key.dtype == BOOL:
            _zeros(self)[_zeros(key)]  # NumPy raises if the mask has the wrong shape.
            mask = key.reshape(key.shape + (1,) * (self.ndim - key.ndim))
        else:
            mask = self._mask_of(key)
        self.value = np.where(mask, fill, self).astype(self.dtype).value  # type: ignore[attr-defined]

    def _mask_of(self, key: Any) -> Any:
        """Return which elements a constant key selects. The axes that it takes whole stay dynamic."""
        parts = list(key) if isinstance(key, tuple) else [key]
        shape = list(self.value.shape)
        if is_dynamic(shape) and all(part is ... or isinstance(part, int | slice) for part in parts):
            split = parts.index(...) if ... in parts else len(parts)
            before, after = parts[:split], parts[split + 1 :]
            parts = [*before, *[slice(None)] * (self.ndim - len(before) - len(after)), *after]
            shape = [1 if part == slice(None) else size for part, size in zip(parts, shape, strict=False)]
        mask = np.zeros([int(size) for size in shape], bool)
        mask[key] = True
        return mask

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **options: Any) -> Any:
        name = ufunc.__name__
        numpy_result = getattr(ufunc, method)(*_zeros(inputs), **_zeros(options))
        if method == "reduce" and name in _REDUCTIONS and not out:
            return _wrap_like(_apply_rule(_REDUCTIONS[name], inputs, {"axis": 0} | options), numpy_result)
        if method != "__call__" or name not in UFUNCS or options:
            called = name if method == "__call__" else f"{name}.{method}"
            keywords = "".join(f" with {key}=" for key in options)
            raise UnsupportedError(f"there is no rule for np.{called}{keywords}.")
        operands = [value_of(item) for item in inputs]
        dtype = _graph_dtype(np.result_type(numpy_result, *(x.dtype for x in operands)))
        operands = [ops.cast(x, dtype=dtype) for x in operands]
        result = _wrap_like(UFUNCS[name](*operands), numpy_result)
        if out and isinstance(out[0], Tracer):  # As in `x += y`.
            ufunc(*_zeros(inputs), out=_zeros(out))  # NumPy raises if the result does not fit `x`.
            out[0].value = result.value
            return out[0]
        return result

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        name = function.__name__
        if name == "fill_diagonal" and len(args) == 2 and self.ndim == 2:
            self[Tracer(ops.equal(diagonal_offsets(*self.value.shape), 0))] = args[1]
            return None
        if name not in FUNCTIONS and name not in _SHAPE_FUNCTIONS:
            raise UnsupportedError(f"there is no rule for np.{name}.")
        if name == "full_like" and any(isinstance(item, Tracer) for item in (*args[1:], *options.values())):
            raise UnsupportedError("np.full_like fills with a plain number. Add the array to np.zeros_like.")
        zero_args = _zeros(args)
        numpy_result = function(*zero_args, **_zeros(options))
        if name in _SHAPE_FUNCTIONS:
            return _apply_shape_function(name, args, options, numpy_result)
        result = _wrap_like(_apply_rule(name, args, options), numpy_result)
        first_array = numpy_result[0] if isinstance(numpy_result, list) else numpy_result
        is_view = args and args[0] is self and np.may_share_memory(first_array, zero_args[0])
        return self._register_views(result) if is_view else result


def _apply_shape_function(name: str, args: Any, options: dict[str, Any], numpy_result: Any) -> Any:
    """Return the result of one of `_SHAPE_FUNCTIONS`. Without dynamic sizes, that is NumPy's result on zeros."""
    arguments = dict(zip(("a", "fill_value" if name == "full_like" else "axis"), args, strict=False)) | options
    array = arguments["a"]
    shape = array.value.shape if arguments.get("shape") is None else unwrap_sizes(arguments["shape"])
    if name == "ndim" or not is_dynamic([shape, *unwrap_sizes(args)]):
        return Tracer(value_of(numpy_result)) if isinstance(numpy_result, np.ndarray) else numpy_result
    if name == "shape":
        return array.shape
    if name == "size":
        axis = arguments.get("axis")
        return array.size if axis is None else math.prod(array.shape[each] for each in np.ravel(axis))
    return filled(shape, arguments.get("fill_value", int(name == "ones_like")), numpy_result.dtype)


def _apply_rule(name: str, args: Any, options: dict[str, Any]) -> Any:
    """Call a function's rule. Arguments that it annotates as `Value` are converted, and the rest must be constants."""
    rule = FUNCTIONS[name]
    if np.dtype(options.get("dtype") or int).kind == "f":  # A graph has only one float type, so this changes nothing.
        options = {key: item for key, item in options.items() if key != "dtype"}
    signature = inspect.signature(rule)
    try:
        call = signature.bind(*args, **options)
    except TypeError:
        accepted = ", ".join(signature.parameters)
        raise UnsupportedError(f"the rule for np.{name} takes the arguments ({accepted}) and no others.") from None
    for key, item in call.arguments.items():
        parameter = signature.parameters[key]
        if parameter.annotation == "Sequence[Value]" or parameter.kind is parameter.VAR_POSITIONAL:
            call.arguments[key] = [value_of(part) for part in item]
        elif parameter.annotation.startswith("Value") and item is not None:
            call.arguments[key] = value_of(item)
        elif isinstance(item, Tracer):
            raise UnsupportedError(f"{key} of np.{name} must not depend on the data.")
        else:
            call.arguments[key] = (
                unwrap_sizes(item) if key in _SIZE_PARAMETERS else _map_instances(TracedSize, int, item)
            )
    return rule(*call.args, **call.kwargs)

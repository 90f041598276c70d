"""`Layer`, the base of all layers and nets, and `Tensor`, which stands for what a layer gives in a functional net."""

from __future__ import annotations

import inspect
import itertools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mslite_train.api.layers import tracing
from mslite_train.api.layers.config import Namer, map_items
from mslite_train.api.layers.options import check_option, keras_object
from mslite_train.arguments import suggest_names
from mslite_train.compiler.frontends.keras.references import flatten
from mslite_train.compiler.ir import Array
from mslite_train.errors import InputError, InputTypeError, ModelError

REQUIRED: Any = inspect.Parameter.empty  # The default of an argument that has none.
_COMMON_ARGUMENTS = {"name": None, "trainable": True, "input_shape": None}


@dataclass(eq=False, repr=False)
class Node:
    """One call of a layer, with its arguments."""

    layer: Layer
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Tensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return [item for item in flatten([self.arguments, self.keywords]) if isinstance(item, Tensor)]


@dataclass(eq=False, repr=False)
class Tensor:
    """The result at `position` of a layer's call. It has no values, and its `shape` has None for a dynamic size."""

    node: Node
    position: int
    example: tracing.Example

    __array_ufunc__ = None  # Makes `numpy_number * tensor` call `__rmul__`.

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.example.shape

    def __repr__(self) -> str:
        return f"<Tensor of shape {self.shape}, from {self.node.layer!r}>"

    def __add__(self, other: Tensor | float) -> Tensor:
        return _arithmetic("Add", self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return _arithmetic("Subtract", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return _arithmetic("Subtract", other, self)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return _arithmetic("Multiply", self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return _arithmetic("TrueDivide", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return _arithmetic("TrueDivide", other, self)

    def __pow__(self, other: float) -> Tensor:
        return _arithmetic("Power", self, other)

    def __neg__(self) -> Tensor:
        return _arithmetic("Negative", self)

    def __getitem__(self, key: object) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        if not parts or parts[0] not in (slice(None), ...):
            raise InputError(f"An index must leave the batch whole, as x[:, 0] does. Got {key!r}.")
        result: Tensor = _Operation("GetItem")(self, parts)
        return result

    __radd__, __rmul__ = __add__, __mul__
    __iter__ = None  # Python would otherwise iterate by indexing.


class Layer:
    """A layer's class and its checked arguments. Calling it on tensors adds it to a functional net.

    A subclass has the name of Keras's class, and lists its `arguments` in Keras's order, each with its default.
    """

    arguments: ClassVar[Mapping[str, Any]] = {}
    positional_names: ClassVar[list[str]] = []  # Behind these, Keras's order has arguments that are left out here.
    module: ClassVar[str] = "keras.layers"
    takes_list: ClassVar[bool | None] = False  # Whether its input is a list of tensors. None allows either.
    __signature__: ClassVar[inspect.Signature | None]

    def __init_subclass__(cls) -> None:
        kinds = inspect.Parameter
        cls.positional_names = list(itertools.takewhile(lambda name: "initializer" not in name, cls.arguments))
        parameters = [
            kinds(
                name, kinds.POSITIONAL_OR_KEYWORD if name in cls.positional_names else kinds.KEYWORD_ONLY, default=item
            )
            for name, item in {**cls.arguments, **_COMMON_ARGUMENTS}.items()
        ]
        cls.__signature__ = None if "__init__" in vars(cls) else inspect.Signature(parameters)

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        self.kind = type(self).__name__
        listed = [*map(repr, positional), *(f"{name}={value!r}" for name, value in keywords.items())]
        self._text = f"{self.kind}({', '.join(listed)})"
        # Zeros in the shapes that the weights got in the first call, by their paths. A later call must fit them.
        self._weights: dict[str, Array] = {}
        try:
            self.options = self._bind(positional, keywords)
            self.check()
        except InputError as error:
            raise type(error)(f"{self!r}: {error}") from None
        self.name: str | None = self.options.pop("name")
        self.input_shape = self.options.pop("input_shape")

    def _bind(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        defaults = {**self.arguments, **_COMMON_ARGUMENTS}
        if len(positional) > len(self.positional_names):
            raise InputTypeError(f"it takes {len(self.positional_names)} arguments by position, got {len(positional)}.")
        given = dict(zip(self.arguments, positional, strict=False))
        for name in keywords:
            if name not in defaults:
                raise InputTypeError(f"it has no argument {name!r}. {suggest_names(name, defaults)}")
            if name in given:
                raise InputTypeError(f"it got {name} twice.")
        values = defaults | given | keywords
        if missing := [name for name, value in values.items() if value is REQUIRED]:
            raise InputTypeError(f"it needs {' and '.join(missing)}.")
        return {name: self._check_option(name, value, defaults[name]) for name, value in values.items()}

    def _check_option(self, name: str, value: object, default: object) -> Any:
        if name != "layer":
            return check_option(name, value, default, self.kind)
        if not isinstance(value, Layer):
            raise InputTypeError(f"{name} must be a layer, got {value!r}.")
        return value

    def check(self) -> None:
        """Raise InputError for arguments that are fine each alone, but not in this layer or not together."""

    def __repr__(self) -> str:
        return self._text

    @property
    def trainable(self) -> bool:
        return bool(self.options["trainable"])

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.options["trainable"] = check_option("trainable", value, default=True)
        for layer in self.children():
            layer.trainable = value

    def children(self) -> list[Layer]:
        """Return the layers directly within this one."""
        return [item for item in self.options.values() if isinstance(item, Layer)]

    @property
    def weight_count(self) -> int:
        """The numbers in its weights, which is known once it has been called."""
        return sum(array.size for array in self._weights.values() if array.dtype.kind == "f")

    def entry(self, namer: Namer) -> dict[str, Any]:
        """Return the layer as an object of a Keras config."""
        config: dict[str, Any] = {"name": namer.name(self)}
        config |= {key: item.entry(namer) if isinstance(item, Layer) else item for key, item in self.options.items()}
        return keras_object(self.module, self.kind, config)

    def check_call(self, node: Node) -> None:
        """Raise InputError for the mistakes in a call that the frontend would overlook, or take for damage."""
        first = node.arguments[0] if node.arguments else None
        if self.takes_list and not (isinstance(first, list) and len(node.arguments) == 1 and len(first) > 1):
            raise InputTypeError(f"{self!r} takes one list of several tensors.")
        if self.takes_list is False and isinstance(first, list | dict):
            raise InputTypeError(f"{self!r} takes one tensor, and no list. Concatenate joins several.")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the layer's result for these tensors, or a list of its results."""
        node = Node(self, map_items(list(arguments), _checked_argument), map_items(keywords, _checked_argument))
        if not node.inputs:
            raise InputTypeError(f"{self!r} must be called on mt.layers.Input, or on what another layer returned.")
        self.check_call(node)
        examples = map_items([node.arguments, node.keywords], lambda x: x.example if isinstance(x, Tensor) else x)
        weights = dict(self._weights)
        try:
            results = tracing.trace(self.entry(Namer(self)), examples[0], examples[1], weights, tracing.zeros)
        except ModelError as error:
            shapes = " and ".join(str(x.shape) for x in node.inputs)
            raise InputError(f"{self!r} cannot take {shapes}: {error}.") from None
        self._weights = weights
        node.results = [Tensor(node, position, example) for position, example in enumerate(results)]
        return list(node.results) if len(results) > 1 else node.results[0]


def _checked_argument(item: object) -> object:
    if isinstance(item, Tensor | bool | int | float | slice | type(...) | None):
        return item
    raise InputTypeError(
        f"A layer is called on tensors, such as mt.layers.Input, and not on {type(item).__name__}. "
        "To run a net on data, use mt.Model(net).predict."
    )


class _Operation(Layer):
    """A function of `keras.ops`, which is what an operator on tensors becomes."""

    module = "keras.src.ops.numpy"

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = self._text = kind

    def entry(self, namer: Namer) -> dict[str, Any]:
        return keras_object(self.module, self.kind, {"name": namer.name(self)})


def _arithmetic(kind: str, *operands: object) -> Tensor:
    result: Tensor = _Operation(kind)(*(float(x) if isinstance(x, numbers.Real) else x for x in operands))
    return result


class InputLayer(Layer):
    """The layer behind an `Input`."""

    arguments = {"shape": REQUIRED, "dtype": "float32"}  # noqa: RUF012

    def entry(self, namer: Namer) -> dict[str, Any]:
        config = {"batch_shape": [None, *self.options["shape"]], "dtype": self.options["dtype"]}
        return keras_object(self.module, self.kind, {"name": namer.name(self), **config})


def Input(shape: tuple[int | None, ...], *, dtype: str = "float32", name: str | None = None) -> Tensor:
    """Return an input of a net. `shape` is that of one sample, with None for a size that may vary.

    `dtype` is "float32", "int32", "uint8" or "bool".
    """
    layer = InputLayer(shape, dtype=dtype, name=name)
    node = Node(layer, [], {})
    node.results = [Tensor(node, 0, tracing.example_input(layer.options["shape"], dtype))]
    return node.results[0]

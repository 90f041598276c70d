"""`Sequential` and `Model`, the two kinds of nets. Each is a layer too, and so can be part of another."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from mslite_train.api.layers import tracing
from mslite_train.api.layers.config import Namer, functional_config, map_items, nodes_behind
from mslite_train.api.layers.initializers import draw_weight
from mslite_train.api.layers.layer import Input, InputLayer, Layer, Node, Tensor
from mslite_train.api.layers.options import check_option, keras_object
from mslite_train.api.sources import DescribedNet
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.references import flatten
from mslite_train.compiler.ir import Array
from mslite_train.errors import InputError, InputTypeError, ModelError


class _Net(Layer, DescribedNet):
    """`inputs` and `outputs` are a tensor, a list or a dict of them, and None while a Sequential has no input."""

    takes_list = None
    inputs: Any = None
    outputs: Any = None
    layers: list[Layer]

    def __init__(self, kind: str, name: str | None, seed: int | None) -> None:
        super().__init__()
        self.kind = kind
        self.name = check_option("name", name)
        self.seed: int | None = check_option("seed", seed)
        self._entropy = np.random.SeedSequence().entropy  # Without a seed too, one net has one set of weights.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...{f', name={self.name!r}' if self.name else ''})"

    def children(self) -> list[Layer]:
        return self.layers

    def check_call(self, node: Node) -> None:
        if self.inputs is None:
            return
        wanted = [x.shape for x in flatten(self.inputs)]
        given = [x.shape for x in node.inputs]
        if len(wanted) != len(given) or not all(map(_fits, given, wanted)):
            raise InputError(f"{self!r} has inputs of the shapes {wanted}, and got {given}.")

    def _check_names(self, layers: Iterable[Layer]) -> None:
        for name, count in Counter(layer.name for layer in layers).items():
            if name and count > 1:
                raise InputError(f"{self!r} has {count} layers with the name {name!r}. Give each its own.")

    def _check_input(self) -> None:
        if self.inputs is None:
            raise InputError(f"{self!r} does not know the shape of its input. Start it with mt.layers.Input(shape).")
        if self.outputs is self.inputs:
            raise InputError(f"{self!r} has no layers besides its input.")

    def to_archive(self) -> Archive:
        self._check_input()
        entry = self.entry(Namer(self))
        seeds = _seeds_within(self)
        random = np.random.default_rng(seeds[0] if seeds else self._entropy)
        weights: dict[str, Array] = {}
        examples = [x.example for x in flatten(self.inputs)]
        try:
            tracing.trace(entry, [examples], {}, weights, functools.partial(draw_weight, random))
        except ModelError as error:
            raise InputError(f"{self!r} cannot be built: {error}.") from None
        return Archive("keras", tracing.KERAS_VERSION, entry, {"": {}}, weights)

    def summary(self) -> None:
        """Print each layer with its name, the shape of its result and the number of its weights."""
        self._check_input()
        namer = Namer(self)
        nodes, _ = nodes_behind(flatten(self.outputs))
        rows = [("Layer", "Kind", "Output shape", "Weights")]
        for layer in self.layers:
            shapes = dict.fromkeys(str(x.shape) for node in nodes if node.layer is layer for x in node.results)
            rows.append((namer.name(layer), layer.kind, ", ".join(shapes), f"{layer.weight_count:,}"))
        rows.append(("Total", "", "", f"{sum(layer.weight_count for layer in self.layers):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, kind, shape, count in rows:
            print(f"{name:{widths[0]}}  {kind:{widths[1]}}  {shape:{widths[2]}}  {count:>{widths[3]}}")


def _fits(given: tuple[int | None, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(given) == len(wanted) and all(None in (a, b) or a == b for a, b in zip(given, wanted, strict=True))


def _seeds_within(layer: Layer) -> list[int]:
    """Return the seeds of a net and of the nets within it, the outermost first."""
    own = [layer.seed] if isinstance(layer, _Net) and layer.seed is not None else []
    return own + [seed for child in layer.children() for seed in _seeds_within(child)]


class Sequential(_Net):
    """A net whose layers follow one another. `layers` begins with an `Input`, unless it is part of another net.

    `seed` makes its first weights the same in every run.
    """

    module = "keras"

    def __init__(
        self, layers: Iterable[Layer | Tensor] = (), *, name: str | None = None, seed: int | None = None
    ) -> None:
        super().__init__("Sequential", name, seed)
        self.layers = []
        if not isinstance(layers, Iterable):
            raise InputTypeError(f"Sequential takes a list of layers, got {layers!r}.")
        for layer in layers:
            self.add(layer)

    def add(self, layer: Layer | Tensor) -> None:
        """Put a layer at the end."""
        try:
            self._add(layer)
        except InputError as error:
            raise type(error)(f"At index {len(self.layers)} of {self!r}, {error}") from None

    def _add(self, layer: Layer | Tensor) -> None:
        if isinstance(layer, Tensor) and isinstance(layer.node.layer, InputLayer):
            if self.layers:
                raise InputError("there is an Input, which must come first.")
            self.inputs = self.outputs = layer
            self.layers.append(layer.node.layer)
            return
        if not isinstance(layer, Layer):
            raise InputTypeError(f"expected a layer of mt.layers, such as Dense(4), got {layer!r}.")
        if layer in self.layers:
            raise InputError(f"{layer!r} comes a second time. To share its weights, use mt.layers.Model.")
        self._check_names([*self.layers, layer])
        if not self.layers and (first_input := _declared_input(layer)):
            self._add(first_input)
        if self.outputs is not None:
            result = layer(self.outputs)
            if not isinstance(result, Tensor):
                raise InputError(f"{layer!r} has several results, which needs mt.layers.Model.")
            self.outputs = result
        self.layers.append(layer)

    def entry(self, namer: Namer) -> dict[str, Any]:
        entries = [layer.entry(namer) for layer in self.layers]
        config = {"name": namer.name(self), "trainable": self.trainable, "layers": entries}
        entry = keras_object(self.module, self.kind, config)
        if self.inputs is not None:  # Without this, Keras would not create its weights when it loads a file.
            entry["build_config"] = {"input_shape": list(self.inputs.shape)}
        return entry


def _declared_input(layer: Layer) -> Tensor | None:
    """Return an input for the first layer of a Sequential, if that layer says what it takes."""
    if isinstance(layer, _Net) and len(inputs := flatten(layer.inputs)) == 1 and inputs[0]:
        return Input(inputs[0].shape[1:], dtype=inputs[0].example.dtype.name)
    return None if layer.input_shape is None else Input(layer.input_shape)


class Model(_Net):
    """A functional net: the layers that lead from `inputs` to `outputs`. Each is a tensor, a list or a dict of them.

    A layer or a net that is called twice shares its weights. `seed` is as in `Sequential`.
    """

    module = "keras.src.models.functional"

    def __init__(self, inputs: Any, outputs: Any, *, name: str | None = None, seed: int | None = None) -> None:
        super().__init__("Functional", name, seed)
        self.inputs = map_items(inputs, _checked_tensor)
        self.outputs = map_items(outputs, _checked_tensor)
        _, self.layers = nodes_behind(flatten(self.outputs))
        given = [x.node.layer for x in flatten(self.inputs)]
        for layer in given:
            if not isinstance(layer, InputLayer):
                raise InputError(f"The inputs of a Model must come from mt.layers.Input, and one is from {layer!r}.")
            if layer not in self.layers or given.count(layer) > 1:
                raise InputError(f"{layer!r} is among the Model's inputs twice, or no output depends on it.")
        for layer in self.layers:
            if isinstance(layer, InputLayer) and layer not in given:
                raise InputError(f"The Model's outputs depend on {layer!r}, which is not among its inputs.")
        if not self.layers:
            raise InputError("A Model needs at least one output.")
        self._check_names(self.layers)
        Namer(self)  # It refuses a layer that is in two parts of the net.

    def entry(self, namer: Namer) -> dict[str, Any]:
        config = {"name": namer.name(self), "trainable": self.trainable}
        config |= functional_config(self.inputs, self.outputs, namer)
        return keras_object(self.module, self.kind, config) | {"registered_name": self.kind}


def _checked_tensor(item: object) -> Tensor:
    if not isinstance(item, Tensor):
        raise InputTypeError(f"A Model's inputs and outputs are what Input and layers return, got {item!r}.")
    return item

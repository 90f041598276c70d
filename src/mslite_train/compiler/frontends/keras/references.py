"""How a functional model's config says which tensors each layer reads.

Each layer has a list of *inbound nodes*, one for each time that it is called. A node has the call's arguments as JSON,
in which a tensor is a `Reference` to another call's output. Keras 2 and Keras 3 serialize both differently.
"""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.compiler.frontends.keras.layer_tree import Layer
from mslite_train.compiler.ir import FLOAT

CallKey: TypeAlias = tuple[str, int]  # A layer's name, and the position of one of its inbound nodes.


class Reference(NamedTuple):
    """A tensor: the layer's name, which of its calls, and which output of that call."""

    layer: str
    call: int
    output: int


def _is_reference(item: Any) -> bool:
    """Keras 2 may add the call's keyword arguments as a fourth entry."""
    return isinstance(item, list) and len(item) in (3, 4) and [type(part) for part in item[:3]] == [str, int, int]


def resolve(item: Any, look_up: Callable[[Reference], Any]) -> Any:
    """Deserialize a call's arguments, or a model's inputs or outputs. Each tensor becomes what `look_up` returns."""
    if isinstance(item, list):
        if item[:1] == ["_CONSTANT_VALUE"]:  # Keras 2's way to pass a plain value.
            return item[2]
        if _is_reference(item):
            return look_up(Reference(*item[:3]))
        return [resolve(part, look_up) for part in item]
    if not isinstance(item, dict):
        return item
    kind = item.get("class_name")
    config: Any = item.get("config", item.get("items"))
    if kind == "__keras_tensor__":
        return resolve(config["keras_history"], look_up)
    if kind == "__tuple__":
        return resolve(config["value"] if isinstance(config, dict) else config, look_up)
    if kind in ("__numpy__", "__tensor__"):
        return np.array(config["value"], FLOAT if "float" in config["dtype"] else np.int32)
    if kind == "__slice__" or item.keys() == {"start", "stop", "step"}:
        fields = config or item
        return slice(fields["start"], fields["stop"], fields["step"])
    if kind == "__ellipsis__":
        return ...
    return {key: resolve(part, look_up) for key, part in item.items()}


def references(item: Any) -> Any:
    """Deserialize `item`, with a `Reference` for each tensor."""
    return resolve(item, lambda reference: reference)


def flatten(item: Any) -> list[Any]:
    """Return the leaves of nested lists and dicts. As in Keras, a dict counts in the order of its sorted keys."""
    parts = [item[key] for key in sorted(item)] if isinstance(item, dict) else item
    if not isinstance(parts, list):
        return [item]
    return [leaf for part in parts for leaf in flatten(part)]


def arguments_of(node: Any) -> tuple[Any, Any]:
    """Return the positional and the keyword arguments of an inbound node, still serialized."""
    if isinstance(node, dict) and "args" in node:
        return node["args"], node.get("kwargs", {})
    # In Keras 2 the node is the first argument, and each tensor in it carries the keyword arguments.
    first_tensor = node
    while not (isinstance(first_tensor, list) and isinstance(first_tensor[0], str)):
        first_tensor = next(iter(first_tensor.values() if isinstance(first_tensor, dict) else first_tensor))
    argument = first_tensor if node == [first_tensor] else node
    keywords = first_tensor[3] if len(first_tensor) > 3 else {}
    return [argument], keywords


def _entry_name(entry: Mapping[str, Any], layer: Layer) -> str:
    return str(entry.get("name", layer.name))


def _read_by(node: Any) -> list[Reference]:
    return [item for item in flatten(references(list(arguments_of(node)))) if isinstance(item, Reference)]


def first_call_numbers(model: Layer) -> dict[str, int]:
    """Return the number by which Keras 2 refers to each layer's first call, which is 1 for some nested models.

    The file has only calls whose results are read, so the lowest number that is referred to is the first.
    """
    read = flatten(references(model.config["output_layers"]))
    for entry, _ in model.entries:
        for node in entry["inbound_nodes"]:
            read += _read_by(node)
    return {name: call for name, call, _ in sorted(read, reverse=True)}


def first_output_call_numbers(model: Layer, called: Container[CallKey]) -> dict[str, int]:
    """Return 1 for each nested functional model whose calls Keras 3 counts from 1, in `output_layers` alone."""
    outputs = flatten(references(model.config["output_layers"]))
    numbers = {}
    for entry, layer in model.entries:
        name = _entry_name(entry, layer)
        if layer.kind == "Functional" and (name, 0) in called:
            refers_to_zero = any(other == name and call == 0 for other, call, _ in outputs)
            if not refers_to_zero:
                numbers[name] = 1
    return numbers


def calls_in_order(model: Layer, first_numbers: Mapping[str, int]) -> Iterator[tuple[CallKey, Layer, Any]]:
    """Yield each call with its layer and its node, as Keras runs them: those furthest from the outputs first."""
    calls = {
        (_entry_name(entry, layer), number): (layer, node)
        for entry, layer in model.entries
        for number, node in enumerate(entry["inbound_nodes"])
    }
    dependencies = {
        key: [(name, number - first_numbers.get(name, 0)) for name, number, _ in _read_by(node)]
        for key, (_, node) in calls.items()
    }
    depths = Counter[CallKey]()
    for key in reversed(list(graphlib.TopologicalSorter(dependencies).static_order())):
        for earlier in dependencies.get(key, ()):
            depths[earlier] = max(depths[earlier], depths[key] + 1)
    return ((key, *calls[key]) for key in sorted(calls, key=lambda key: -depths[key]))

"""Writes a net's layers and their connections as Keras's config has them, and names the layers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mslite_train.compiler.frontends.keras.layer_tree import snake_case
from mslite_train.compiler.frontends.keras.references import flatten
from mslite_train.errors import InputError

if TYPE_CHECKING:
    from mslite_train.api.layers.layer import Layer, Node, Tensor


def map_items(item: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and dicts. A tuple becomes a list."""
    if isinstance(item, list | tuple):
        return [map_items(part, function) for part in item]
    if isinstance(item, dict):
        return {key: map_items(part, function) for key, part in item.items()}
    return function(item)


def _walk(layer: Layer) -> Iterator[Layer]:
    yield layer
    for child in layer.children():
        yield from _walk(child)


class Namer:
    """Names the layers within `root` that have no name: dense, dense_1 and so on, as Keras does in a new process.

    The count starts anew for each net, so that a net's weights have the same names whatever was built before it.
    """

    def __init__(self, root: Layer) -> None:
        layers = list(_walk(root))
        for layer, count in Counter(layers).items():
            if count > 1 and layer.weight_count:
                raise InputError(
                    f"{layer!r} is in two parts of one net, which Keras cannot store. To share its weights, call the "
                    "layer, or a net around it, twice within one mt.layers.Model."
                )
        taken = {layer.name for layer in layers}
        numbers = defaultdict[str, Iterator[int]](itertools.count)
        self._names: dict[Layer, str] = {}
        for layer in dict.fromkeys(layers):
            stem = snake_case(layer.kind.replace("1D", "1d").replace("2D", "2d").replace("3D", "3d"))
            candidates = (f"{stem}_{number}" if number else stem for number in numbers[stem])
            self._names[layer] = layer.name or next(name for name in candidates if name not in taken)

    def name(self, layer: Layer) -> str:
        return self._names[layer]


def nodes_behind(outputs: Sequence[Tensor]) -> tuple[list[Node], list[Layer]]:
    """Return the calls that the outputs need, each after those that it reads, and their layers in Keras's order.

    A .keras file stores weights by that order, which Keras finds anew when it loads one. Layers further from the
    outputs come first. Those at one distance are in the order in which a depth-first search meets them.
    """
    finished: dict[Node, None] = {}
    met: dict[Layer, None] = {}
    stack = [(x.node, False) for x in reversed(outputs)]
    while stack:
        node, has_its_inputs = stack.pop()
        if has_its_inputs:
            finished[node] = None
        elif node not in finished:
            met[node.layer] = None
            stack += [(node, True), *((x.node, False) for x in reversed(node.inputs))]
    node_depths: Counter[Node] = Counter()
    layer_depths: Counter[Layer] = Counter()
    for node in reversed(finished):
        depth = layer_depths[node.layer] = max(node_depths[node], layer_depths[node.layer])
        for x in node.inputs:
            node_depths[x.node] = max(node_depths[x.node], depth + 1)
    return list(finished), sorted(met, key=lambda layer: -layer_depths[layer])


def functional_config(inputs: Any, outputs: Any, namer: Namer) -> dict[str, Any]:
    """Return the layers, inputs and outputs of a functional net. The last two are a tensor, a list or a dict."""
    nodes, layers = nodes_behind(flatten(outputs))
    calls = defaultdict["Layer", list["Node"]](list)
    for node in nodes:
        calls[node.layer].append(node)

    def reference(x: Tensor) -> list[Any]:
        return [namer.name(x.node.layer), calls[x.node.layer].index(x.node), x.position]

    def output_reference(x: Tensor) -> list[Any]:
        name, call, position = reference(x)
        # Here, and only here, Keras counts the calls of a functional net from 1.
        return [name, call + 1 if x.node.layer.kind == "Functional" else call, position]

    def argument(item: Any) -> Any:
        if isinstance(item, slice):
            return {"class_name": "__slice__", "config": {"start": item.start, "stop": item.stop, "step": item.step}}
        if item is ...:
            return {"class_name": "__ellipsis__", "config": {}}
        if item is None or isinstance(item, int | float):
            return item
        tensor = {"shape": list(item.shape), "dtype": item.example.dtype.name, "keras_history": reference(item)}
        return {"class_name": "__keras_tensor__", "config": tensor}

    def inbound_node(node: Node) -> dict[str, Any]:
        return {"args": map_items(node.arguments, argument), "kwargs": map_items(node.keywords, argument)}

    entries = []
    for layer in layers:
        inbound_nodes = [inbound_node(node) for node in calls[layer] if node.inputs]
        entries.append(layer.entry(namer) | {"name": namer.name(layer), "inbound_nodes": inbound_nodes})
    return {
        "layers": entries,
        "input_layers": map_items(inputs, reference),
        "output_layers": map_items(outputs, output_reference),
    }

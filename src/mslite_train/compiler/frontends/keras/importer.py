"""Walks the layers of a Keras model."""

from __future__ import annotations

import graphlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.frontends.keras import layers, noise, sequences, spatial
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.call import Call, Findings, Rule, State, Tensor
from mslite_train.compiler.frontends.keras.operations import OPERATIONS
from mslite_train.compiler.frontends.keras.tree import MODELS, RECURRENT, Layer
from mslite_train.compiler.ir import FLOAT, literal, require, scope
from mslite_train.errors import Error, ModelError
from mslite_train.limits import MAX_NODES
from mslite_train.system.memory import means_out_of_memory

RULES: dict[str, Rule] = layers.RULES | noise.RULES | sequences.RULES | spatial.RULES
_HARMLESS = re.compile(
    r"name|trainable|dtype|seed|autocast|batch_(input_)?shape|.*_(initializer|regularizer|constraint)"
)
_WAY_ROUND = "Build it from the layers that docs/reference/operators.md lists, or export the model as TFLite or ONNX"
_CONVERT = "Export the model as TFLite or ONNX"
# TensorFlow's other modules have functions of the same names that mean something else, such as image.transpose.
_MODULES = ("", "math", "nn", "linalg", "dtypes", "__operators__", "compat.v1", "compat.v1.math", "compat.v1.nn")
Reference = tuple[str, int, int]  # A layer's name, which of its calls, and which output of that.


def _is_reference(item: Any) -> bool:
    return isinstance(item, list) and len(item) in (3, 4) and [*map(type, item[:3])] == [str, int, int]


def _resolved(item: Any, look_up: Callable[[Reference], Any]) -> Any:
    """An argument of a call, or a model's inputs or outputs, with what `look_up` gives for each tensor."""
    if _is_reference(item):
        return item[2] if item[0] == "_CONSTANT_VALUE" else look_up((item[0], item[1], item[2]))
    if isinstance(item, list):
        if item[:1] == ["_CONSTANT_VALUE"]:
            return item[2]
        return [_resolved(part, look_up) for part in item]
    if not isinstance(item, dict):
        return item
    kind = item.get("class_name")
    config: Any = item.get("config", item.get("items"))
    if kind == "__keras_tensor__":
        return _resolved(config["keras_history"], look_up)
    if kind == "__tuple__":
        return _resolved(config["value"] if isinstance(config, dict) else config, look_up)
    if kind in ("__numpy__", "__tensor__"):
        return np.array(config["value"], FLOAT if "float" in config["dtype"] else np.int32)
    if kind == "__slice__" or item.keys() == {"start", "stop", "step"}:
        return slice(*((config or item)[key] for key in ("start", "stop", "step")))
    return ... if kind == "__ellipsis__" else {key: _resolved(part, look_up) for key, part in item.items()}


def flat(item: Any) -> list[Any]:
    """As in Keras, a dict counts in the order of its keys."""
    parts = [item[key] for key in sorted(item)] if isinstance(item, dict) else item
    return [leaf for part in parts for leaf in flat(part)] if isinstance(parts, list) else [item]


def references(item: Any) -> Any:
    return _resolved(item, lambda reference: reference)


def _arguments(node: Any) -> tuple[Any, Any]:
    """Those of a call. Keras 2 has the keywords beside each tensor of the first argument."""
    if isinstance(node, dict) and "args" in node:
        return node["args"], node.get("kwargs", {})
    first = node
    while not (isinstance(first, list) and isinstance(first[0], str)):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    return [node[0] if node == [first] else node], first[3] if first[3:] else {}


def _values(item: Any) -> Any:
    return item.value if isinstance(item, Tensor) else [*map(_values, item)] if isinstance(item, list) else item


class Importer:
    def __init__(self, archive: Archive, found: Findings, *, augment: bool) -> None:
        self.state, self._start, self._calls = State(archive, self.run, found, augment), literal(0).serial, 0

    def run(self, layer: Layer, arguments: Sequence[Any], options: Mapping[str, Any], training: bool | None) -> Any:
        self._calls += 1
        fits = self._calls < MAX_NODES and literal(0).serial - self._start < 4 * MAX_NODES
        require(fits, f"it unfolds to more than {MAX_NODES} nodes")
        options = {name: value for name, value in options.items() if value is not None}
        recorded = options.pop("training", None)
        call = Call(layer, self.state, recorded if self._obeys(layer, recorded) else training)
        try:
            with scope(layer.name):
                results = self._apply(call, arguments, options)
                _penalize(call, results)
        except ModelError as error:
            raise error if layer.kind in MODELS else ModelError(f"at its {layer}, {error}") from None
        except (Error, MemoryError):
            raise
        except Exception as error:  # A damaged config can fail in any way.
            if means_out_of_memory(error):
                raise
            raise ModelError(
                f"its {layer} is damaged, or is used in a way that is not supported ({error!r})"
            ) from error
        if isinstance(results, Tensor) and results.value.op and layer.kind not in MODELS:
            results.value.name = results.value.name or layer.name
        return results

    def _obeys(self, layer: Layer, training: object) -> bool:
        """Whether a call's own `training` holds. From Keras 3.0 to 3.15, `fit` and `predict` overwrite it."""
        if self.state.archive.is_keras_2:  # It may record True as the default of an augmentation layer.
            return training is False or (training is True and not layer.kind.startswith("Random"))
        return isinstance(training, bool) and self.state.archive.is_since(3, 16)

    def _apply(self, call: Call, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        layer = call.layer
        if layer.kind in MODELS:
            given = flat([*arguments, *options.pop("inputs", ())])
            masks = [mask and mask.value for mask in flat(options.pop("mask", [None] * len(given)))]
            given = [Tensor(x.value, mask) if mask else x for x, mask in zip(given, masks, strict=True)]
            return self.model(layer, given, call.training)
        if layer.is_operation or layer.kind in ("TFOpLambda", "SlicingOpLambda"):
            return self._operation(call, arguments, options)
        require(layer.kind != "Lambda", f"there is Python code, which is never run. {_WAY_ROUND}")
        require(layer.kind in RULES, f"the layer is not supported. {_WAY_ROUND}")
        for name in ("inputs", "sequences"):
            arguments = [options.pop(name), *arguments] if name in options else arguments
        if "mask" in options and layer.kind not in (*RECURRENT, "Bidirectional", "Softmax", "BatchNormalization"):
            arguments = [_with_masks(arguments[0], options.pop("mask")), *arguments[1:]]
        results = RULES[layer.kind](call, *arguments, **options)
        for name, value in layer.config.items():
            require(
                not value or name in call.read or _HARMLESS.fullmatch(name), f"its {name}={value!r} is not supported"
            )
        return results

    def _operation(self, call: Call, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        full = call.layer.kind if call.layer.is_operation else call.get("function")
        module, _, name = full.rpartition(".")
        if name == "split" and len(arguments) > 1:  # TensorFlow's, whose second argument means sizes.
            arguments, options = (
                arguments[:1],
                dict(zip(("num_or_size_splits", "axis"), arguments[1:], strict=False)) | options,
            )
        operation = OPERATIONS.get(name.lower().replace("_", ""))
        require(operation and module in _MODULES, f"the operation {full} is not supported. {_CONVERT}")
        assert operation
        own = {key: references(item) for key, item in call.layer.config.items()} if call.layer.is_operation else {}
        settings = {key: _values(item) for key, item in (own | options).items() if key not in ("name", "trainable")}
        settings |= {"key": settings.pop("slice_spec")} if "slice_spec" in settings else {}
        if module and name.endswith("softmax") and settings.get("axis", -1) is None:  # TensorFlow's default.
            del settings["axis"]
        for key in settings.keys() - inspect.signature(operation).parameters.keys():
            value = settings.pop(key)
            require(value is None or value is False, f"the argument {key} of {full} is not supported. {_CONVERT}")
        found = operation(*_values(list(arguments)), **settings)
        return [*map(Tensor, found)] if isinstance(found, list) else Tensor(found)

    def model(self, model: Layer, inputs: Sequence[Tensor], training: bool | None) -> Any:
        if model.kind == "Sequential":
            x = inputs[0] if len(inputs) == 1 else list(inputs)
            for layer in (layer for _, layer in model.entries if layer.kind != "InputLayer"):
                x = self.run(layer, [x], {}, training)
            return x
        starts = flat(references(model.config["input_layers"]))
        results = {(name, 0): [x] for (name, _, _), x in zip(starts, inputs, strict=True)}
        first = _first_calls(model) if self.state.archive.is_keras_2 else {}

        def look_up(reference: Reference) -> Tensor:
            return results[reference[0], reference[1] - first.get(reference[0], 0)][reference[2]]

        for key, layer, node in _in_order(model, first):
            arguments, options = _resolved(list(_arguments(node)), look_up)
            results[key] = flat(self.run(layer, arguments, options, training))
        if not self.state.archive.is_keras_2:  # Here alone, it counts the calls of a functional model from 1.
            first = {_name(entry, layer): 1 for entry, layer in model.entries if layer.kind == "Functional"}
            first = {name: 1 for name in first if (name, 0) in results and _counts_from_one(model, name)}
        outputs = _resolved(model.config["output_layers"], look_up)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs


def _penalize(call: Call, results: Any) -> None:
    """Adds the penalty of a layer's results. In Keras 3, attention has only those of its parts."""
    kind = call.layer.kind
    if not call.layer.has_activity_penalty or (kind == "MultiHeadAttention" and not call.is_keras_2):
        return
    if kind == "ActivityRegularization":
        penalty = float(call.get("l1", 0)), float(call.get("l2", 0))
    else:
        penalty = call.penalty("activity_regularizer")
    for y in flat(results):
        call.penalize(y.value, *penalty)


def _with_masks(given: Any, masks: Any) -> Any:
    if isinstance(given, list):
        return [_with_masks(x, mask) for x, mask in zip(given, masks, strict=True)]
    return Tensor(given.value, layers.truth(masks.value)) if masks else given


def _name(entry: Mapping[str, Any], layer: Layer) -> str:
    return str(entry.get("name", layer.name))


def _read_by(node: Any) -> list[Reference]:
    return [item for item in flat(references(list(_arguments(node)))) if isinstance(item, tuple)]


def _counts_from_one(model: Layer, name: str) -> bool:
    return all(call for other, call, _ in flat(references(model.config["output_layers"])) if other == name)


def _first_calls(model: Layer) -> dict[str, int]:
    """Keras 2 counts the calls of some nested models from 1. The file has only calls whose results are read."""
    nodes = (node for entry, _ in model.entries for node in entry["inbound_nodes"])
    read = [*flat(references(model.config["output_layers"])), *(item for node in nodes for item in _read_by(node))]
    return {name: call for name, call, _ in sorted(read, reverse=True)}


def _in_order(model: Layer, first: Mapping[str, int]) -> Iterator[tuple[tuple[str, int], Layer, Any]]:
    """As Keras runs them: those that are furthest from the outputs first."""
    calls = {
        (_name(entry, layer), number): (layer, node)
        for entry, layer in model.entries
        for number, node in enumerate(entry["inbound_nodes"])
    }
    read = {key: [(name, n - first.get(name, 0)) for name, n, _ in _read_by(node)] for key, (_, node) in calls.items()}
    depths = Counter[tuple[str, int]]()
    for key in reversed([*graphlib.TopologicalSorter(read).static_order()]):
        for earlier in read.get(key, ()):
            depths[earlier] = max(depths[earlier], depths[key] + 1)
    return ((key, *calls[key]) for key in sorted(calls, key=lambda key: -depths[key]))

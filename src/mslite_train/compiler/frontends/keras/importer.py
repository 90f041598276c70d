"""Builds the compiler's graph from a Keras model, by calling the rule of each layer in the order that Keras does."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mslite_train.compiler.frontends.keras import attention, augmentation, layers, noise, recurrent, sound, spatial
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.call import BuildState, Call, MaskedValue, Rule, SourceState
from mslite_train.compiler.frontends.keras.layer_tree import MODELS, RECURRENT, Layer
from mslite_train.compiler.frontends.keras.operations import OPERATIONS
from mslite_train.compiler.frontends.keras.references import (
    Reference,
    arguments_of,
    calls_in_order,
    first_call_numbers,
    first_output_call_numbers,
    flatten,
    references,
    resolve,
)
from mslite_train.compiler.ir import literal, require, scope
from mslite_train.errors import Error, ModelError
from mslite_train.limits import MAX_NODES
from mslite_train.system.memory import is_out_of_memory

RULES: dict[str, Rule] = (
    layers.RULES | noise.RULES | augmentation.RULES | attention.RULES | recurrent.RULES | sound.RULES | spatial.RULES
)
# A rule need not read these options. Any other that is set and unread makes the importer refuse the layer.
_HARMLESS_OPTIONS = re.compile(
    r"name|trainable|dtype|seed|autocast|batch_(input_)?shape|.*_(initializer|regularizer|constraint)"
)
_WAY_ROUND = "Build it from the layers that docs/reference/operators.md lists, or export the model as TFLite or ONNX"
_CONVERT = "Export the model as TFLite or ONNX"
# TensorFlow's other modules have functions of the same names that mean something else, such as image.transpose.
_TENSORFLOW_MODULES = (
    "", "math", "nn", "linalg", "dtypes", "__operators__", "compat.v1", "compat.v1.math", "compat.v1.nn",
)  # fmt: skip
_MAX_VALUES = 4 * MAX_NODES  # Many values are literals, or are simplified away, and never become nodes.


def _without_masks(item: Any) -> Any:
    if isinstance(item, list):
        return [_without_masks(part) for part in item]
    return item.value if isinstance(item, MaskedValue) else item


def _count_values() -> int:
    """Return how many values have been created so far, in any graph."""
    return literal(0).serial


class Importer:
    """One build of a model, for one set of input shapes. `model` is the entry point."""

    def __init__(
        self, archive: Archive, source: SourceState, *, augment: bool, crops_in_prediction: bool = False
    ) -> None:
        self.state = BuildState(archive, self.run, source, augment, crops_in_prediction)
        self._values_at_start = _count_values()
        self._calls = 0

    def run(self, layer: Layer, arguments: Sequence[Any], options: Mapping[str, Any], training: bool | None) -> Any:
        """Call one layer or nested model, and return its results. An error gets the layer's name."""
        self._calls += 1
        fits = self._calls < MAX_NODES and _count_values() - self._values_at_start < _MAX_VALUES
        require(fits, f"it unfolds to more than {MAX_NODES} nodes")
        options = {name: value for name, value in options.items() if value is not None}
        recorded = options.pop("training", None)
        call = Call(layer, self.state, recorded if self._obeys_recorded_training(layer, recorded) else training)
        try:
            with scope(layer.name):
                results = self._apply(call, arguments, options)
                _add_activity_penalty(call, results)
        except ModelError as error:
            raise error if layer.kind in MODELS else ModelError(f"at its {layer}, {error}") from None
        except (Error, MemoryError):
            raise
        except Exception as error:  # A damaged config can fail in any way.
            if is_out_of_memory(error):
                raise
            raise ModelError(
                f"its {layer} is damaged, or is used in a way that is not supported ({error!r})"
            ) from error
        if isinstance(results, MaskedValue) and results.value.op and layer.kind not in MODELS:
            results.value.name = results.value.name or layer.name
        return results

    def _obeys_recorded_training(self, layer: Layer, training: object) -> bool:
        """Whether a call's own `training` holds. From Keras 3.0 to 3.15, `fit` and `predict` overwrite it."""
        if self.state.archive.is_keras_2:  # It may record True as the default of an augmentation layer.
            return training is False or (training is True and not layer.kind.startswith("Random"))
        return isinstance(training, bool) and self.state.archive.is_since(3, 16)

    def _apply(self, call: Call, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Find the layer's rule, bring the arguments into the form that it takes, and call it."""
        layer = call.layer
        if layer.kind in MODELS:
            inputs = flatten([*arguments, *options.pop("inputs", ())])
            masks = flatten(options.pop("mask", [None] * len(inputs)))
            inputs = [MaskedValue(x.value, mask.value) if mask else x for x, mask in zip(inputs, masks, strict=True)]
            return self.model(layer, inputs, call.training)
        if layer.is_operation or layer.kind in ("TFOpLambda", "SlicingOpLambda"):
            return self._operation(call, arguments, options)
        require(layer.kind != "Lambda", f"there is Python code, which is never run. {_WAY_ROUND}")
        require(layer.kind in RULES, f"the layer is not supported. {_WAY_ROUND}")
        for name in ("inputs", "sequences"):
            if name in options:  # The first argument was passed by keyword.
                arguments = [options.pop(name), *arguments]
        # The rules of the listed layers take `mask` themselves. For the others, it replaces the input's mask.
        if "mask" in options and layer.kind not in (*RECURRENT, "Bidirectional", "Softmax", "BatchNormalization"):
            arguments = [_with_masks(arguments[0], options.pop("mask")), *arguments[1:]]
        results = RULES[layer.kind](call, *arguments, **options)
        for name, value in layer.config.items():
            require(
                not value or name in call.read or _HARMLESS_OPTIONS.fullmatch(name),
                f"its {name}={value!r} is not supported",
            )
        return results

    def _operation(self, call: Call, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Apply a function that was called between layers, such as `keras.ops.add` or `tf.reshape`."""
        full_name = call.layer.kind if call.layer.is_operation else call.get("function")
        module, _, name = full_name.rpartition(".")
        if name == "split" and len(arguments) > 1:  # TensorFlow's, whose second argument means sizes.
            options = dict(zip(("num_or_size_splits", "axis"), arguments[1:], strict=False)) | options
            arguments = arguments[:1]
        operation = OPERATIONS.get(name.lower().replace("_", ""))
        require(operation and module in _TENSORFLOW_MODULES, f"the operation {full_name} is not supported. {_CONVERT}")
        assert operation
        config = {key: references(item) for key, item in call.layer.config.items()} if call.layer.is_operation else {}
        settings = {
            key: _without_masks(item) for key, item in (config | options).items() if key not in ("name", "trainable")
        }
        if "slice_spec" in settings:
            settings["key"] = settings.pop("slice_spec")
        if module and name.endswith("softmax") and settings.get("axis", -1) is None:  # TensorFlow's default.
            del settings["axis"]
        # An argument that our version of the function lacks is fine only if it is switched off.
        for key in settings.keys() - inspect.signature(operation).parameters.keys():
            value = settings.pop(key)
            require(value is None or value is False, f"the argument {key} of {full_name} is not supported. {_CONVERT}")
        result = operation(*_without_masks(list(arguments)), **settings)
        return [MaskedValue(y) for y in result] if isinstance(result, list) else MaskedValue(result)

    def model(self, model: Layer, inputs: Sequence[MaskedValue], training: bool | None) -> Any:
        """Run the layers of a Sequential or a functional model, and return its output or its outputs."""
        if model.kind == "Sequential":
            x = inputs[0] if len(inputs) == 1 else list(inputs)
            for _, layer in model.entries:
                if layer.kind != "InputLayer":
                    x = self.run(layer, [x], {}, training)
            return x
        input_references = flatten(references(model.config["input_layers"]))
        # The outputs of each call, by the layer's name and the call's number, counted from 0.
        results = {(name, 0): [x] for (name, _, _), x in zip(input_references, inputs, strict=True)}
        is_keras_2 = self.state.archive.is_keras_2
        first_numbers = first_call_numbers(model) if is_keras_2 else {}

        def look_up(reference: Reference) -> MaskedValue:
            call_number = reference.call - first_numbers.get(reference.layer, 0)
            return results[reference.layer, call_number][reference.output]

        for key, layer, node in calls_in_order(model, first_numbers):
            arguments, options = resolve(list(arguments_of(node)), look_up)
            results[key] = flatten(self.run(layer, arguments, options, training))
        if not is_keras_2:
            first_numbers = first_output_call_numbers(model, called=results)
        outputs = resolve(model.config["output_layers"], look_up)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs


def _add_activity_penalty(call: Call, results: Any) -> None:
    """Penalize a layer's results. In Keras 3, attention has only the penalties of its dense layers."""
    kind = call.layer.kind
    if not call.layer.has_activity_penalty or (kind == "MultiHeadAttention" and not call.is_keras_2):
        return
    if kind == "ActivityRegularization":
        penalty = float(call.get("l1", 0)), float(call.get("l2", 0))
    else:
        penalty = call.penalty("activity_regularizer")
    for y in flatten(results):
        call.penalize(y.value, *penalty)


def _with_masks(inputs: Any, masks: Any) -> Any:
    """Return one input or a list of them, each with the mask that was passed for it, if any."""
    if isinstance(inputs, list):
        return [_with_masks(x, mask) for x, mask in zip(inputs, masks, strict=True)]
    return MaskedValue(inputs.value, layers.as_boolean(masks.value)) if masks else inputs

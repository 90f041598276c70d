"""Opens a Keras file as a `Source`: its inputs, a function that builds its graph, and what it was compiled with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.archive import Archive, pack_archive, read_h5, read_keras
from mslite_train.compiler.frontends.keras.augmentation import with_stated_pixel_range
from mslite_train.compiler.frontends.keras.call import MaskedValue, SourceState
from mslite_train.compiler.frontends.keras.compilation import losses_of, optimizer_of
from mslite_train.compiler.frontends.keras.importer import Importer
from mslite_train.compiler.frontends.keras.layer_tree import MODELS, Layer, model_of, weights_of
from mslite_train.compiler.frontends.keras.references import flatten, references
from mslite_train.compiler.frontends.source import CompiledLoss, Source, reporting_damage
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Graph, Role, Shape, Value, require
from mslite_train.compiler.optimizers import KerasOptimizer
from mslite_train.errors import ModelError

_DAMAGED = "its config is damaged"
_OPTIMIZER_KEYS = ("optimizer", "optimizer_config")
_LOSS_KEYS = ("loss", "loss_weights")


def open_keras(data: bytes, kind: str, *, augment: bool) -> Source:
    with reporting_damage(_DAMAGED):
        return source_of(read_keras(data) if kind == "keras" else read_h5(data), augment=augment)


def _declared_input(layer: Layer) -> tuple[Shape, DType]:
    """Return the input shape and type that a first layer declares. The batch is dynamic (-1), whatever it says."""
    while layer.kind in MODELS:
        _, layer = layer.entries[0]
    config = layer.config
    shape = references(config.get("batch_shape") or config.get("batch_input_shape"))
    require(shape, "it does not say what shape its input has. Start it with keras.Input, and save it again")
    require(not (config.get("sparse") or config.get("ragged")), f"its input {layer.name!r} is sparse or ragged")
    require(
        all(size is None or (isinstance(size, int) and size > 0) for size in shape), f"its input has the shape {shape}"
    )
    name = config.get("dtype") if layer.kind == "InputLayer" else "float32"
    require(name != "string", f"its input {layer.name!r} is text. Turn that into numbers first")
    kind = "f" if not name or "float" in str(name) else np.dtype(name).kind
    # Bytes are a camera's pixels, which an export should take as they are.
    dtype = np.dtype(np.uint8) if name == "uint8" else {"f": FLOAT, "b": BOOL}.get(kind, INT)
    return (-1, *(size or -1 for size in shape[1:])), dtype


def _inputs_of(model: Layer) -> dict[str, tuple[Shape, DType]]:
    """Return each input's shape and type, by its key if the inputs are a dict, and else by its layer's name."""
    if model.kind == "Sequential":
        first = model.entries[0][1]
        return {first.name if first.kind == "InputLayer" else "input": _declared_input(first)}
    layers = {layer.name: layer for _, layer in model.entries}
    listed = references(model.config["input_layers"])
    names = sorted(listed) if isinstance(listed, dict) else [name for name, _, _ in flatten(listed)]
    return {
        name: _declared_input(layers[layer_name])
        for name, (layer_name, _, _) in zip(names, flatten(listed), strict=True)
    }


def _output_names(model: Layer, count: int) -> list[str]:
    """Name the outputs by the keys of their dict, or else by their layers. A repeated name gets its position."""
    listed = references(model.config.get("output_layers"))
    names = [model.entries[-1][1].name] * count if listed is None else [name for name, _, _ in flatten(listed)]
    if isinstance(listed, dict) and len(listed) == count:
        names = sorted(listed)
    return [f"{name}_{position}" if name in names[:position] else name for position, name in enumerate(names)]


def _holds_tokens(x: Value, graph: Graph) -> bool:
    """Whether the float input `x` is only cast to indices, and compared for a mask. Then it is better an integer.

    Keras's inputs are float32 unless they say otherwise, also those that only go into an embedding.
    """
    readers = {(y.op, y.dtype) for y in graph.values() if x in y.inputs}
    return x.dtype == FLOAT and readers - {(ops.not_equal, BOOL)} == {(ops.cast, INT)}


def _sample_rate(model: Layer) -> int:
    """Return the rate of sound that the model's spectrogram layers are made for, or 0 if they name none or several."""
    rates = [layer.config.get("sampling_rate") for layer in model.walk() if layer.kind == "MelSpectrogram"]
    is_one_rate = rates and isinstance(rates[0], int) and rates.count(rates[0]) == len(rates)
    return int(rates[0] or 0) if is_one_rate else 0


def source_of(archive: Archive, *, augment: bool = False) -> Source:
    """Return the source. With `augment`, the model's augmentation layers act in training."""
    model = model_of(archive)
    source_state = SourceState()
    declared = _inputs_of(model)
    weights = weights_of(model)

    def build_on(inputs: tuple[Value, ...]) -> Graph:
        try:
            return import_model(inputs, Importer(archive, source_state, augment=augment))
        except ModelError:
            if not any(layer.kind == "RandomCrop" for layer in model.walk()):
                raise
        # Keras predicts on images that are not cropped, and so can only train a net that needs the crop's size.
        source_state.refusals.clear()
        return import_model(inputs, Importer(archive, source_state, augment=augment, crops_in_prediction=True))

    def import_model(inputs: tuple[Value, ...], importer: Importer) -> Graph:
        results = flatten(importer.model(model, [MaskedValue(x) for x in inputs], None))
        names = _output_names(model, len(results))
        return Graph(
            inputs,
            {name: y.value for name, y in zip(names, results, strict=True)},
            has_baked_sizes=True,
            activity_regularizers=tuple(importer.state.activities),
            masks={name: y.mask for name, y in zip(names, results, strict=True) if y.mask},
            # In these versions, a masked step still counts in the number by which the loss is divided.
            divides_by_all_steps=not archive.is_since(2, 10) and (archive.is_since(2, 3) or not archive.is_standalone),
        )

    def build(shapes: Mapping[str, Shape]) -> Graph:
        with reporting_damage(_DAMAGED):
            inputs = [Value(shapes[name], dtype, Role.INPUT, name) for name, (_, dtype) in declared.items()]
            graph = build_on(tuple(inputs))
            tokens = {x for x in inputs if _holds_tokens(x, graph)}
            if not tokens:
                return graph
            return build_on(tuple(Value(x.shape, INT, Role.INPUT, x.name) if x in tokens else x for x in inputs))

    def origin(stored: Collection[str], with_losses: bool) -> str:
        """Return the archive for the manifest, without the weights that the training file has `stored` anyway."""
        keys = (*_OPTIMIZER_KEYS, *_LOSS_KEYS) if with_losses else _OPTIMIZER_KEYS
        compiled = {key: item for key, item in archive.compiled.items() if key in keys}
        return pack_archive(
            replace(archive, compiled=compiled), {weight.path for weight in weights if weight.name in stored}
        )

    def losses() -> Mapping[str, CompiledLoss]:
        with reporting_damage("its compiled loss is damaged, so pass loss="):
            listed = references(model.config.get("output_layers"))
            return losses_of(archive, _output_names(model, 1 if listed is None else len(flatten(listed))))

    def optimizer() -> KerasOptimizer | None:
        with reporting_damage("its compiled optimizer is damaged, so pass optimizer="):
            return optimizer_of(archive)

    shapes = {name: shape for name, (shape, _) in declared.items()}
    dynamic_axes = {
        name: ("batch", *(f"{name}_{axis}" if size == -1 else None for axis, size in enumerate(shape) if axis))
        for name, shape in shapes.items()
    }
    frozen = frozenset(weight.name for weight in weights if not weight.trains)
    metadata = replace(archive.metadata, sample_rate=archive.metadata.sample_rate or _sample_rate(model))
    return Source(
        shapes,
        build,
        dynamic_axes=dynamic_axes,
        metadata=with_stated_pixel_range(metadata, model) if augment and len(shapes) == 1 else metadata,
        frozen=frozen,
        encode_keras_file=origin,
        losses=losses,
        optimizer=optimizer,
        constraints=source_state.constraints,
        refusals=source_state.refusals,
    )

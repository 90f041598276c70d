"""A Keras file as a source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.archive import Archive, packed, read_h5, read_keras
from mslite_train.compiler.frontends.keras.call import Findings, Tensor
from mslite_train.compiler.frontends.keras.compilation import losses_of, optimizer_of
from mslite_train.compiler.frontends.keras.importer import Importer, flat, references
from mslite_train.compiler.frontends.keras.tree import MODELS, Layer, model_of, weights_of
from mslite_train.compiler.frontends.source import CompiledLoss, Source, reporting_damage
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Graph, Role, Shape, Value, require
from mslite_train.compiler.optimizers import KerasOptimizer

_DAMAGED = "its config is damaged"
_OPTIMIZER_KEYS, _LOSS_KEYS = ("optimizer", "optimizer_config"), ("loss", "loss_weights")


def open_keras(data: bytes, kind: str, *, augment: bool) -> Source:
    with reporting_damage(_DAMAGED):
        return source_of(read_keras(data) if kind == "keras" else read_h5(data), augment=augment)


def _declared(layer: Layer) -> tuple[Shape, DType]:
    """The batch is open, whatever the file says."""
    config = layer.config
    while layer.kind in MODELS:
        config = (layer := layer.entries[0][1]).config
    shape = references(config.get("batch_shape") or config.get("batch_input_shape"))
    require(shape, "it does not say what shape its input has. Start it with keras.Input, and save it again")
    require(not (config.get("sparse") or config.get("ragged")), f"its input {layer.name!r} is sparse or ragged")
    require(
        all(size is None or (isinstance(size, int) and size > 0) for size in shape), f"its input has the shape {shape}"
    )
    name = config.get("dtype") if layer.kind == "InputLayer" else "float32"
    require(name != "string", f"its input {layer.name!r} is text. Turn that into numbers first")
    kind = np.dtype("float32" if "float" in str(name or "float") else name).kind
    return (-1, *(size or -1 for size in shape[1:])), {"f": FLOAT, "b": BOOL}.get(kind, INT)


def _inputs_of(model: Layer) -> dict[str, tuple[Shape, DType]]:
    if model.kind == "Sequential":
        first = model.entries[0][1]
        return {first.name if first.kind == "InputLayer" else "input": _declared(first)}
    layers, listed = {layer.name: layer for _, layer in model.entries}, references(model.config["input_layers"])
    names = sorted(listed) if isinstance(listed, dict) else [name for name, _, _ in flat(listed)]
    return {name: _declared(layers[own]) for name, (own, _, _) in zip(names, flat(listed), strict=True)}


def _output_names(model: Layer, count: int) -> list[str]:
    listed = references(model.config.get("output_layers"))
    names = [model.entries[-1][1].name] * count if listed is None else [name for name, _, _ in flat(listed)]
    names = sorted(listed) if isinstance(listed, dict) and len(listed) == count else names
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _are_tokens(x: Value, graph: Graph) -> bool:
    """Keras's inputs are float32 unless they say otherwise, also those that only go into an embedding."""
    readers = {(y.op, y.dtype) for y in graph.values() if x in y.inputs}
    return x.dtype == FLOAT and readers - {(ops.not_equal, BOOL)} == {(ops.cast, INT)}


def source_of(archive: Archive, *, augment: bool = False) -> Source:
    model, found = model_of(archive), Findings()
    declared, weights = _inputs_of(model), weights_of(model)

    def built(inputs: tuple[Value, ...]) -> Graph:
        importer = Importer(archive, found, augment=augment)
        results = flat(importer.model(model, [Tensor(x) for x in inputs], None))
        names = _output_names(model, len(results))
        return Graph(
            inputs,
            {name: y.value for name, y in zip(names, results, strict=True)},
            sized=True,
            activities=tuple(importer.state.activities),
            masks={name: y.mask for name, y in zip(names, results, strict=True) if y.mask},
            divides_by_all_steps=not archive.is_since(2, 10) and (archive.is_since(2, 3) or not archive.is_standalone),
        )

    def build(shapes: Mapping[str, Shape]) -> Graph:
        with reporting_damage(_DAMAGED):
            graph = built(tuple(Value(shapes[name], dtype, Role.INPUT, name) for name, (_, dtype) in declared.items()))
            if tokens := {x for x in graph.inputs if _are_tokens(x, graph)}:
                return built(tuple(Value(x.shape, INT, Role.INPUT, x.name) if x in tokens else x for x in graph.inputs))
            return graph

    def origin(stored: Collection[str], with_losses: bool) -> str:
        keys = (*_OPTIMIZER_KEYS, *_LOSS_KEYS) if with_losses else _OPTIMIZER_KEYS
        compiled = {key: item for key, item in archive.compiled.items() if key in keys}
        return packed(replace(archive, compiled=compiled), {weight.path for weight in weights if weight.name in stored})

    def losses() -> Mapping[str, CompiledLoss]:
        with reporting_damage("its compiled loss is damaged, so pass loss="):
            listed = references(model.config.get("output_layers"))
            return losses_of(archive, _output_names(model, 1 if listed is None else len(flat(listed))))

    def optimizer() -> KerasOptimizer | None:
        with reporting_damage("its compiled optimizer is damaged, so pass optimizer="):
            return optimizer_of(archive)

    shapes = {name: shape for name, (shape, _) in declared.items()}
    dynamic_axes = {
        name: ("batch", *(f"{name}_{axis}" if size == -1 else None for axis, size in enumerate(shape) if axis))
        for name, shape in shapes.items()
    }
    frozen = frozenset(weight.name for weight in weights if not weight.trains)
    return Source(
        shapes,
        build,
        dynamic_axes=dynamic_axes,
        metadata=archive.metadata,
        frozen=frozen,
        origin=origin,
        losses=losses,
        optimizer=optimizer,
        constraints=found.constraints,
        obstacles=found.obstacles,
    )

"""Gives a model that came from Keras back, with its trained weights."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from mslite_train.compiler.backends.keras import swap_last_activation, with_weights, write
from mslite_train.compiler.frontends.keras.archive import Archive, need_h5py, unpacked
from mslite_train.compiler.frontends.keras.source import source_of
from mslite_train.compiler.ir import Array, Graph, evaluate, require
from mslite_train.compiler.lora import DOWN, UP
from mslite_train.errors import ModelError
from mslite_train.export.networks import at_rows, network_of
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Adapters
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer


def keras_file(trainer: Trainer, kind: str) -> bytes:
    require(trainer.file.manifest.origin, "it was not made from a Keras file. Export it as .tflite or .onnx")
    need_h5py()
    try:
        archive = unpacked(trainer.file.manifest.origin)
        require(archive.kind == kind, f"it was made from a .{archive.kind} file, so export that. Keras converts it")
        archive.metadata = trainer.file.manifest.metadata
        names = weights.names_of(trainer, "parameter", "statistic", "buffer")
        arrays = {name: weights.view_of(trainer, name) for name in names}
        network = network_of(trainer, None)
        adapters = trainer.file.manifest.adapters
        if adapters:
            arrays |= _merged(arrays, adapters)
        if with_weights(archive, arrays, _rank_of_features(network.own)) or adapters:
            graph = at_rows(network, 1) or network.own
            require(
                _computes(archive, graph) or (swap_last_activation(archive) and _computes(archive, graph)),
                "its adapters cannot be merged into Keras's layers. Export it as .tflite or .onnx"
                if adapters
                else "its new head cannot be written in Keras's layers. Put the head on in Keras, before training",
            )
        return write(archive)
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError("the Keras model in its manifest is damaged") from None


def _merged(arrays: Mapping[str, Array], adapters: Adapters) -> dict[str, Array]:
    """The kernels of the adapted layers."""
    found = {}
    for layer, name in adapters.layers.items():
        change = (arrays[layer + UP] @ arrays[layer + DOWN]).T * np.float32(adapters.alpha / adapters.rank)
        found[name] = arrays[name] + change.reshape(arrays[name].shape)
    return found


def _rank_of_features(graph: Graph) -> int:
    """Of what a head that was added pools."""
    return max((y.rank for y in graph.values() if y.op and y.layer == "head" and y.depends_on_inputs), default=2)


def _computes(archive: Archive, graph: Graph) -> bool:
    """On a trial in NumPy. Tokens are 1 and then 0, so that masks show."""
    random = np.random.default_rng(0)
    arrays = {
        x.name: random.random(x.shape) if x.dtype.kind == "f" else np.resize([1, 1, 0], x.shape).astype(x.dtype)
        for x in graph.inputs
    }
    with contextlib.suppress(ModelError):
        source = source_of(archive)
        shapes = {name: tuple(map(abs, shape)) for name, shape in source.shapes.items()}
        other = source.build(shapes | {x.name: x.shape for x in graph.inputs})
        outputs = [other.outputs.get(name) or [*other.outputs.values()][-1] for name in graph.outputs]
        wanted = evaluate([*graph.outputs.values()], {x: arrays[x.name] for x in graph.inputs})
        found = evaluate(outputs, {x: arrays.get(x.name, np.zeros(x.shape, x.dtype)) for x in other.inputs})
        return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(wanted, found, strict=True))
    return False

"""Exports a model that came from Keras: its source, which the manifest stores, with the trained weights in it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mslite_train.compiler.backends.keras import set_archive_weights, swap_last_activation, write
from mslite_train.compiler.frontends.keras.archive import Archive, require_h5py, unpack_archive
from mslite_train.compiler.frontends.keras.source import source_of
from mslite_train.compiler.ir import Array, Graph, evaluate, require
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.errors import ModelError
from mslite_train.export.models import Exportable
from mslite_train.export.networks import sizes_at_batch_size
from mslite_train.export.options import Options
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Adapters
from mslite_train.formats.pieces import Piece
from mslite_train.system import lazy


def export_keras_file(model: Exportable, options: Options) -> list[Piece]:
    """Return the pieces of a .keras or .h5 file. Raises ModelError with a clause that says why there is none."""
    manifest = model.manifest
    require(manifest.origin, "it was not made from a Keras file. Export it as .tflite or .onnx")
    require_h5py()
    try:
        archive = unpack_archive(manifest.origin)
        kind = archive.kind
        require(kind == options.format, f"it was made from a .{kind} file, so export that. Keras converts it")
        archive.metadata = manifest.metadata
        _store_weights(model, archive, options)
        return write(archive)
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError("the Keras model in its manifest is damaged") from None


def _store_weights(model: Exportable, archive: Archive, options: Options) -> None:
    """Put the trained weights into `archive`. With a new head or adapters, check that it computes the same."""
    arrays = model.weights()
    network = model.network(options)
    adapters = model.manifest.adapters
    if adapters:
        arrays |= _kernels_with_adapters_merged(arrays, adapters)
    has_new_head = set_archive_weights(archive, arrays, _rank_of_head_input(network.graph))
    if not has_new_head and not adapters:
        return
    graph = with_static_sizes(network.graph, sizes_at_batch_size(network, 1) or network.graph.dimensions.examples)
    if _computes_the_same(archive, graph):
        return
    if swap_last_activation(archive) and _computes_the_same(archive, graph):
        return
    if adapters:
        raise ModelError("its adapters cannot be merged into Keras's layers. Export it as .tflite or .onnx")
    raise ModelError("its new head cannot be written in Keras's layers. Put the head on in Keras, before training")


def _kernels_with_adapters_merged(arrays: Mapping[str, Array], adapters: Adapters) -> dict[str, Array]:
    def merge(kernel: Array, up: Array, down: Array) -> Array:
        change = (up @ down).T * np.float32(adapters.alpha / adapters.rank)
        return np.asarray(kernel + change.reshape(kernel.shape))

    kernels = {}
    for layer, name in adapters.layers.items():
        operands = arrays[name], arrays[layer + LORA_B_SUFFIX], arrays[layer + LORA_A_SUFFIX]
        kernels[name] = lazy.computed(merge, *operands, shape=arrays[name].shape, dtype=np.float32)
    return kernels


def _rank_of_head_input(graph: Graph) -> int:
    """Return the rank of the features that an added head pools."""
    head = [value for value in graph.values() if value.op and value.layer == "head" and value.depends_on_inputs]
    return max((value.rank for value in head), default=2)


def _computes_the_same(archive: Archive, graph: Graph) -> bool:
    """Whether the Keras model and `graph` give the same outputs for a made-up batch, in NumPy."""
    random = np.random.default_rng(0)
    # Tokens have zeros among them, so that masks show.
    arrays = {
        x.name: random.random(x.shape) if x.dtype.kind == "f" else np.resize([1, 1, 0], x.shape).astype(x.dtype)
        for x in graph.inputs
    }
    try:
        source = source_of(archive)
        shapes = {name: tuple(map(abs, shape)) for name, shape in source.shapes.items()}  # A size of -1 becomes 1.
        keras_graph = source.build(shapes | {x.name: x.shape for x in graph.inputs})
        keras_outputs = [
            keras_graph.outputs.get(name) or list(keras_graph.outputs.values())[-1] for name in graph.outputs
        ]
        expected = evaluate(list(graph.outputs.values()), {x: arrays[x.name] for x in graph.inputs})
        keras_inputs = {x: arrays.get(x.name, np.zeros(x.shape, x.dtype)) for x in keras_graph.inputs}
        got = evaluate(keras_outputs, keras_inputs)
    except ModelError:
        return False
    pairs = zip(expected, got, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs)

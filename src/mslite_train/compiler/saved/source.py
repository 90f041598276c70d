"""Opens a saved training model as a source, from the network and the setup that its manifest stores.

`passes.py` decides what of it `make_trainable` keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

from mslite_train.compiler.backends.onnx import template as onnx_template
from mslite_train.compiler.backends.tflite.template import write_weights
from mslite_train.compiler.frontends.keras.archive import unpack_archive
from mslite_train.compiler.frontends.keras.layer_tree import model_of
from mslite_train.compiler.frontends.keras.noise import is_augmentation
from mslite_train.compiler.frontends.keras.source import source_of
from mslite_train.compiler.frontends.source import Source, reporting_damage
from mslite_train.compiler.frontends.stored_network import Network, decode_network
from mslite_train.compiler.ir import Graph, Role
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.optimizers import Optimizer
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.compiler.passes.state import own_inputs
from mslite_train.compiler.saved.setup import TrainingSetup, infer_setup
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Manifest, compress_field, decompress_field, read_manifest
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.formats.msfile.roles import OPTIMIZERS, Roles, find_roles
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import read_editable

_DAMAGED = "its manifest is damaged"


@dataclass(frozen=True, kw_only=True)
class SavedModel(Source):
    """Its `build` gives the graph of `network` whatever the shapes, since that has its dynamic dimensions already."""

    file: msfile.Graph
    manifest: Manifest
    roles: Roles
    network: Network
    setup: TrainingSetup
    loss_specs: list[LossSpec]  # These two are those of the setup.
    optimizers: list[Optimizer]
    learning_rate: float  # The present one of the first optimizer.

    def int8_weights(self) -> dict[str, QuantizedWeight]:
        """Return the frozen weights that the file has as int8, by name."""
        tensors = {tensor.name: tensor for tensor in self.file.tensors}
        entries = [entry for entry in composites_of(self.file, self.manifest) if entry.kind == "int8_weight"]
        dense_names = {entry.operands[0] for entry in entries if entry.options.get("is_dense")}
        return {
            name: QuantizedWeight(tensors[name].array(), tensors[scales].array(), name in dense_names)
            for name, scales in self.manifest.scales.items()
        }


def open_saved_model(file: msfile.Graph, *, augment: bool) -> SavedModel:
    """Without `augment`, the augmentation layers of a Keras source are left out. A ModelError's text is a clause."""
    msfile.check(file)
    manifest = read_manifest(file)
    if not (manifest and manifest.network):
        raise ModelError(
            "it is a training model without a stored network, as MindSpore, the first releases and sources with "
            "unknown operators give. Open it with mt.TrainModel, or start from its export"
        )
    with reporting_damage(_DAMAGED):
        return _open(file, manifest, augment=augment)


def _open(file: msfile.Graph, manifest: Manifest, *, augment: bool) -> SavedModel:
    import msgspec  # Reading the manifest has imported it. Other sources do not need it.

    roles = find_roles(file, manifest)
    network = decode_network(manifest.network, file)
    graph = network.graph
    archive = unpack_archive(manifest.origin) if manifest.origin else None
    keras_source = source_of(archive) if archive else None
    if network.setup is None:
        setup = infer_setup(file, manifest, roles, graph, keras_source)
    else:
        setup = msgspec.convert(network.setup, TrainingSetup)
    if archive and not augment:
        graph = without_dropout(
            graph, {layer.name for layer in model_of(archive).walk() if is_augmentation(layer.kind)}
        )
    trainable = {name for group in setup.groups for name in group.parameters} or manifest.gradients.keys()
    first_update = roles.optimizers[0]
    learning_rate = file.tensors[first_update.inputs[OPTIMIZERS[first_update.op].learning_rate]].array().item()
    return SavedModel(
        shapes={x.name: tuple(-1 if is_dynamic(size) else size for size in x.shape) for x in own_inputs(graph)},
        build=lambda shapes: graph,
        metadata=manifest.metadata,
        frozen=frozenset(graph.constants(Role.PARAMETER).keys() - trainable),
        encode_keras_file=keras_source.encode_keras_file if keras_source else None,
        interface=functools.partial(_interface, manifest.source, graph),
        has_per_tensor_scales=manifest.plain_scales,
        losses=keras_source.losses if keras_source else dict,
        constraints=setup.constraints,
        refusals=setup.refusals,
        file=file,
        manifest=manifest,
        roles=roles,
        network=replace(network, graph=graph),
        setup=setup,
        loss_specs=[loss.to_spec() for loss in setup.losses],
        optimizers=[group.to_optimizer() for group in setup.groups],
        learning_rate=learning_rate,
    )


def _interface(source: SourceInterface | None, graph: Graph, stored_weights: Collection[str]) -> SourceInterface | None:
    """Return the record of the first source. Its template takes back the weights that are stored no longer."""
    if not (source and source.template):
        return source
    constants = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER)
    leaving = constants.keys() - {*stored_weights, *source.head_weights}
    weights = {name: x.data for name, x in constants.items() if name in leaving and x.data is not None}
    if not weights:
        return source
    with reporting_damage(_DAMAGED):
        if source.format == "onnx":
            return onnx_template.with_weights(source, weights)
        file = read_editable(decompress_field(source.template))
        write_weights(file, [use for use in source.operator_inputs if use.weight in weights], weights)
        return replace(source, template=compress_field(file.to_bytes()))

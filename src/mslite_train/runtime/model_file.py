"""What a training .ms file says: its graph, its manifest, and its inputs and outputs.

This is the part of a `Trainer` that training leaves alone. The values of the float32 constants are not here: they
live in the memory of a `Session`.
"""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mslite_train import capi
from mslite_train.capi.runtime import runtime
from mslite_train.compiler.backends.ms.sizes import read_sizes
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import ModelError, Option
from mslite_train.formats.msfile import Graph, edits, load, write
from mslite_train.formats.msfile.enums import FLOAT32
from mslite_train.formats.msfile.long_rows import with_long_rows_doubled
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.formats.msfile.repairs import with_repairs
from mslite_train.formats.msfile.roles import CONVOLUTIONS, OPTIMIZERS, find_roles, is_training_graph
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime import batch_norms, masks
from mslite_train.runtime.frozen_base import FrozenBase, with_borrowed_data, without_borrowed_data
from mslite_train.runtime.hazards import check_official_library_can_train
from mslite_train.runtime.interface import Interface, describe
from mslite_train.system.files import Bytes, PathLike, path_of

_LARGE_FILE_BYTES = 2**22


class InferenceModelError(ModelError):
    """The file was to train, and has no optimizer."""


class ModelFile:
    """The structure of a training model. `read_model_file` makes one.

    `roles` says which nodes and tensors of `graph` are the forward pass, the loss, the weights and the optimizer.
    `sizes` is None unless the model has dynamic dimensions, and `frozen_base` unless sessions borrow frozen weights.
    `interface` exists once `set_interface` has been called, since it takes its shapes from a native model.
    """

    interface: Interface

    def __init__(self, graph: Graph, loss_names: Sequence[str], data: bytes, mapped_path: str | None) -> None:
        """`graph` views `data`. If `mapped_path` names the file of those bytes, frozen weights are read from there."""
        self.manifest = manifest_of(graph, loss_names)
        self.roles = find_roles(graph, self.manifest)
        self.frozen_base: FrozenBase | None = None
        if self.manifest.has_frozen_base and runtime().extensions.can_borrow_constants:
            self.frozen_base = FrozenBase(graph, self.manifest, data, mapped_path)
        try:
            self.sizes = read_sizes(graph, self.manifest)
        except ModelError as error:
            raise ModelError(f"The model cannot be used: {error}.") from None
        float_constants = {tensor.name for tensor in graph.tensors if tensor.data and tensor.type == FLOAT32}
        self.graph = self._without_values(graph, float_constants)
        self.dropout_layers = masks.dropout_layers(self.graph)
        self.has_training_norms = bool(batch_norms.training_norms(self.graph))
        self._has_single_value_norms: dict[tuple[int, ...], bool] = {}  # By the key of a choice of sizes.
        # MSModelSetLearningRate skips some optimizers, and reports success.
        self.has_settable_learning_rate = all(OPTIMIZERS[node.op].obeys_c_api for node in self.roles.optimizers)

    def set_interface(self, inputs: Iterable[capi.Tensor], predictions: Iterable[capi.Tensor]) -> None:
        features = [self.graph.inputs.index(index) for index in self.roles.features]
        self.interface = Interface(
            self.graph, self.manifest, describe(inputs), describe(predictions), features, self.sizes
        )

    def set_graph(self, graph: Graph, session_constants: Iterable[str]) -> None:
        """Take over the structure of `graph`, from which a session that holds those constants has been built."""
        self.graph = self._without_values(graph, session_constants)
        self.roles = find_roles(self.graph, self.manifest)

    def set_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifest:
            self.manifest = manifest
            self.graph = manifest.attached_to(self.graph)

    def forget_threshold(self) -> None:
        """Drop an anomaly detector's threshold, which holds only for the weights that it was measured with."""
        if self.manifest.metadata.threshold is not None:
            self.set_metadata(replace(self.manifest.metadata, threshold=None))

    def set_metadata(self, metadata: Metadata) -> None:
        self.set_manifest(replace(self.manifest, metadata=metadata))

    @property
    def borrowed_weights(self) -> Mapping[str, memoryview]:
        return self.frozen_base.weights if self.frozen_base else {}

    @property
    def sample_weight_names(self) -> list[str]:
        """The names of the constants that become inputs once the model is given sample weights."""
        return [term.weights for term in self.manifest.terms if term.weights]

    @property
    def takes_sample_weights(self) -> bool:
        return bool(self.manifest.terms) and all(term.weights for term in self.manifest.terms)

    def sample_weight_shapes(self, sized: SizeChoice | None) -> list[Shape]:
        shapes = {tensor.name: tensor.shape for tensor in self.graph.tensors} | dict(sized.shapes if sized else {})
        return [shapes[name] for name in self.sample_weight_names]

    def batch_size_at(self, sized: SizeChoice | None) -> int:
        if not (self.sizes and sized and self.interface.has_dynamic_batch):
            return self.interface.batch_size
        return sized.key[list(self.sizes.largest).index(str(self.sizes.batch))]

    def has_single_value_norms(self, sized: SizeChoice | None) -> bool:
        """Whether a batch of one sample leaves a training batch norm one value per channel at those sizes."""
        if self.batch_size_at(sized) > 1:
            return False
        key = sized.key if sized else ()
        if key not in self._has_single_value_norms:
            self._has_single_value_norms[key] = bool(batch_norms.single_value_norms(self.at_sizes(self.graph, sized)))
        return self._has_single_value_norms[key]

    @property
    def has_computed_filters(self) -> bool:
        graph = self.graph
        return any(node.op in CONVOLUTIONS and not graph.tensors[node.inputs[1]].is_constant for node in graph.nodes)

    @functools.cached_property
    def has_activity_penalty(self) -> bool:
        """Whether the loss depends on the batch in another way than through its terms."""
        graph = self.graph
        term_values = {term.value for term in self.manifest.terms}
        other_nodes = [node for node in graph.nodes if graph.tensors[node.outputs[0]].name not in term_values]
        penalty_nodes = graph.edited(graph.tensors, other_nodes).ancestors([self.roles.loss])
        return any(index in graph.inputs for node in penalty_nodes for index in node.inputs)

    @functools.cached_property
    def forward_size(self) -> int:
        """How many numbers the forward pass computes for a full batch."""
        return sum(self.graph.tensors[node.outputs[0]].size for node in self.roles.forward)

    def updated_names(self) -> set[str]:
        """Return the names of the constants that an update writes: trainable parameters and optimizer state."""
        return {*self.roles.optimizer_state, *(self.graph.tensors[index].name for index in self.roles.trainable)}

    def running_statistic_names(self) -> set[str]:
        """Return the names of the batch norms' means and variances that a step writes."""
        norms = batch_norms.training_norms(self.graph)
        tensors = (self.graph.tensors[index] for norm in norms for index in norm.inputs[batch_norms.MEAN_INPUT :])
        return {tensor.name for tensor in tensors if tensor.is_constant}

    def at_sizes(self, graph: Graph, sized: SizeChoice | None) -> Graph:
        """Return `graph` with its dynamic dimensions set to `sized`. None stands for the file's own sizes."""
        if self.sizes and sized and sized is not self.sizes.full:
            return self.sizes.resize_graph(graph, sized)
        return graph

    def adapt_to_library(self, graph: Graph) -> Graph:
        """Return `graph` as the loaded library has to get it in order to train it correctly."""
        if runtime().extensions.has_official_faults:
            graph = with_repairs(with_long_rows_doubled(graph) if self.sizes else graph)
            check_official_library_can_train(graph)
        return without_borrowed_data(graph, self.borrowed_weights)

    def _without_values(self, graph: Graph, names: Iterable[str]) -> Graph:
        """Drop the values of those constants, except for the ones that depend on the dynamic dimensions."""
        borrowed = self.borrowed_weights
        size_dependent = self.sizes.varying_constants if self.sizes else ()
        dropped = {*names, *borrowed}.difference(size_dependent)
        return with_borrowed_data(edits.without_values(graph, dropped), borrowed)


def read_model_file(
    source: PathLike | Bytes, loss_names: Sequence[str], *, is_large: bool
) -> tuple[ModelFile, str | bytes]:
    """Check a training model, and return it with the path or the bytes to build its first session from.

    For a large file that needs no change this is the path, so that there are never two copies of it in memory.
    """
    stored_graph, data = load(source)
    if not is_training_graph(stored_graph):
        raise InferenceModelError(
            f"This is an inference model: it has no optimizer. Run it with {Option.PREDICT}, "
            f"or make a training model of it with {Option.MAKE_TRAINABLE}."
        )
    if len(stored_graph.subgraphs) > 1:
        raise ModelError("This model has control flow, which MindSpore Lite cannot train.")
    graph = edits.with_unique_names(with_workarounds(stored_graph))
    path = path_of(source) if is_large else None
    file = ModelFile(graph, loss_names, data, path)
    graph = file.adapt_to_library(graph)
    if graph is not stored_graph:
        return file, write(graph)
    return file, data if path is None else path


class FileVersion(NamedTuple):
    """What tells one version of a file from the next."""

    inode: int
    size: int
    modified_ns: int


def large_file_version(source: object) -> FileVersion | None:
    """Return None unless `source` is the path of a large regular file."""
    if not isinstance(source, str | os.PathLike):
        return None
    status = os.stat(path_of(source))
    if stat.S_ISREG(status.st_mode) and status.st_size > _LARGE_FILE_BYTES:
        return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)
    return None

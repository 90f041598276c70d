"""What an export reads of a model: a training run with its present weights, or a source that was only opened."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Array
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.export.networks import network_of, with_outputs
from mslite_train.export.options import Options
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime import native_export, weights
from mslite_train.runtime.trainer import Trainer


class Exportable(Protocol):
    @property
    def manifest(self) -> Manifest: ...

    def network(self, options: Options) -> Network:
        """Return the forward pass, up to `options.outputs` if there are any. A ModelError's text is a clause."""

    def weights(self) -> dict[str, Array]:
        """Return the weights and buffers that the manifest's record of the source lacks, in the user's layouts."""

    def native_export(self, options: Options) -> bytes:
        """Return the .ms file that the library's own exporter writes."""

    def release_memory(self) -> None:
        """Free the activations of the model's last run, and give the system back what the process has freed."""


class TrainedModel:
    """A training run whose weights are finite. The caller holds the model's lock."""

    def __init__(self, trainer: Trainer) -> None:
        weights.check_finite_weights(trainer)
        trainer.output_ranges.store()
        self._trainer = trainer

    @property
    def manifest(self) -> Manifest:
        return self._trainer.file.manifest

    def network(self, options: Options) -> Network:
        """If the compiler cannot read a file from elsewhere, the error advises the library's own export."""
        try:
            return network_of(self._trainer, options.outputs)
        except ModelError as error:
            if self.manifest.network or not options.suit_native_export:
                raise
            clause = str(error).rstrip(".")
            raise ModelError(f"{clause}. Export it with {Option.NO_OPTIMIZE}, for the runtime's own export") from None

    def weights(self) -> dict[str, Array]:
        return {name: weights.lazy_view_of(self._trainer, name) for name in weights.settable_names(self._trainer)}

    def native_export(self, options: Options) -> bytes:
        quantize = bool(options.quantize)
        return native_export.export_inference_model(self._trainer, quantize=quantize, outputs=options.outputs)

    def release_memory(self) -> None:
        self._trainer.release_activations()


@dataclass(frozen=True)
class OpenedSource:
    """A source with its own weights, which the network has."""

    manifest: Manifest
    whole_network: Network

    def network(self, options: Options) -> Network:
        return self.whole_network if options.outputs is None else with_outputs(self.whole_network, options.outputs)

    def weights(self) -> dict[str, Array]:
        return {}

    def native_export(self, options: Options) -> bytes:
        raise InputError(f"{Option.NO_OPTIMIZE} is for a training model, which the runtime exports. Leave it out.")

    def release_memory(self) -> None:
        pass

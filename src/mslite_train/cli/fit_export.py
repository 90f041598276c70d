"""The export of `mslite-train fit`: tried before the first step, written after the last, and opened for the report."""

from __future__ import annotations

import argparse
import contextlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mslite_train import export
from mslite_train.api.datasets import spread_subset
from mslite_train.api.exporting import exportable_of
from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import OPTION_FLAGS, export_options
from mslite_train.compiler.backends import c
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.passes.quantization import with_simulated_quantization
from mslite_train.errors import Option, spelling_options
from mslite_train.export import footprint
from mslite_train.export.calibration import at_example_sizes
from mslite_train.formats import msfile
from mslite_train.formats.pieces import chunks_of
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import batch_restored
from mslite_train.system.lazy_samples import lazy_samples
from mslite_train.training.batching.data import Arrays


class Memory(NamedTuple):
    size_bytes: int  # Of the file, or in C of the constants.
    ram_bytes: int  # For one sample. It is exact for C, and else leaves out what the runtime itself takes.


def _features_of(training: Arrays) -> tuple[Array, ...]:
    """Return the features as the model takes them, unaugmented. Only the samples that are asked for are read."""
    first_sample = training.take(training.indices[:1])
    # In data whose classes take turns, evenly spaced samples could all have the same one.
    order = np.random.RandomState(0).permutation(np.asarray(training.indices))

    def feature_at(position: int) -> Array:
        feed, like = training.feeds[position], first_sample[position]
        if not feed.is_batched:
            return like
        shape = len(order), *like.shape[1:]
        samples = lazy_samples(lambda chosen: training.take(order[chosen])[position], shape, like.dtype, is_slow=False)
        return batch_restored(samples, feed.axis)

    return tuple(map(feature_at, training.interface.feature_positions))


class FitExport:
    """The file of --export, in a format of `MODEL_FORMATS`."""

    def __init__(self, options: argparse.Namespace, file_format: str) -> None:
        self.path: str = options.export
        self.format = file_format
        self.calibration: tuple[Array, ...] | None = None  # That of --calibration.
        self.widened: list[str] = []  # The layers that have got more bits than was asked.
        self._is_quiet = options.json
        self._arguments = export_options.export_arguments(options)
        if options.io == "uint8":
            self._arguments |= {"mean": options.mean, "std": options.std}
        with spelling_options(OPTION_FLAGS | {Option.BATCH_SIZE: "--export-batch-size "}):
            self._options = export.Options.from_arguments(file_format, "net", **self._arguments)
        self._training: Arrays | None = None
        self._program: Program | None = None

    @property
    def precision(self) -> str:
        return {"full": "int8", "int16": "int16", True: "int8 weights"}.get(self._options.quantize, "")

    @property
    def keeps_weights(self) -> bool:
        """Whether the trained weights can be read from it again."""
        return self.format != "c" and not (self._options.quantize or self._options.outputs)

    def _all_arguments(self, model: TrainModel) -> dict[str, Any]:
        calibration = self.calibration
        has_threshold_to_check = self._options.quantize and trainer_of(model).file.manifest.trains_anomaly_score
        if calibration is None and (self._options.activation_bits or has_threshold_to_check) and self._training:
            calibration = _features_of(self._training)
        return self._arguments | {"calibration": spread_subset(calibration)}

    def try_out(self, model: TrainModel, training: Arrays) -> int:
        """Make the export without writing it, to see that it works. Return its size."""
        self._training = training
        options = export.Options.from_arguments(self.format, "net", is_trial=True, **self._all_arguments(model))
        with exportable_of(model) as exportable, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real export gives them again.
            contents, _ = export.export_contents(exportable, options)
            return sum(memoryview(chunk).nbytes for chunk in chunks_of(contents[0]))

    def write(self, model: TrainModel) -> None:
        log = contextlib.nullcontext() if self._is_quiet else export_options.print_export_log()
        arguments = self._all_arguments(model)
        with exportable_of(model) as exportable, log:
            report = export.export(exportable, self.path, self.format, on_compiled=self._remember, **arguments)
        self.widened = report.widened

    def _remember(self, program: Program, options: export.Options) -> None:
        self._program = program if self.format == "c" else None
        self._options = replace(self._options, conversions=options.conversions)

    def memory(self, model: TrainModel) -> Memory:
        if self._program:
            return Memory(*c.memory_of(self._program))
        if self.format == "tflite":
            return Memory(os.path.getsize(self.path), footprint.tflite_tensor_bytes(self.path))
        with exportable_of(model) as exportable:
            return Memory(os.path.getsize(self.path), footprint.float_tensor_bytes(exportable.network(self._options)))

    @property
    def why_not_comparable(self) -> str:
        """A clause that says why it does not give the model's outputs for the model's samples, if it does not."""
        if self._options.streaming:
            return "it streams"
        return "it has other outputs than the model" if self._options.outputs else ""

    def open(self, threads: int | None) -> Model:
        """Open the file that was written. C takes a compiler, so its graph stands in for it, rounding where it does."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if self._program and self._program.graph:
                graph = at_example_sizes(with_simulated_quantization(self._program.graph))
                return Model(msfile.write(lower(graph)), threads=threads)
            return Model(self.path, threads=threads)

    def as_its_inputs(self, names: Sequence[str], features: Sequence[Array]) -> list[Array]:
        """Return the model's features as an app passes them to the export: as raw pixels, say, with channels last."""
        by_name = dict(zip(names, features, strict=True))
        for name, convert in self._options.conversions:
            by_name[name] = convert(by_name[name])
        return list(by_name.values())

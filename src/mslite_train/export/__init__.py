"""Exports a training run, or a source as it is, as an inference model, in any format.

`models` gives the network with its weights, `programs` has a backend translate that, and this module
checks the result and writes the files.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Array, Role
from mslite_train.errors import DivergenceError, InputError, ModelError, Option, UnsupportedError
from mslite_train.export import anomalies
from mslite_train.export.destinations import check_destination, export_format, paths_of
from mslite_train.export.images import Export
from mslite_train.export.in_place import asks_for_another_file, write_in_place
from mslite_train.export.keras import export_keras_file
from mslite_train.export.models import Exportable
from mslite_train.export.options import KERAS_FORMATS, Options, target_of
from mslite_train.export.ports import changes_source_ports, check_port_types, describe_new_scales, with_ports
from mslite_train.export.programs import build_program
from mslite_train.export.report import Report
from mslite_train.export.source_interface import CompiledExport
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.pieces import Piece, chunks_of
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import DAMAGED_ARCHIVE
from mslite_train.runtime import native_export, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import lazy
from mslite_train.system.files import PathLike, path_of, write_atomically, write_together

__all__ = ["Options", "build_program", "export", "export_contents", "export_micro_weights"]


def export(model: Exportable, path: PathLike, format: str | None, **settings: Any) -> Report:
    """Write the files of a model's `export`. `settings` are fields of Options. The caller holds the model's lock."""
    path = path_of(path)
    if format is None:
        format = export_format(path)
    options = Options.from_arguments(format, os.path.basename(os.path.splitext(path)[0]), **settings)
    check_destination(path, format)
    contents, report = export_contents(model, options)
    write_together((name, chunks_of(pieces)) for name, pieces in zip(paths_of(path, format), contents, strict=False))
    return report


def export_contents(model: Exportable, options: Options) -> tuple[Sequence[Iterable[Piece]], Report]:
    """Return the pieces of the exported file, for C also of its header, and the report.

    The pieces read the model's weights, so the caller holds the lock until it has written them.
    """
    if options.format in KERAS_FORMATS:
        with _explain_model_errors(options.format):
            return [export_keras_file(model, options)], Report()
    if not options.optimize:
        return [[model.native_export(options)]], Report()
    metadata = model.manifest.metadata
    metadata = replace(metadata, mean=options.mean or metadata.mean, std=options.std or metadata.std)
    if options.outputs is not None:  # They need not be the score.
        metadata = replace(metadata, threshold=None)
    manifest = replace(model.manifest, metadata=metadata)
    options = replace(options, plain_scales=options.format == "tflite" and manifest.plain_scales)
    options = replace(options, classifiers=manifest.classifiers, threshold=anomalies.threshold_of(manifest, options))
    if options.in_place and manifest.source and manifest.source.format == options.format:
        options = replace(options, source=manifest.source)
    with _explain_model_errors(options.format), _room_for_calibration(model, options):
        network = model.network(options)
        if options.source:
            pieces, report = _replace_source(network, manifest, options.source, options)
            contents: Sequence[Iterable[Piece]] = [pieces]
        else:
            network, manifest, options = with_ports(Export(network, manifest, options))
            program, report = _compile(network, options)
            contents = target_of(options).write(program, replace(manifest.for_inference(), source=None), options.name)
    for text in report.warnings:
        warnings.warn(text, stacklevel=4)
    return contents, report


def _compile(network: Network, options: Options) -> tuple[Program, Report]:
    program, report = build_program(network, target_of(options), options)
    _check_no_weight_is_nan(program)
    check_port_types(program, options)
    if options.on_compiled:
        options.on_compiled(program, options)
    return program, report


def _replace_source(
    network: Network, manifest: Manifest, source: SourceInterface, options: Options
) -> tuple[Iterable[Piece], Report]:
    """Write the weights into the source's own file, or else compile one with its interface."""
    if source.why_no_template == DAMAGED_ARCHIVE:
        raise ModelError(f"{DAMAGED_ARCHIVE}. Start from an intact file, or pass {Option.NOT_IN_PLACE}")
    obstacle = ""
    if not (asks_for_another_file(network, source, options) or changes_source_ports(network.graph, source, options)):
        try:
            return write_in_place(network, source, options, manifest.metadata)
        except ModelError as error:
            obstacle = str(error)
    compiled = CompiledExport(network, source, options, obstacle)
    network, options = compiled.prepare()
    network, manifest, options = with_ports(Export(network, manifest, options))
    try:
        program, report = _compile(network, options)
        file = compiled.write(program, manifest)
    except ModelError as error:
        if not obstacle:
            raise
        raise ModelError(f"it has to be compiled anew, because {obstacle}. But {error}") from None
    pieces, warning_texts = compiled.finish(file, program, manifest.metadata)
    return pieces, replace(report, warnings=[*report.warnings, *warning_texts, *describe_new_scales(program, options)])


def _check_no_weight_is_nan(program: Program) -> None:
    """Finite weights can fold into NaN, as with a batch norm whose variance is negative.

    A lazy weight is checked as it is written, which spares computing it twice.
    """

    def checked(name: str, data: Array) -> Array:
        if np.isnan(data.min(initial=0)):
            raise DivergenceError(
                f"The weight {name!r} is NaN in the export, so nothing was written. "
                "Check it, and the statistics of the batch norm that is folded into it."
            )
        return data

    for tensor in program.tensors():
        is_weight = tensor.value and tensor.value.role is Role.PARAMETER
        if not is_weight or tensor.data is None or tensor.data.dtype.kind != "f":
            continue
        if isinstance(tensor.data, lazy.LazyArray):
            tensor.data = lazy.elementwise(partial(checked, tensor.name), tensor.data, dtype=tensor.data.dtype)
        else:
            checked(tensor.name, tensor.data)


@contextlib.contextmanager
def _room_for_calibration(model: Exportable, options: Options) -> Iterator[None]:
    """Calibration runs models of its own. Their memory should add to neither the model's last run nor its next."""
    if options.calibration is None:
        yield
        return
    model.release_memory()
    yield
    model.release_memory()


@contextlib.contextmanager
def _explain_model_errors(format: str) -> Iterator[None]:
    """Make a sentence of the clause that the compiler raises as a ModelError."""
    try:
        yield
    except ModelError as error:
        raise UnsupportedError(f"The model cannot be exported as .{format}: {str(error).rstrip('.')}.") from None


def export_micro_weights(trainer: Trainer, path: PathLike, *, float16: bool, changeable: Sequence[str]) -> None:
    """Write the file of `TrainModel.export_micro_weights`."""
    path = path_of(path)
    with trainer.locked():
        weights.check_finite_weights(trainer)
        if float16:
            _check_weights_fit_float16(trainer)
        write_atomically(path, [native_export.export_micro_weights(trainer, float16=float16, changeable=changeable)])


def _check_weights_fit_float16(trainer: Trainer) -> None:
    largest = float(np.finfo(np.float16).max)
    for name in weights.names_of(trainer):
        array = weights.view_of(trainer, name)
        if max(array.max(initial=0), -array.min(initial=0)) > largest:
            raise InputError(f"{name!r} has values past {largest:g}, which float16 makes infinite. Export as float32.")

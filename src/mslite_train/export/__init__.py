"""Exports a training run, or a source as it is, as an inference model, in any format.

`models` gives the network with its weights, `programs` has a backend translate that, and this module
checks the result and writes the files.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Role
from mslite_train.errors import DivergenceError, InputError, ModelError, Option, UnsupportedError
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
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import DAMAGED_ARCHIVE
from mslite_train.runtime import native_export, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, path_of, write_atomically, write_together

__all__ = ["Options", "build_program", "export", "export_contents", "export_micro_weights"]


def export(model: Exportable, path: PathLike, format: str | None, **settings: Any) -> Report:
    """Write the files of a model's `export`. `settings` are fields of Options. The caller holds the model's lock."""
    path = path_of(path)
    if format is None:
        format = export_format(path)
    options = Options(format, os.path.basename(os.path.splitext(path)[0]), **settings)
    check_destination(path, format)
    contents, report = export_contents(model, options)
    write_together((name, [data]) for name, data in zip(paths_of(path, format), contents, strict=False))
    return report


def export_contents(model: Exportable, options: Options) -> tuple[list[bytes], Report]:
    """Return the bytes of the exported file, for C also of its header, and the report. The caller holds the lock."""
    if options.format in KERAS_FORMATS:
        with _explain_model_errors(options.format):
            return [export_keras_file(model, options)], Report()
    if not options.optimize:
        return [model.native_export(options)], Report()
    metadata = model.manifest.metadata
    metadata = replace(metadata, mean=options.mean or metadata.mean, std=options.std or metadata.std)
    manifest = replace(model.manifest, metadata=metadata)
    options = replace(options, plain_scales=options.format == "tflite" and manifest.plain_scales)
    options = replace(options, classifiers=manifest.classifiers)
    if options.in_place and manifest.source and manifest.source.format == options.format:
        options = replace(options, source=manifest.source)
    with _explain_model_errors(options.format):
        network = model.network(options)
        if options.source:
            contents, report = _replace_source(network, manifest, options.source, options)
        else:
            contents, report, _ = _compile(*with_ports(Export(network, manifest, options)))
    for text in report.warnings:
        warnings.warn(text, stacklevel=4)
    return contents, report


def _compile(network: Network, manifest: Manifest, options: Options) -> tuple[list[bytes], Report, Program]:
    target = target_of(options)
    program, report = build_program(network, target, options)
    _check_no_weight_is_nan(program)
    check_port_types(program, options)
    contents = target.write(program, replace(manifest.for_inference(), source=options.source), options.name)
    return contents, report, program


def _replace_source(
    network: Network, manifest: Manifest, source: SourceInterface, options: Options
) -> tuple[list[bytes], Report]:
    """Write the weights into the source's own file, or else compile one with its interface."""
    if source.why_no_template == DAMAGED_ARCHIVE:
        raise ModelError(f"{DAMAGED_ARCHIVE}. Start from an intact file, or pass {Option.NOT_IN_PLACE}")
    obstacle = ""
    if not (asks_for_another_file(network, source, options) or changes_source_ports(network.graph, source, options)):
        try:
            data, report = write_in_place(network, source, options, manifest.metadata)
            return [data], report
        except ModelError as error:
            obstacle = str(error)
    compiled = CompiledExport(network, source, options, obstacle)
    network, options = compiled.prepare()
    network, manifest, options = with_ports(Export(network, manifest, options))
    try:
        (data,), report, program = _compile(network, manifest, options)
    except ModelError as error:
        if not obstacle:
            raise
        raise ModelError(f"it has to be compiled anew, because {obstacle}. But {error}") from None
    data, warning_texts = compiled.finish(data, program, manifest.metadata)
    return [data], replace(report, warnings=[*report.warnings, *warning_texts, *describe_new_scales(program, options)])


def _check_no_weight_is_nan(program: Program) -> None:
    """Finite weights can fold into NaN, as with a batch norm whose variance is negative."""
    for tensor in program.tensors():
        is_weight = tensor.value and tensor.value.role is Role.PARAMETER
        data = tensor.data
        if is_weight and data is not None and data.dtype.kind == "f" and np.isnan(data.min(initial=0)):
            raise DivergenceError(
                f"The weight {tensor.name!r} is NaN in the export, so nothing was written. "
                "Check it, and the statistics of the batch norm that is folded into it."
            )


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

"""`Model`, the public class that runs, evaluates and exports any source without training it.

Whatever the source is, it runs as a .ms inference model. An export starts from the source again, since that file has
fixed sizes and workarounds for MindSpore Lite's kernels.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mslite_train.api import datasets
from mslite_train.api.exporting import ExportingModel
from mslite_train.api.sources import DescribedNet, ModelSource, SourceFile, explain_errors, is_ms_file
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.capi.callbacks import Callback
from mslite_train.errors import InputError, Option, UnsupportedError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Classifier, Metadata
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.model import InferenceModel
from mslite_train.runtime.prediction import Prediction
from mslite_train.runtime.shape_probe import probe_output_shapes
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike

if TYPE_CHECKING:
    from mslite_train.export.models import Exportable, OpenedSource
    from mslite_train.training.evaluation import SampleLoss
    from mslite_train.training.metrics import MetricsLike


class Model(InferenceModel, ExportingModel):
    """A model for inference, from a net of `mt.layers`, or a .ms, Keras, ONNX, TFLite or MindIR file or its bytes.

    A .ms file may be a training model too. An int8 file rounds as its own runtime does, but takes and gives floats.
    A path may also be a Hugging Face folder with a language model.
    `threads` is as in `TrainModel`. `input_shapes` and `batch_axis` are as in `convert`.
    """

    def __init__(
        self,
        source: ModelSource,
        *,
        threads: int | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        batch_axis: int | Mapping[str, int] | None = None,
    ) -> None:
        self._input_shapes = input_shapes
        self._batch_axis = batch_axis
        self._is_trained = False
        self._is_compiled = False
        with PublicCall([source]):
            if not isinstance(source, DescribedNet) and is_ms_file(source):
                self._open_ms_file(source, threads)
            else:
                self._open_other_format(source, threads)

    def _open_ms_file(self, source: PathLike | Bytes, threads: int | None) -> None:
        if self._input_shapes or self._batch_axis is not None:
            raise InputError(f"A .ms file has its sizes, so leave out {Option.INPUT_SHAPES} and {Option.BATCH_AXIS}.")
        graph, data = msfile.load(source)
        self._is_trained = is_training_graph(graph)
        self._source = SourceFile(source if self._is_trained and _is_regular_file(source) else data)
        if self._is_trained:
            graph, data = msfile.load(_inference_file_of(data))
        self._open(graph, data, threads)

    def _open_other_format(self, source: ModelSource, threads: int | None) -> None:
        from mslite_train.compiler import pipeline

        self._source = SourceFile(source)
        self._is_compiled = True
        with explain_errors(source, "opened"):
            opened = self._source.unchanged() if isinstance(source, DescribedNet) else source
            compiled = pipeline.compile_for_inference(opened, self._input_shapes, self._batch_axis, probe_output_shapes)
        for text in compiled.warnings:
            warnings.warn(text, stacklevel=3)
        self._open(*msfile.load(compiled.data), threads)
        self._manifest = replace(self._manifest, dynamic_axes={**compiled.dynamic_axes, **self._manifest.dynamic_axes})
        self._accepted_inputs = self._inputs_with_dynamic_dimensions()

    def _resized_file(self, file: msfile.Graph, shapes: list[Shape]) -> msfile.Graph:
        """A compiled file holds for its sizes alone, so the source is compiled again for any but another batch size."""
        from mslite_train.compiler import pipeline

        if self._is_compiled:
            file_shapes = [file.tensors[index].shape for index in file.inputs]
            wanted: dict[str, Shape] = {}
            for spec, old, new in zip(self._interface.input_specs, file_shapes, shapes, strict=True):
                wanted[spec.info.name] = tuple(old[i] if i == spec.batch_axis else size for i, size in enumerate(new))
            if list(wanted.values()) != file_shapes:
                input_shapes = {**(self._input_shapes or {}), **wanted}
                source = self._source.unchanged()
                compiled = pipeline.compile_for_inference(source, input_shapes, self._batch_axis, probe_output_shapes)
                file = msfile.read(compiled.data)
        return super()._resized_file(file, shapes)

    def _start_prediction(
        self, inputs: Sequence[object], before: Callback | None, after: Callback | None
    ) -> Prediction:
        return super()._start_prediction(datasets.features_of(self, inputs), before, after)

    def evaluate(
        self,
        x: object,
        y: object = None,
        *more: object,
        loss: SampleLoss | None = None,
        metrics: MetricsLike | None = None,
    ) -> dict[str, Any]:
        """Return a classifier's "accuracy" and the `metrics`, given an array for each input, and then the labels.

        Labels may be class names. A dataset has its own.

        The result has a "loss" if the file is a training model, or if `loss(labels, outputs)` gives each sample's.
        `metrics` is as in `TrainModel.evaluate`.
        """
        with self._lock, PublicCall():
            from mslite_train.training import inference_scores

            self._check_open()
            if self._is_trained:
                with self._training_model() as model:
                    return model.evaluate(x, y, *more, loss=loss, metrics=metrics, verbose=0)
            arrays = datasets.labelled_arrays(self, (x,) if y is None else (x, y, *more), metrics)
            return inference_scores.evaluate(self, arrays, loss, metrics, self._find_binary_classifier)

    def _find_binary_classifier(self, output: str) -> Classifier | None:
        from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output

        value = self._opened_source().whole_network.graph.outputs[output]
        info = analyze_output(value)
        is_binary = info.kind is OutputKind.PROBABILITIES and info.class_axis is None and value.rank <= 2
        return Classifier(None, has_probabilities=True) if is_binary else None

    def _training_model(self) -> TrainModel:
        source = self._source.unchanged()
        assert isinstance(source, str | bytes)
        model = TrainModel(source, threads=self._threads)
        trainer_of(model).file.set_metadata(self._manifest.metadata)
        return model

    def _opened_source(self) -> OpenedSource:
        from mslite_train.compiler import pipeline
        from mslite_train.export.models import OpenedSource

        source = self._source.unchanged()
        batch_axis = self._batch_axis
        if not self._is_compiled:
            batch_axis = {x.info.name: x.batch_axis for x in self._interface.input_specs if x.batch_axis is not None}
        with explain_errors(source, "exported"):
            return OpenedSource(
                *pipeline.read_for_export(source, self._input_shapes, batch_axis, self._manifest, probe_output_shapes)
            )

    @contextlib.contextmanager
    def _exportable(self) -> Iterator[Exportable]:
        with self._lock:
            self._check_open()
            if not self._is_trained:
                yield self._opened_source()
                return
            with self._training_model() as model, model._exportable() as trained:  # noqa: SLF001
                yield trained


def set_metadata(model: Model | TrainModel, metadata: Metadata) -> None:
    """Replace the metadata that the model's exports get, for the parts of this package that build on a model."""
    if isinstance(model, TrainModel):
        trainer_of(model).file.set_metadata(metadata)
    else:
        model._manifest = replace(model._manifest, metadata=metadata)  # noqa: SLF001


def _is_regular_file(source: PathLike | Bytes) -> bool:
    return not isinstance(source, Bytes) and os.path.isfile(source)


def _inference_file_of(training_file: bytes) -> bytes:
    """A size that the export fixes is reported by `predict`, if it gets another. So its warning is left out."""
    with TrainModel(training_file, threads=1) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(UnsupportedError):
            data = model.export_bytes()
            file = msfile.read(data)
            # The export of a model with state is one call, and takes the state. Here a sample stays what it was.
            if {file.tensors[index].name for index in file.inputs} <= {x.name for x in model.inputs}:
                return data
        return model.export_bytes(optimize=False)

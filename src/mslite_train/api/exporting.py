"""`export` and `export_bytes`, which `Model` and `TrainModel` share. The exporter is imported on first use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal

from mslite_train.api import datasets
from mslite_train.runtime.open_model import OpenModel
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import PathLike

if TYPE_CHECKING:
    from mslite_train.export.models import Exportable
    from mslite_train.export.report import Report


class ExportingModel(OpenModel):
    def _exportable(self) -> AbstractContextManager[Exportable]:
        """Lock the model, and give what an export reads of it."""
        raise NotImplementedError

    def export(
        self,
        path: PathLike,
        *,
        format: str | None = None,
        quantize: bool | Literal["full", "int16"] = False,
        calibration: object = None,
        keep_float: str | Iterable[str] | None = None,
        batch_size: int | None = None,
        outputs: str | Iterable[str] | None = None,
        optimize: bool = True,
        streaming: bool = False,
        io: Literal["float32", "int8", "uint8"] | None = None,
        channels_last: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        in_place: bool = True,
    ) -> Report:
        """Write the inference model as .ms, .onnx, .tflite, .keras, .h5 or .c with its header, as the suffix says.

        `quantize=True` stores int8 weights. "full" makes activations int8 too, and "int16" makes them int16. Both need
        `calibration`: some hundred samples as `predict` takes them, or a dataset. A layer that they cannot hold gets
        more bits, unless `keep_float` lists the layers that stay float32, by names or patterns. The result is a report
        of what quantizing changed, with `changed_answers`, `errors`, `worst_layers` and `widened`.

        `batch_size` fixes the batch size, and in a .ms file sets the default one.
        `outputs` names tensors of the forward pass to give in place of the predictions. `optimize=False` gives the
        runtime's own .ms export, without this package's simplifications.

        `io` is the type of the inputs and outputs. By default a file that goes back to its source's format has the
        source's types. With "uint8", an image input takes raw pixels, and the export computes what the model takes:
        `(pixel / 255 - mean) / std`. Those two have one number, or one for each channel, and default to what the model
        has stored, or what the range of `calibration` shows. `channels_last` makes images (height, width, channels).

        With `streaming`, the export of a causal net takes the next frames of a sequence and its state, and gives their
        outputs and the next state.

        A model from a .tflite or .onnx file goes back to that format as a replacement of the file: with its inputs,
        outputs, types, operators and metadata. `in_place=False` compiles it as one from any other source.
        """
        with PublicCall():
            from mslite_train.export import export

            calibration, mean, std = datasets.export_calibration(self, calibration, mean, std, io)
            with self._exportable() as model:
                return export(
                    model, path, format,
                    quantize=quantize, calibration=calibration, batch_size=batch_size, outputs=outputs,
                    keep_float=keep_float, optimize=optimize, streaming=streaming, in_place=in_place,
                    io=io, channels_last=channels_last, mean=mean, std=std,
                )  # fmt: skip

    def export_bytes(
        self,
        *,
        format: str = "ms",
        quantize: bool | Literal["full", "int16"] = False,
        calibration: object = None,
        keep_float: str | Iterable[str] | None = None,
        batch_size: int | None = None,
        outputs: str | Iterable[str] | None = None,
        optimize: bool = True,
        streaming: bool = False,
        io: Literal["float32", "int8", "uint8"] | None = None,
        channels_last: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        in_place: bool = True,
    ) -> bytes:
        """Return the bytes that `export` would write. `format` is the suffix, such as "onnx".

        For "c" they are the source of a model named `net`, which needs no header.
        """
        with PublicCall():
            from mslite_train.export import Options, export_contents
            from mslite_train.formats.pieces import joined

            calibration, mean, std = datasets.export_calibration(self, calibration, mean, std, io)
            options = Options.from_arguments(
                format, "net",
                quantize=quantize, calibration=calibration, batch_size=batch_size, outputs=outputs,
                keep_float=keep_float, optimize=optimize, streaming=streaming, in_place=in_place,
                io=io, channels_last=channels_last, mean=mean, std=std,
            )  # fmt: skip
            with self._exportable() as model:
                contents, _ = export_contents(model, options)
                return joined(contents[0])


def exportable_of(model: ExportingModel) -> AbstractContextManager[Exportable]:
    """Lock the model and give what an export reads of it, for the parts of this package that build on a model."""
    return model._exportable()  # noqa: SLF001

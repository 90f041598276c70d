"""From a model that another framework wrote to one that MindSpore Lite runs or trains."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mslite_train.arguments import check_flag, names, non_negative, whole_number
from mslite_train.compiler import pipeline
from mslite_train.compiler.lora import LoRA
from mslite_train.compiler.objective import Loss, goals_of
from mslite_train.compiler.optimizers import AtRate, Optimizer, optimizers_of
from mslite_train.compiler.outputs import wanted_outputs
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike, path_of


def convert(
    source: PathLike | Bytes,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
) -> bytes:
    """The bytes of a .ms inference model, from the path or the bytes of a Keras, ONNX, TFLite or MindIR file.

    An open batch size becomes 1, and `Model.predict` takes any number of rows all the same. Other open sizes must be
    given in `input_shapes`, by input name. `batch_axis` says where the inputs have the batch, if the graph does not.
    """
    with _explained(source, "converted"):
        data, cautions = pipeline.inference_file(source, input_shapes, batch_axis)
    _warn_of(cautions)
    return data


def make_trainable(
    source: PathLike | Bytes,
    *,
    loss: Loss | Mapping[str, Loss] | None = None,
    optimizer: Optimizer | Mapping[str, Optimizer] | AtRate | None = None,
    batch_size: int = 32,
    trainable: str | Iterable[str] | None = None,
    num_classes: int | Mapping[str, int] | None = None,
    output: str | Iterable[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    labels: object = None,
    loss_weights: Mapping[str, float] | None = None,
    clip_norm: float | None = None,
    freeze_statistics: bool = False,
    keep_head: bool = False,
    lora: LoRA | None = None,
    quantize_frozen: bool = False,
    augment: bool = True,
) -> bytes:
    """The bytes of a .ms training model, from the path or bytes of a Keras, ONNX, TFLite, MindIR or .ms model.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "l1", "huber", "focal", one of `mt.losses`, or a NumPy
    function of (labels, outputs) that returns each row's loss. Its labels are float32 in the output's shape, unless
    `labels` has an example, such as y[:1]. A dict has a loss for each output, which `loss_weights` may weigh.
    `output` names the outputs that a single loss reads, if there are several.

    `loss` and `optimizer` default to what a Keras file was compiled with, and else to "cross_entropy" and `mt.Adam()`.

    `trainable` has patterns of parameter names, such as "fc.*". The default is all but the source's frozen layers, its
    fixed bases, and the base under its adapters.
    `optimizer` may be a dict by such patterns, of which the first that matches wins. `clip_norm` limits the norm of all
    gradients together. With `freeze_statistics`, batch norms use their running statistics and keep them.

    `num_classes` replaces the last layer with a fresh one, or adds one to an encoder. It always trains. With
    `keep_head` the old classes keep their weights. `input_shapes` and `batch_axis` are as in `convert`.

    Along an open axis besides the batch, the model then takes any size up to the one in `input_shapes`.

    `lora` adds adapters. Only they train then, with a new head and what `trainable` names. With `quantize_frozen`,
    the large weights that do not train are int8, in the file and in memory.

    `augment=False` leaves out a Keras model's augmentation layers.
    """
    goals = goals_of("cross_entropy", None, None) if loss is None else goals_of(loss, loss_weights, labels)
    optimizers = optimizer if isinstance(optimizer, AtRate | None) else optimizers_of(optimizer)
    rows = whole_number("batch_size", batch_size, 1)
    patterns = [] if trainable is None else names("trainable", trainable)
    if trainable is not None and not patterns and num_classes is None and lora is None:
        raise InputError("trainable is empty, so there is nothing to train. Leave it out to train every parameter.")
    flags = {"freeze_statistics": freeze_statistics, "keep_head": keep_head, "quantize_frozen": quantize_frozen}
    _check_options(clip_norm, lora, **flags, augment=augment)
    if keep_head and num_classes is None:
        raise InputError("keep_head needs num_classes, the number of old and new classes together.")
    job = pipeline.Job(
        goals=goals,
        has_own_loss=loss is not None,
        loss_weights=loss_weights,
        labels=labels,
        outputs=wanted_outputs(goals, output),
        optimizer=optimizers,
        clip_norm=clip_norm,
        batch_size=rows,
        input_shapes=input_shapes,
        batch_axis=batch_axis,
        patterns=patterns,
        trains_everything=trainable is None and lora is None,
        num_classes=num_classes,
        lora=lora,
        augment=augment,
        **flags,
    )
    with _explained(source, "made trainable"):
        data, cautions = pipeline.training_file(source, job)
    _warn_of(cautions)
    return data


def _warn_of(cautions: list[str]) -> None:
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)


def _check_options(clip_norm: float | None, lora: object, **flags: object) -> None:
    if clip_norm is not None and not non_negative("clip_norm", clip_norm):
        raise InputError("clip_norm must be above 0. Leave it out for no clipping.")
    if not isinstance(lora, LoRA | None):
        raise InputTypeError(f"lora must be an mt.LoRA, got {lora!r}.")
    for name, flag in flags.items():
        check_flag(name, flag)


@contextlib.contextmanager
def _explained(source: object, verb: str) -> Iterator[None]:
    """Makes a sentence of the clause in a ModelError."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(
            f"Expected the path or bytes of a Keras, ONNX, TFLite, MindIR or .ms file, got {type(source).__name__}. "
            "Save a Keras model, or export a PyTorch module with torch.onnx.export, first."
        )
    with PublicCall([source]):
        try:
            yield
        except ModelError as error:
            label = "The model" if isinstance(source, Bytes) else path_of(source)
            raise ModelError(f"{label} cannot be {verb}: {error}.") from None

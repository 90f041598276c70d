"""`convert` and `make_trainable`, which turn another framework's model into a .ms file that runs or trains.

They check their arguments, and leave the work to `compiler/pipeline.py`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mslite_train.api import datasets
from mslite_train.api.sources import ModelSource, explain_errors, for_compiler
from mslite_train.arguments import check_flag, check_integer, check_names, check_non_negative
from mslite_train.compiler import pipeline
from mslite_train.compiler.int8_training import Calibration
from mslite_train.compiler.job import Job
from mslite_train.compiler.lora import LoRA
from mslite_train.compiler.objective import Loss, parse_losses
from mslite_train.compiler.optimizers import LearningRateOverride, Optimizer, parse_optimizers
from mslite_train.compiler.outputs import parse_output_names
from mslite_train.compiler.stateful import parse_state
from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.formats.pieces import joined
from mslite_train.runtime.model import InferenceModel
from mslite_train.runtime.shape_probe import probe_output_shapes
from mslite_train.system.files import PathLike, write_atomically

_DEFAULT_BATCH_SIZE = 32


def convert(
    source: ModelSource,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
) -> bytes:
    """Return the bytes of a .ms inference model, given a net of `mt.layers`, or a Keras, ONNX, TFLite or MindIR file.

    A dynamic batch size becomes 1, and `Model.predict` takes any number of samples all the same. The sizes of other
    dynamic dimensions must be given in `input_shapes`, by input name. `batch_axis` says which axis of the inputs is the
    batch, if the graph does not show it. A path may also be a Hugging Face folder with a language model.
    """
    with explain_errors(source, "converted"):
        compiled = pipeline.compile_for_inference(for_compiler(source), input_shapes, batch_axis, probe_output_shapes)
    _warn(compiled.warnings)
    return compiled.data


def make_trainable(
    source: ModelSource,
    *,
    loss: Loss | Mapping[str, Loss] | None = None,
    optimizer: Optimizer | Mapping[str, Optimizer] | LearningRateOverride | None = None,
    batch_size: int | None = None,
    trainable: str | Iterable[str] | None = None,
    num_classes: int | Mapping[str, int] | None = None,
    output: str | Iterable[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    labels: object = None,
    loss_weights: Mapping[str, float] | None = None,
    clip_norm: float | None = None,
    freeze_statistics: bool | None = None,
    keep_head: bool = False,
    lora: LoRA | None = None,
    quantize_frozen: bool | None = None,
    quantize_aware: bool | None = None,
    calibration: object = None,
    augment: bool = True,
    calls: int | None = None,
    state: Mapping[str, str] | None = None,
) -> bytes:
    """Return the bytes of a .ms training model, given a net of `mt.layers`, or the path or bytes of a model.

    That may be a Keras, ONNX, TFLite, MindIR or .ms file, or a Hugging Face folder with a language model.

    The file holds the network, its loss, the gradients and the optimizer, for batches of `batch_size` samples, by
    default 32.

    A saved training model is a source too. It keeps all that no argument changes, and its optimizer's state unless
    there is a new `optimizer`, or a parameter begins to train.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "l1", "huber", "focal", one of `mt.losses`, or a NumPy
    function of (labels, outputs) that returns each sample's loss. Its labels are float32 in the output's shape, unless
    `labels` has an example, such as y[:1]. A dict has a loss for each output, which `loss_weights` may weigh.
    `output` names the outputs that a single loss reads, if there are several. With "anomaly_score" there are no labels:
    the output is one number for each sample, which training lowers, as in `make_autoencoder`.

    `loss` and `optimizer` default to what a Keras file was compiled with, and else to "cross_entropy" and `mt.Adam()`.

    `trainable` has patterns of parameter names, such as "fc.*". By default everything trains, except for what the
    source has frozen, its fixed bases, and the base under its adapters.

    `optimizer` may be a dict by such patterns, of which the first that matches wins. `clip_norm` limits the norm of all
    gradients together. With `freeze_statistics`, batch norms use their running statistics and keep them.

    `num_classes` replaces the last layer with a fresh one, or adds one to an encoder. It always trains. With
    `keep_head` the old classes keep their weights. `input_shapes` and `batch_axis` are as in `convert`.

    Along a dynamic dimension other than the batch, the model takes any size up to the one in `input_shapes`.

    `lora` adds adapters. Then only they train, and a new head and what `trainable` names. With `quantize_frozen`,
    the large weights that do not train are int8, in the file and in memory. If `calibration` has samples, the logger
    `mslite_train.export` reports how far that moves the outputs.

    With `quantize_aware` the model rounds as its int8 export will, which then needs no calibration. A float source
    gets its ranges from `calibration`, a few hundred typical inputs. An int8 source keeps its own, and rounds by
    default. False trains it in float32, as `lora`, `quantize_frozen` and `keep_head` do.

    `augment=False` leaves out a Keras model's augmentation layers.

    For a model with state, a sample is a sequence of `calls` calls, which get an axis behind the batch axis. `state`
    has, for each input that is state, the output that is its next value. TFLite's variables need no entry.
    """
    goals = parse_losses("cross_entropy", None, None) if loss is None else parse_losses(loss, loss_weights, labels)
    optimizers = optimizer if isinstance(optimizer, LearningRateOverride | None) else parse_optimizers(optimizer)
    kept = {"batch_size": batch_size, "freeze_statistics": freeze_statistics, "quantize_frozen": quantize_frozen}
    left_out = [name for name, value in kept.items() if value is None]
    batch_size = _DEFAULT_BATCH_SIZE if batch_size is None else check_integer("batch_size", batch_size, 1)
    patterns = [] if trainable is None else check_names("trainable", trainable)
    if trainable is not None and not patterns and num_classes is None and lora is None:
        raise InputError("trainable is empty, so there is nothing to train. Leave it out to train every parameter.")
    flags: dict[str, Any] = {
        "freeze_statistics": freeze_statistics,
        "keep_head": keep_head,
        "quantize_frozen": quantize_frozen,
    }
    flags |= dict.fromkeys(flags.keys() & left_out, False)
    _check_options(clip_norm, lora, **flags, augment=augment)
    if quantize_aware is not None:
        check_flag("quantize_aware", quantize_aware)
    for option, is_set in (
        (Option.LORA, lora),
        (Option.KEEP_HEAD, keep_head),
        (Option.QUANTIZE_FROZEN, quantize_frozen),
    ):
        if quantize_aware and is_set:
            raise InputError(f"{Option.QUANTIZE_AWARE} does not go with {option}. Use it in an earlier float32 run.")
    if calibration is not None and not (quantize_aware or quantize_frozen):
        raise InputError(
            f"calibration is for {Option.QUANTIZE_AWARE} or {Option.QUANTIZE_FROZEN}. Pass one of them too."
        )
    if keep_head and num_classes is None:
        raise InputError(f"{Option.KEEP_HEAD} needs {Option.NUM_CLASSES}, the number of old and new classes together.")
    job = Job(
        loss_specs=goals,
        has_explicit_loss=loss is not None,
        loss_weights=loss_weights,
        labels=labels,
        outputs=parse_output_names(goals, output),
        optimizer=optimizers,
        clip_norm=clip_norm,
        batch_size=batch_size,
        input_shapes=input_shapes,
        batch_axis=batch_axis,
        trainable_patterns=patterns,
        trains_everything=trainable is None and lora is None,
        num_classes=num_classes,
        lora=lora,
        quantize_aware=quantize_aware,
        calibration=_training_samples(calibration, source, input_shapes, batch_axis),
        augment=augment,
        call_count=calls,
        state=parse_state(state),
        left_out=left_out,
        **flags,
    )
    with explain_errors(source, "made trainable"):
        parts, warning_texts = pipeline.compile_for_training(for_compiler(source), job, probe_output_shapes)
        data = joined(parts)
    _warn(warning_texts)
    return data


def write_adapter_model(
    path: PathLike,
    source: ModelSource,
    *,
    lora: LoRA,
    optimizer: Optimizer | Mapping[str, Optimizer],
    batch_size: int,
    input_shapes: Mapping[str, Sequence[int]],
    quantize_frozen: bool,
    clip_norm: float | None = None,
) -> None:
    """Write to `path` what `make_trainable` returns for those arguments, without ever holding the base's weights."""
    _check_options(clip_norm, lora, quantize_frozen=quantize_frozen)
    job = Job(
        loss_specs=parse_losses("cross_entropy", None, None),
        optimizer=parse_optimizers(optimizer),
        clip_norm=clip_norm,
        batch_size=check_integer("batch_size", batch_size, 1),
        input_shapes=input_shapes,
        lora=lora,
        quantize_frozen=quantize_frozen,
    )
    with explain_errors(source, "made trainable"):
        parts, warning_texts = pipeline.compile_for_training(for_compiler(source), job, probe_output_shapes)
        write_atomically(path, parts)
    _warn(warning_texts)


def _training_samples(
    calibration: object,
    source: ModelSource,
    input_shapes: Mapping[str, Sequence[int]] | None,
    batch_axis: int | Mapping[str, int] | None,
) -> Calibration | None:
    if calibration is None:
        return None
    from mslite_train.export.training_samples import TrainingSamples  # Only this option needs the exporter.

    if datasets.is_dataset(calibration):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `make_trainable` gives those that apply to training.
            data = convert(source, input_shapes=input_shapes, batch_axis=batch_axis)
        with InferenceModel(data) as model:
            calibration = datasets.export_calibration(model, calibration, None, None, None).samples
    return TrainingSamples(datasets.spread_subset(calibration))


def _warn(texts: list[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=3)


def _check_options(clip_norm: float | None, lora: object, **flags: object) -> None:
    if clip_norm is not None and not check_non_negative("clip_norm", clip_norm):
        raise InputError("clip_norm must be above 0. Leave it out for no clipping.")
    if not isinstance(lora, LoRA | None):
        raise InputTypeError(f"lora must be an mt.LoRA, got {lora!r}.")
    for name, flag in flags.items():
        check_flag(name, flag)

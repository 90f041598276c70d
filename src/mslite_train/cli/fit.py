"""`mslite-train fit`: reads the data, calls `TrainModel.fit`, and writes the results.

Whatever can be checked is checked before the first step. If the run then fails or is interrupted, the weights are saved
all the same: see `fit_outputs.py` and `signals.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_integer
from mslite_train.cli import common, evaluate
from mslite_train.cli.samples import SampleReader
from mslite_train.cli.signals import SignalStopper
from mslite_train.data import splits
from mslite_train.data.dataset import Samples
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array
from mslite_train.training import schedules

# The `resume` argument of `TrainModel.fit` for each value of --resume.
_RESUME_ARGUMENTS = {"continue": True, "weights": "weights", "never": False}


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "fit", _fit)
    evaluate.add_arguments(parser)
    common.add_memory_argument(parser)
    add = parser.add_argument
    add(
        "-o", "--output", metavar="FILE",
        help="save the trained model, which can be trained further (default: MODEL.trained.ms)",
    )  # fmt: skip
    add("--export", metavar="FILE", help="save the inference model as .ms, .onnx, .tflite, .c or .keras")
    add("--history", metavar="FILE", help="save each epoch's loss and metrics as .csv or .tsv")
    add(
        "--epochs", type=int, default=1, metavar="N",
        help="the total number of epochs, including those that a checkpoint has done (default: 1)",
    )  # fmt: skip
    add(
        "--validation", nargs="+", metavar="DATA",
        help="the validation data, of the same kinds as DATA (default: the val folder of DATA, if it has one)",
    )  # fmt: skip
    add("--validation-split", type=float, default=0.0, metavar="SHARE", help="validate on this share of the samples")
    add(
        "--class-weight", nargs="+", metavar="CLASS=WEIGHT",
        help="the weights of some classes in the loss, or 'balanced' to make up for unequal class sizes",
    )  # fmt: skip
    add("--seed", type=int, metavar="N", help="the seed for shuffling the samples")
    add("--no-shuffle", action="store_true", help="keep the order of the samples")
    add(
        "--learning-rate", "--lr", type=float, metavar="RATE",
        help="the learning rate (default: the model's, or the checkpoint's)",
    )  # fmt: skip
    add("--cosine", action="store_true", help="lower the learning rate to zero over the epochs, along a cosine")
    add("--warmup", type=int, metavar="STEPS", help="raise the learning rate gradually over this many steps")
    add("--accumulate", type=int, metavar="STEPS", help="accumulate the gradients of this many steps for each update")
    add(
        "--patience", type=int, metavar="EPOCHS",
        help="stop when the validation loss has not improved for this many epochs, and keep the best weights",
    )  # fmt: skip
    add("--monitor", metavar="METRIC", help="what --patience watches in place of the validation loss, such as val_f1")
    add("--checkpoint", metavar="FILE", help="save the run to this file as it goes, and resume it if the file exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="also save the checkpoint this often within an epoch")
    add(
        "--resume", choices=_RESUME_ARGUMENTS, default="continue",
        help="if the checkpoint exists: continue its run (the default), start a new run from its weights, "
        "or never read it and start over",
    )  # fmt: skip
    add("-q", "--quiet", action="store_true", help="show no progress bar")


def _make_reader(options: argparse.Namespace, model: TrainModel) -> SampleReader:
    """Return a reader for the data. When a checkpoint is resumed, the data must mean what it meant for its weights."""
    from mslite_train.training.storage import checkpoint

    trainer = trainer_of(model)
    checkpoint_has_metadata = False
    if options.checkpoint and options.resume != "never" and os.path.exists(options.checkpoint):
        with checkpoint.open_checkpoint(options.checkpoint, trainer) as saved:
            class_names.adopt_metadata(trainer, saved.metadata)
            checkpoint_has_metadata = saved.metadata != Metadata()
    reader = SampleReader(options, model, labelled=True)
    if checkpoint_has_metadata:
        for name in ("class_names", "mean", "std"):
            saved_value = getattr(trainer.file.manifest.metadata, name)
            if getattr(reader.metadata, name) != saved_value:
                raise InputError(
                    f"{common.flag_of(name)} differs from the checkpoint's, which is {saved_value or 'not set'}. "
                    "Leave it out, or pass --resume never."
                )
    return reader


def _read_validation_data(options: argparse.Namespace, reader: SampleReader, training_data: Samples) -> Samples | None:
    """Read the data of --validation, or else the training data's own validation folder."""
    paths = options.validation
    if not paths and not options.validation_split and reader.has_validation_folder(options.data):
        paths = options.data
    if not paths:
        return None
    data = reader.read(paths, splits.FOR_VALIDATION)
    if shared_sources := data.sources & training_data.sources:
        raise InputError(
            f"{min(shared_sources)} would be both trained and validated on. Pass other data, name its held-out part "
            "val, as in x_val and y_val, or use --validation-split."
        )
    return data


def _make_schedule(
    options: argparse.Namespace, model: TrainModel, arrays: list[Array]
) -> schedules.Schedule | float | None:
    """Return the schedule of --warmup and --cosine, which rises to the model's learning rate and falls from it."""
    if not options.cosine and options.warmup is None:
        return None
    peak_rate = model.learning_rate
    warmup_steps = check_integer("--warmup", options.warmup or 0, 0)
    sample_count = max(len(array) if array.ndim else 1 for array in arrays)
    validation_share = min(1, max(0, options.validation_split))  # `fit` refuses a value outside this range later.
    steps_per_epoch = math.ceil(int(sample_count * (1 - validation_share)) / model.batch_size)
    decay_steps = max(options.epochs * steps_per_epoch - warmup_steps, 1)
    after_warmup = schedules.cosine(peak_rate, steps=decay_steps) if options.cosine else peak_rate
    return schedules.warmup(after_warmup, steps=warmup_steps) if warmup_steps else after_warmup


def _class_weight_argument(texts: Sequence[str] | None, reader: SampleReader) -> Any:
    if not texts:
        return None
    if texts == ["balanced"]:
        return "balanced"
    weights = [common.parse_named_number("--class-weight", text, "cat=2.5") for text in texts]
    return {reader.classes.resolve(name): weight for name, weight in weights}


def _early_stopping_callbacks(options: argparse.Namespace, *, has_validation: bool) -> list[object]:
    from mslite_train.training.callbacks import EarlyStopping, has_known_direction

    if options.patience is None:
        if options.monitor is not None:
            raise InputError("--monitor is for stopping early. Pass --patience too.")
        return []
    if not has_validation and options.monitor is None:
        raise InputError("--patience watches the validation loss. Pass --validation or --validation-split.")
    if options.monitor is not None and not has_known_direction(options.monitor):
        raise InputError(
            "--monitor takes a loss or a metric, such as val_loss, val_accuracy or, with --metrics f1, val_f1. "
            f"Got {options.monitor!r}."
        )
    return [EarlyStopping(patience=options.patience, **common.drop_unset(monitor=options.monitor))]


class _EpochPrinter:
    """A callback that counts the finished epochs, and prints a line for each unless it is `quiet`."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self.epochs = 0

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        from mslite_train.training.progress import format_logs

        self.epochs += 1
        if not self._quiet:
            with contextlib.suppress(OSError):  # A closed pipe is no reason to lose the run.
                print(f"epoch {epoch + 1}: {format_logs(logs)}", flush=True)


def _fit(options: argparse.Namespace) -> None:
    """Train a model."""
    from mslite_train.cli.fit_outputs import FitOutputs
    from mslite_train.training.callbacks import Observer

    outputs = FitOutputs(options)
    outputs.check_paths()
    if options.checkpoint is None and (options.checkpoint_every is not None or options.resume == "weights"):
        raise InputError("--checkpoint-every and --resume need a file. Pass --checkpoint too.")
    printer = _EpochPrinter(quiet=options.json)
    stopper = SignalStopper()
    with common.open_train_model(options) as model:
        trainer = trainer_of(model)
        reader = _make_reader(options, model)
        data = reader.read(options.data, splits.FOR_TRAINING)
        validation_data = _read_validation_data(options, reader, data)
        reader.check_options_were_used()
        has_validation = bool(validation_data or options.validation_split)
        early_stopping = _early_stopping_callbacks(options, has_validation=has_validation)
        trainer.file.set_metadata(reader.metadata)
        outputs.check_export_and_disk_space(model)
        if options.learning_rate is not None:
            model.learning_rate = options.learning_rate

        with stopper.defer_signals():
            try:
                history = model.fit(
                    data,
                    validation_data=validation_data,
                    validation_split=options.validation_split,
                    metrics=options.metrics,
                    epochs=options.epochs,
                    shuffle=not options.no_shuffle,
                    seed=options.seed,
                    schedule=_make_schedule(options, model, data.arrays),
                    accumulate=options.accumulate,
                    callbacks=[Observer(printer), Observer(stopper), *early_stopping],
                    checkpoint=options.checkpoint,
                    checkpoint_every=options.checkpoint_every,
                    resume=_RESUME_ARGUMENTS[options.resume],  # type: ignore[arg-type]
                    verbose=0 if options.quiet else "auto",
                    class_weight=_class_weight_argument(options.class_weight, reader),
                )
            except BaseException:
                if stopper.has_trained:
                    outputs.rescue(model, "unfinished")
                raise
            # A resumed checkpoint has restored its own metadata, which may say less.
            trainer.file.set_metadata(reader.metadata)
            if not stopper.has_stopped:
                outputs.write(model, history)
            elif not options.checkpoint:
                outputs.rescue(model, "unfinished")
    if options.json:
        common.print_json(history)
    elif not printer.epochs:
        print(f"Nothing was trained: the run is finished, with {len(history['loss'])} epoch(s).")

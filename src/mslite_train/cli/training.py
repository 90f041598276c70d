"""`mslite-train fit` and `mslite-train evaluate`."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import warnings
from collections.abc import Sequence

import numpy as np

from mslite_train.arguments import whole_number
from mslite_train.cli import common
from mslite_train.cli.data_files import read_data
from mslite_train.cli.export import format_of
from mslite_train.errors import InputError
from mslite_train.model import Model
from mslite_train.runtime.arrays import Array, Slot, TensorInfo
from mslite_train.train_model import TrainModel
from mslite_train.training import schedules

_DATA_HELP = "one .npz file, or a .npy file for each input"
_RESUME = {"continue": True, "weights": "weights", "never": False}
_VALIDATION, _TEST = ("val", "valid", "test"), ("test", "val", "valid")
_UNSAVED = "Without --output, --export or --checkpoint, the trained weights are not kept."


def register(commands: common.Commands) -> None:
    fit, evaluate = common.add_command(commands, "fit", _fit), common.add_command(commands, "evaluate", _evaluate)
    for parser in (fit, evaluate):
        common.add_model(parser, weights=True, threads=True)
        parser.add_argument("data", nargs="+", metavar="DATA", help=_DATA_HELP)
        common.add_json(parser)
    add = fit.add_argument
    add("-o", "--output", metavar="FILE", help="save the trained model, which can be trained further")
    add("--export", metavar="FILE", help="save the inference model")
    add("--history", metavar="FILE", help="save the history as CSV")
    add("--epochs", type=int, default=1, metavar="N", help="the total, with those in the checkpoint (default: 1)")
    add("--validation", nargs="+", metavar="DATA", help=_DATA_HELP)
    add("--validation-split", type=float, default=0.0, metavar="SHARE", help="validate on the last rows")
    add("--seed", type=int, metavar="N", help="the seed of the shuffle")
    add("--no-shuffle", action="store_true", help="keep the order of the rows")
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="in place of the model's or the checkpoint's")
    add("--cosine", action="store_true", help="lower the rate to zero over the epochs")
    add("--warmup", type=int, metavar="STEPS", help="raise the rate over the first steps")
    add("--accumulate", type=int, metavar="STEPS", help="make one update from several steps")
    add("--patience", type=int, metavar="EPOCHS", help="stop early on the validation loss, with the best weights")
    add("--checkpoint", metavar="FILE", help="save as it goes, and resume if the file exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="also save within an epoch")
    add("--resume", choices=_RESUME, default="continue", help="what to do with an existing checkpoint")
    add("-q", "--quiet", action="store_true", help="show no progress")


def _peak_rate(options: argparse.Namespace, model: TrainModel) -> float | None:
    """The rate that a schedule rises to and falls from. None leaves the rate to the model or the checkpoint."""
    scheduled = options.cosine or options.warmup is not None
    return model.learning_rate if scheduled and options.learning_rate is None else options.learning_rate


def _schedule(options: argparse.Namespace, rate: float, size: int, arrays: list[Array]) -> schedules.Schedule | float:
    warmup = whole_number("--warmup", options.warmup or 0, 0)
    rows = int(max(len(np.atleast_1d(array)) for array in arrays) * (1 - min(1, max(0, options.validation_split))))
    steps = options.epochs * math.ceil(rows / size) - warmup
    then = schedules.cosine(rate, steps=max(steps, 1)) if options.cosine else rate
    return schedules.warmup(then, steps=warmup) if warmup else then


def _fit(options: argparse.Namespace) -> None:
    """Train a model."""
    from mslite_train.training.callbacks import EarlyStopping
    from mslite_train.training.plan import check_writable
    from mslite_train.training.progress import summary

    data_files = [*options.data, *(options.validation or ())]
    common.check_distinct([options.export, options.history, options.checkpoint], [options.model, *data_files])
    results = [options.output, options.export, options.history]
    common.check_distinct(results, [*data_files, options.checkpoint, options.weights])
    for path in filter(None, results):
        check_writable(path)
    if options.checkpoint is None and (options.checkpoint_every is not None or options.resume == "weights"):
        raise InputError("--checkpoint-every and --resume need a file. Pass --checkpoint too.")
    unsaved = not (options.output or options.export or options.checkpoint)
    if unsaved and sys.stderr.isatty():
        warnings.warn(_UNSAVED, stacklevel=1)
    epochs: list[int] = []

    def report(epoch: int, logs: dict[str, float]) -> None:
        epochs.append(epoch)
        if not options.json:
            with contextlib.suppress(OSError):  # A reader that has gone is no reason to lose the run.
                print(f"epoch {epoch + 1}: {summary(logs)}", flush=True)

    with common.open_for_training(options) as model:
        names = [info.name for info in model.inputs]
        arrays = read_data(options.data, names, ["train"])
        rate = _peak_rate(options, model)
        stopping = [] if options.patience is None else [EarlyStopping(patience=options.patience)]
        if stopping and not (options.validation or options.validation_split):
            raise InputError("--patience watches the validation loss. Pass --validation or --validation-split.")
        history = model.fit(
            *arrays,
            epochs=options.epochs,
            validation_data=options.validation and read_data(options.validation, names, _VALIDATION),
            validation_split=options.validation_split,
            shuffle=not options.no_shuffle,
            seed=options.seed,
            schedule=None if rate is None else _schedule(options, rate, model.batch_size, arrays),
            accumulate=options.accumulate,
            callbacks=[report, *stopping],
            checkpoint=options.checkpoint,
            checkpoint_every=options.checkpoint_every,
            resume=_RESUME[options.resume],  # type: ignore[arg-type]
            verbose=0 if options.quiet else "auto",
        )
        if rate is not None:
            model.learning_rate = rate  # The next run on the saved model would hardly move at a cosine's last rate.
        for path, write in ((options.output, model.save), (options.export, model.export)):
            if path:
                (model.save_weights if format_of(path) == "safetensors" else write)(path)
    if options.history:
        history.to_csv(options.history)
    if options.json:
        common.print_json(history)
    elif not epochs:
        print(f"Nothing was trained: the run is finished, with {len(history['loss'])} epoch(s).")
    elif unsaved:
        print(_UNSAVED)


def _accuracy(model: Model, paths: Sequence[str]) -> dict[str, float]:
    """An export has no loss, but a classifier's can still be right or wrong."""
    from mslite_train.training.feeds import Feed

    if len(model.outputs) != 1 or len(shape := model.outputs[0].shape) != 2 or shape[1] < 2:
        raise InputError("An inference model has no loss, and this one is not a classifier. Use the training model.")
    *features, labels = read_data(paths, [*(info.name for info in model.inputs), "labels"], _TEST)
    feed = Feed(Slot(TensorInfo("labels", shape[:1], np.dtype(np.int64)), shape[1]), axis=0, is_label=True)
    labels = feed.accept(labels)
    rows = [len(np.atleast_1d(array)) for array in (*features, labels)]
    if not len(labels) or rows[0] != len(labels):
        raise InputError(f"evaluate needs at least one sample, and a label for each. Got arrays of {rows} rows.")
    return {"accuracy": float(np.mean(np.argmax(model.predict(*features), axis=1) == feed.convert(labels, None)))}


def _evaluate(options: argparse.Namespace) -> None:
    """Measure the loss and accuracy of a training model, or the accuracy of an exported classifier."""
    with common.open_either(options) as model:
        if isinstance(model, Model):
            scores = _accuracy(model, options.data)
        else:
            scores = model.evaluate(*read_data(options.data, [info.name for info in model.inputs], _TEST))
    if options.json:
        common.print_json(scores)
    else:
        common.print_table([(name, f"{score:.6g}") for name, score in scores.items()])

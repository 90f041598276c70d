"""`mslite-train fit` and `mslite-train evaluate`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mslite_train.arguments import listing, whole_number
from mslite_train.cli import common, samples
from mslite_train.cli.export import files_of, format_of
from mslite_train.errors import InputError
from mslite_train.model import Model
from mslite_train.msfile.manifest import Classifier, Legend
from mslite_train.runtime import legends
from mslite_train.runtime.arrays import Array, Slot, TensorInfo
from mslite_train.runtime.base import facts_of
from mslite_train.train_model import TrainModel, trainer_of
from mslite_train.training import schedules

_RESUME = {"continue": True, "weights": "weights", "never": False}
_UNSAVED = "Without --output, --export or --checkpoint, the trained weights are not kept."


def register(commands: common.Commands) -> None:
    fit, evaluate = common.add_command(commands, "fit", _fit), common.add_command(commands, "evaluate", _evaluate)
    for parser in (fit, evaluate):
        common.add_model(parser, weights=True, threads=True)
        samples.add_options(parser, labelled=True)
        parser.add_argument(
            "--metrics", nargs="+", action="extend", metavar="NAME",
            help="accuracy, balanced_accuracy, f1, auc, mae, mse or rmse",
        )  # fmt: skip
        common.add_json(parser)
    add = fit.add_argument
    add("-o", "--output", metavar="FILE", help="save the trained model, which can be trained further")
    add("--export", metavar="FILE", help="save the inference model as .ms, .onnx, .tflite, .c or .keras")
    add("--history", metavar="FILE", help="save the history as CSV")
    add("--epochs", type=int, default=1, metavar="N", help="the total, with those in the checkpoint (default: 1)")
    add("--validation", nargs="+", metavar="DATA", help="data of the same kinds")
    add("--validation-split", type=float, default=0.0, metavar="SHARE", help="validate on the last rows")
    add("--class-weight", nargs="+", metavar="CLASS=WEIGHT", help="for some classes, or 'balanced'")
    add("--seed", type=int, metavar="N", help="the seed of the shuffle")
    add("--no-shuffle", action="store_true", help="keep the order of the rows")
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="in place of the model's or the checkpoint's")
    add("--cosine", action="store_true", help="lower the rate to zero over the epochs")
    add("--warmup", type=int, metavar="STEPS", help="raise the rate over the first steps")
    add("--accumulate", type=int, metavar="STEPS", help="make one update from several steps")
    add("--patience", type=int, metavar="EPOCHS", help="stop early on the validation loss, with the best weights")
    add("--monitor", metavar="FIGURE", help="what --patience watches instead, such as val_f1")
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


def _class_weight(given: Sequence[str] | None, legend: Legend) -> Any:
    if not given or given == ["balanced"]:
        return given and "balanced"
    names, weights = {name for classes in legend.class_names.values() for name in classes}, {}
    for text in given:
        name, weight = common.named_number("--class-weight", text, "cat=2.5")
        weights[int(name) if name.isdecimal() and not any(map(str.isdecimal, names)) else name] = weight
    return weights


def _warn_if_sorted(labels: Array) -> None:
    if (
        labels.ndim == 1
        and 1 < np.count_nonzero(labels[1:] != labels[:-1]) + 1 == len(np.unique(labels)) < len(labels) / 4
    ):
        warnings.warn(
            "The rows are sorted by class, so the last ones, which --validation-split takes, are no fair sample. "
            "Shuffle the file, or pass --validation.",
            stacklevel=1,
        )


def _reader(options: argparse.Namespace, model: TrainModel) -> samples.Reader:
    """The data has to mean what it meant for the weights of a checkpoint."""
    from mslite_train.training import checkpoint

    stored, trainer = Legend(), trainer_of(model)
    if options.checkpoint and options.resume != "never" and os.path.exists(options.checkpoint):
        with checkpoint.opened(options.checkpoint, trainer) as saved:
            legends.adopt(trainer, stored := saved.legend)
    reader = samples.Reader(options, model, labelled=True)
    for name in ("class_names", "mean", "std") if stored != Legend() else ():
        if getattr(reader.legend, name) != (own := getattr(trainer.manifest.legend, name)):
            raise InputError(
                f"--{name.replace('_', '-')} differs from the checkpoint's, which is {own or 'not set'}. "
                "Leave it out, or pass --resume never."
            )
    return reader


def _fit(options: argparse.Namespace) -> None:
    """Train a model."""
    from mslite_train.training.callbacks import EarlyStopping
    from mslite_train.training.plan import check_writable
    from mslite_train.training.progress import summary

    data_files = [*options.data, *(options.validation or ())]
    common.check_distinct(
        [*files_of(options.export), options.history, options.checkpoint], [options.model, *data_files]
    )
    results = [options.output, *files_of(options.export), options.history]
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
        rate, watched = _peak_rate(options, model), common.given(monitor=options.monitor)
        stopping = [] if options.patience is None else [EarlyStopping(patience=options.patience, **watched)]
        if stopping and not (options.validation or options.validation_split or watched):
            raise InputError("--patience watches the validation loss. Pass --validation or --validation-split.")
        if watched and not stopping:
            raise InputError("--monitor is for stopping early. Pass --patience too.")
        if options.export and (kind := format_of(options.export)) not in ("ms", "safetensors"):
            with warnings.catch_warnings():  # A refusal after the training would lose it.
                warnings.simplefilter("ignore")
                model.export_bytes(format=kind)
        reader = _reader(options, model)
        data = reader.read(options.data, samples.TRAINING)
        held_out = options.validation and reader.read(options.validation, samples.VALIDATION, validation=True)
        reader.check_options_were_used()
        trainer_of(model).set_legend(reader.legend)
        arrays = data.arrays
        if options.validation_split:
            _warn_if_sorted(arrays[-1])
        history = model.fit(
            *arrays,
            epochs=options.epochs,
            validation_data=held_out and (*held_out.arrays, *[held_out.weights] * (held_out.weights is not None)),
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
            sample_weight=data.weights,
            class_weight=_class_weight(options.class_weight, reader.legend),
            metrics=options.metrics,
        )
        trainer_of(model).set_legend(reader.legend)  # A checkpoint has put back its own, which may say less.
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


def _export_scores(model: Model, arrays: Sequence[Array], metrics: Sequence[str]) -> dict[str, float]:
    """An export has no loss, but a classifier's can still be right or wrong."""
    from mslite_train.training.feeds import Feed
    from mslite_train.training.metrics import OF_CLASSES, Judge

    if unknown := [name for name in metrics if name not in OF_CLASSES]:
        raise InputError(f"An exported classifier has the metrics {listing(OF_CLASSES)}, got {unknown[0]!r}.")
    (*features, labels), (output,) = arrays, model.outputs
    classes = legends.class_count(facts_of(model)[0], output)
    feed = Feed(Slot(TensorInfo("labels", output.shape[:1], np.dtype(np.int64)), classes), axis=0, is_label=True)
    labels = feed.accept(labels)
    rows = [len(np.atleast_1d(array)) for array in (*features, labels)]
    if not len(labels) or rows[0] != len(labels):
        raise InputError(f"evaluate needs at least one sample, and a label for each. Got arrays of {rows} rows.")
    judge = Judge(facts_of(model)[0].classifiers.get(output.name, Classifier(1, chances=False)))
    labels, scores = feed.convert(labels, None), np.asarray(model.predict(*features))
    return {name: OF_CLASSES[name](judge, labels, scores) for name in ("accuracy", *metrics)}


def _check_is_a_classifier(model: Model) -> None:
    shape, classifier = model.outputs[0].shape, facts_of(model)[0].classifiers.get(model.outputs[0].name)
    has_one_score = shape[1:] in ((), (1,))
    fits = has_one_score if classifier and classifier.axis is None else len(shape) == 2 and not has_one_score
    if len(model.outputs) > 1 or not fits or facts_of(model)[0].regressions:
        raise InputError("An inference model has no loss, and this one is not a classifier. Use the training model.")


def _evaluate(options: argparse.Namespace) -> None:
    """Measure the loss and accuracy of a training model, or the accuracy of an exported classifier."""
    with common.open_either(options) as model:
        if isinstance(model, Model):
            _check_is_a_classifier(model)
            if options.sample_weight:
                raise InputError("--sample-weight weighs the loss, and an inference model has none.")
        reader = samples.Reader(options, model, labelled=True)
        data = reader.read(options.data, samples.TEST)
        reader.check_options_were_used()
        reader.warn_of_a_guessed_order()
        if isinstance(model, Model):
            scores = _export_scores(model, data.arrays, options.metrics or ())
        else:
            scores = model.evaluate(*data.arrays, sample_weight=data.weights, metrics=options.metrics)
    if options.json:
        common.print_json(scores)
    else:
        common.print_table([(name, f"{score:.6g}") for name, score in scores.items()])

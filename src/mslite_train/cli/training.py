"""`mslite-train fit` and `mslite-train evaluate`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import listing, whole_number
from mslite_train.cli import common, samples, splits
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Classifier, Metadata
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array, Slot, TensorInfo
from mslite_train.runtime.base import facts_of
from mslite_train.runtime.model import Model
from mslite_train.training import schedules

_RESUME = {"continue": True, "weights": "weights", "never": False}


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
    add("-o", "--output", metavar="FILE", help="save the trained model, to train further (default: MODEL.trained.ms)")
    add("--export", metavar="FILE", help="save the inference model as .ms, .onnx, .tflite, .c or .keras")
    add("--history", metavar="FILE", help="save the history as .csv or .tsv")
    add("--epochs", type=int, default=1, metavar="N", help="the total, with those in the checkpoint (default: 1)")
    add("--validation", nargs="+", metavar="DATA", help="data of the same kinds (default: the val folder)")
    add("--validation-split", type=float, default=0.0, metavar="SHARE", help="hold out a share of the rows")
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


def _schedule(options: argparse.Namespace, model: TrainModel, arrays: list[Array]) -> schedules.Schedule | float | None:
    """It rises to the model's rate, and falls from it."""
    if not options.cosine and options.warmup is None:
        return None
    rate, size = model.learning_rate, model.batch_size
    warmup = whole_number("--warmup", options.warmup or 0, 0)
    rows = int(max(len(np.atleast_1d(array)) for array in arrays) * (1 - min(1, max(0, options.validation_split))))
    steps = options.epochs * math.ceil(rows / size) - warmup
    then = schedules.cosine(rate, steps=max(steps, 1)) if options.cosine else rate
    return schedules.warmup(then, steps=warmup) if warmup else then


def _class_weight(given: Sequence[str] | None, reader: samples.Reader) -> Any:
    if not given or given == ["balanced"]:
        return given and "balanced"
    return {
        reader.class_called(name): weight
        for name, weight in (common.named_number("--class-weight", text, "cat=2.5") for text in given)
    }


def _validation_data(options: argparse.Namespace, reader: samples.Reader, data: samples.Samples) -> Any:
    """That of --validation, or else the data's own validation folder."""
    paths = options.validation
    if not (paths or options.validation_split) and reader.has_validation_folder(options.data):
        paths = options.data
    if not paths:
        return None
    held_out = reader.read(paths, splits.FOR_VALIDATION, validation=True)
    if shared := held_out.sources & data.sources:
        raise InputError(
            f"{min(shared)} would be both trained and validated on. Pass other data, name its held-out part val, "
            "as in x_val and y_val, or use --validation-split."
        )
    return tuple(held_out.arrays) if held_out.weights is None else (*held_out.arrays, held_out.weights)


def _reader(options: argparse.Namespace, model: TrainModel) -> samples.Reader:
    """The data has to mean what it meant for the weights of a checkpoint."""
    from mslite_train.training import checkpoint

    stored, trainer = Metadata(), trainer_of(model)
    if options.checkpoint and options.resume != "never" and os.path.exists(options.checkpoint):
        with checkpoint.opened(options.checkpoint, trainer) as saved:
            class_names.adopt(trainer, stored := saved.metadata)
    reader = samples.Reader(options, model, labelled=True)
    for name in ("class_names", "mean", "std") if stored != Metadata() else ():
        if getattr(reader.metadata, name) != (own := getattr(trainer.file.manifest.metadata, name)):
            raise InputError(
                f"--{name.replace('_', '-')} differs from the checkpoint's, which is {own or 'not set'}. "
                "Leave it out, or pass --resume never."
            )
    return reader


def _early_stopping(options: argparse.Namespace, *, validates: bool) -> list[object]:
    from mslite_train.training.callbacks import EarlyStopping

    if options.patience is None:
        if options.monitor is not None:
            raise InputError("--monitor is for stopping early. Pass --patience too.")
        return []
    if not validates and options.monitor is None:
        raise InputError("--patience watches the validation loss. Pass --validation or --validation-split.")
    return [EarlyStopping(patience=options.patience, **common.given(monitor=options.monitor))]


class _Report:
    """A callback that prints each epoch."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet, self.epochs = quiet, 0

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        from mslite_train.training.progress import summary

        self.epochs += 1
        if not self._quiet:
            with contextlib.suppress(OSError):  # A reader that has gone is no reason to lose the run.
                print(f"epoch {epoch + 1}: {summary(logs)}", flush=True)


def _fit(options: argparse.Namespace) -> None:
    """Train a model."""
    from mslite_train.cli.results import Results, Stopper

    results, report, stopper = Results(options), _Report(quiet=options.json), Stopper()
    results.check_paths()
    if options.checkpoint is None and (options.checkpoint_every is not None or options.resume == "weights"):
        raise InputError("--checkpoint-every and --resume need a file. Pass --checkpoint too.")
    with common.open_for_training(options) as model:
        reader = _reader(options, model)
        data = reader.read(options.data, splits.FOR_TRAINING)
        validation_data = _validation_data(options, reader, data)
        reader.check_options_were_used()
        stopping = _early_stopping(options, validates=bool(validation_data or options.validation_split))
        trainer_of(model).file.set_metadata(reader.metadata)
        results.check_model(model)
        if options.learning_rate is not None:
            model.learning_rate = options.learning_rate
        fit = functools.partial(
            model.fit,
            *data.arrays,
            validation_data=validation_data,
            validation_split=options.validation_split,
            metrics=options.metrics,
        )
        if options.monitor is not None:  # With a callback that might add the figure, fit would find out an epoch later.
            fit(epochs=0, callbacks=stopping, verbose=0)
        with stopper.holding_signals():
            try:
                history = fit(
                    epochs=options.epochs,
                    shuffle=not options.no_shuffle,
                    seed=options.seed,
                    schedule=_schedule(options, model, data.arrays),
                    accumulate=options.accumulate,
                    callbacks=[report, stopper, *stopping],
                    checkpoint=options.checkpoint,
                    checkpoint_every=options.checkpoint_every,
                    resume=_RESUME[options.resume],  # type: ignore[arg-type]
                    verbose=0 if options.quiet else "auto",
                    sample_weight=data.weights,
                    class_weight=_class_weight(options.class_weight, reader),
                )
            except BaseException:
                if stopper.has_trained:
                    results.rescue(model, "unfinished")
                raise
            trainer_of(model).file.set_metadata(
                reader.metadata
            )  # A checkpoint has put back its own, which may say less.
            if not stopper.has_stopped:
                results.write(model, history)
                if results.is_unasked:
                    common.say("note", f"The trained model is in {results.output}. To choose its name, pass -o.")
            elif not options.checkpoint:
                results.rescue(model, "unfinished")
    if options.json:
        common.print_json(history)
    elif not report.epochs:
        print(f"Nothing was trained: the run is finished, with {len(history['loss'])} epoch(s).")


def _export_scores(model: Model, arrays: Sequence[Array], metrics: Sequence[str]) -> dict[str, float]:
    """An export has no loss, but a classifier's can still be right or wrong."""
    from mslite_train.training.feeds import Feed
    from mslite_train.training.metrics import OF_CLASSES, Judge

    if unknown := [name for name in metrics if name not in OF_CLASSES]:
        raise InputError(f"An exported classifier has the metrics {listing(OF_CLASSES)}, got {unknown[0]!r}.")
    (*features, labels), (output,) = arrays, model.outputs
    classes = class_names.class_count(facts_of(model)[0], output)
    feed = Feed(Slot(TensorInfo("labels", output.shape[:1], np.dtype(np.int64)), classes), axis=0, is_label=True)
    labels = feed.accept(labels)
    rows = [len(np.atleast_1d(array)) for array in (*features, labels)]
    if not len(labels) or rows[0] != len(labels):
        raise InputError(f"evaluate needs at least one sample, and a label for each. Got arrays of {rows} rows.")
    judge = Judge(facts_of(model)[0].classifiers.get(output.name, Classifier(1, has_probabilities=False)))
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
        data = reader.read(options.data, splits.FOR_TESTING)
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

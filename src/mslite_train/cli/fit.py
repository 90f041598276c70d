"""`mslite-train fit`: reads the data, calls `TrainModel.fit`, writes the results, and reports on them.

`fit_model.py` makes a training model of any source, and `fit_defaults.py` says how long that trains.
Whatever can be checked is checked before the first step. If the run then fails or is interrupted, the weights are saved
all the same: see `fit_outputs.py` and `signals.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import format_items
from mslite_train.cli import common, export_options, fit_options
from mslite_train.cli.samples import SampleReader
from mslite_train.cli.signals import SignalStopper
from mslite_train.data import splits
from mslite_train.data.dataset import Samples
from mslite_train.data.replay import Replay
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime import class_names

if TYPE_CHECKING:
    from mslite_train.cli.fit_outputs import FitOutputs
    from mslite_train.cli.fit_start import Start
    from mslite_train.training.batching.data import Arrays


class _Data(NamedTuple):
    training: Samples
    validation: Samples | None  # None if there is none, or if it is split off the training data.


class _Result(NamedTuple):
    history: dict[str, Any]
    report: dict[str, Any]


def register(commands: common.Commands) -> None:
    fit_options.add_arguments(common.add_command(commands, "fit", _fit))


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


def _class_weight_argument(texts: Sequence[str] | None, reader: SampleReader) -> Any:
    if not texts:
        return None
    if texts == ["balanced"]:
        return "balanced"
    weights = [common.parse_named_number("--class-weight", text, "cat=2.5") for text in texts]
    return {reader.classes.resolve(name): weight for name, weight in weights}


def _early_stopping_callbacks(options: argparse.Namespace, *, has_validation: bool) -> list[object]:
    from mslite_train.training.callbacks import EarlyStopping, has_known_direction

    if options.patience is None and not options.include_start:
        if options.monitor is not None:
            raise InputError("--monitor is for stopping early. Pass --patience too.")
        return []
    if not has_validation and options.monitor is None:
        flag = "--include-start" if options.include_start else "--patience"
        raise InputError(f"{flag} watches the validation loss. Pass --validation or --validation-split.")
    if options.monitor is not None and not has_known_direction(options.monitor):
        raise InputError(
            "--monitor takes a loss or a metric, such as val_loss, val_accuracy or, with --metrics f1, val_f1. "
            f"Got {options.monitor!r}."
        )
    patience = options.epochs if options.patience is None else options.patience
    settings = common.drop_unset(monitor=options.monitor)
    return [EarlyStopping(patience=patience, include_start=options.include_start, **settings)]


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


def _read_data(options: argparse.Namespace, start: Start, reader: SampleReader, outputs: FitOutputs) -> _Data:
    """Read all data that the command line names, and give the model the names and the scaling that it brings."""
    samples = reader.read_dataset(start.data, splits.FOR_TRAINING)
    validation = _read_validation_data(options, reader, samples)
    reader.check_options_were_used(exports_scaling=options.io == "uint8")
    trainer_of(start.model).file.set_metadata(reader.metadata)
    if options.calibration and options.quantize and outputs.export:
        feature_reader = SampleReader(common.with_options(options, sample_weight=None), start.model, labelled=False)
        outputs.export.calibration = tuple(feature_reader.read(options.calibration, splits.FOR_TRAINING).arrays)
    return _Data(samples, validation)


def _train(options: argparse.Namespace, start: Start, outputs: FitOutputs, printer: _EpochPrinter) -> _Result:
    """Train, write the files and measure them. After a signal it does not return."""
    from mslite_train.cli import fit_defaults, fit_report
    from mslite_train.training.callbacks import Observer

    model = start.model
    reader = _make_reader(options, model)
    data = _read_data(options, start, reader, outputs)
    fit_defaults.fill_in(options, start.budget, model, data.training, has_validation=bool(data.validation))
    has_validation = bool(data.validation or options.validation_split)
    early_stopping = _early_stopping_callbacks(options, has_validation=has_validation)
    has_schedule = options.cosine or options.warmup is not None
    schedule = fit_defaults.RunSchedule(options, model, data.training) if has_schedule else None
    parts: dict[str, Any] = {}

    def before_first_step(training: Arrays, held_out: Arrays | None) -> None:
        """Only `fit` knows how the samples are split, since a resumed run keeps the split that it began with."""
        parts.update(training=training, held_out=held_out)
        if schedule and options.replay:
            schedule.set_steps_per_epoch(training.steps)
        # A resumed checkpoint has restored its own metadata, which may say less.
        trainer_of(model).file.set_metadata(reader.metadata)
        outputs.check_export_and_disk_space(model, training)
        if start.note:
            columns = reader.metadata.columns  # A counter among them would be learned in place of the others.
            features = f" Its features are {format_items(columns)}." if columns else ""
            common.print_diagnostic("note", start.note + features)

    stopper = SignalStopper()
    with stopper.defer_signals():
        try:
            history = model.fit(
                data.training,
                validation_data=data.validation,
                validation_split=options.validation_split,
                metrics=options.metrics,
                epochs=options.epochs,
                shuffle=not options.no_shuffle,
                seed=options.seed,
                schedule=schedule,
                accumulate=options.accumulate,
                callbacks=[Observer(printer), Observer(stopper, before_first_step), *early_stopping],
                checkpoint=options.checkpoint,
                checkpoint_every=options.checkpoint_every,
                resume=fit_options.RESUME_ARGUMENTS[options.resume],  # type: ignore[arg-type]
                verbose=0 if options.quiet else "auto",
                class_weight=_class_weight_argument(options.class_weight, reader),
                replay=Replay(options.replay, per_class=options.replay_per_class) if options.replay else None,
            )
            if fit_defaults.has_lagging_norms(options, start.budget, model, data.training):
                from mslite_train.cli.auto.norms import settle_norms

                settle_norms(model, parts["training"], options.seed)
        except BaseException:
            if stopper.has_trained:
                outputs.rescue(model, "unfinished")
            raise
        if not stopper.has_stopped:
            outputs.write(model, history)
        elif not options.checkpoint:
            outputs.rescue(model, "unfinished")
    report = fit_report.measure(options, model, parts["held_out"], outputs.export)
    if options.replay and printer.epochs and not parts["held_out"]:
        report["trained"] = fit_report.score_model(model, parts["training"])
    if options.include_start:
        report["kept_start"] = history.kept_start
    return _Result(history, report)


def _check_flags_have_a_use(options: argparse.Namespace) -> None:
    fit_options.check_checkpoint_flags(options)
    if options.replay_per_class is not None and not options.replay:
        raise InputError("--replay-per-class needs a file. Pass --replay too.")
    if options.no_augment and (options.augment or options.augment_with or options.noise):
        raise InputError("--no-augment does not go with --augment, --augment-with or --noise. Leave one out.")
    flags = export_options.given_flags(options)
    if flags and (not options.export or export_options.format_of(options.export) == "safetensors"):
        raise InputError(f"{flags[0]} is for an exported model. Pass --export with its file, such as net.tflite.")
    if options.calibration and not (options.quantize or options.quantize_aware):
        raise InputError("--calibration is for --quantize or --quantize-aware. Pass one of them too.")


def _fit(options: argparse.Namespace) -> None:
    """Train any model, or a small new one, on your data. Report how it does, and export it."""
    from mslite_train.cli import fit_report
    from mslite_train.cli.fit_model import open_start
    from mslite_train.cli.fit_outputs import FitOutputs

    _check_flags_have_a_use(options)
    outputs = FitOutputs(options)
    outputs.check_paths()
    printer = _EpochPrinter(quiet=options.json)
    start = open_start(options)
    with start.model:
        outputs.adapt_to(start)
        history, report = _train(options, start, outputs, printer)
    if options.json:
        common.print_json(history | {"report": report} if report else history)
        return
    if not printer.epochs:
        print(f"Nothing was trained: the run is finished, with {len(history.get('loss', ()))} epoch(s).")
    if report.get("kept_start"):
        print("No epoch did better than the start, so the model is as it was.")
    fit_report.print_report(report, chose_epoch=options.patience is not None or options.include_start)

"""The files that `fit` writes. They are checked before it trains, and the trained model is kept whatever fails."""

from __future__ import annotations

import argparse
import contextlib
import errno
import itertools
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType

from mslite_train.api.train_model import TrainModel
from mslite_train.cli import common
from mslite_train.cli.export import format_of
from mslite_train.errors import Error
from mslite_train.export.destinations import check_destination, paths_of
from mslite_train.system.files import check_ms_name, check_writable, suffix_of
from mslite_train.training.history import History, delimiter_of


class Results:
    """With nowhere to keep the weights, it chooses an `output` in the working folder."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self.output = options, options.output
        self._stem = os.path.splitext(os.path.basename(options.output or options.model))[0][:50]
        self.is_unasked = not (options.output or options.export or options.checkpoint)
        if self.is_unasked:
            self.output = _unused_name("", f"{self._stem}.trained")
        self._kind = format_of(options.export) if options.export else None

    def check_paths(self) -> None:
        options = self._options
        exports = paths_of(options.export, self._kind) if self._kind else []
        data = [*options.data, *(options.validation or ())]
        if (options.sample_weight or "").endswith(".npy"):
            data.append(options.sample_weight)
        common.check_distinct([*exports, options.history, options.checkpoint], [options.model, *data])
        common.check_distinct([self.output, *exports, options.history], [*data, options.checkpoint, options.weights])
        if self.output:
            if suffix_of(self.output) != "safetensors":
                check_ms_name(self.output)
            check_writable(self.output)
        if self._kind:
            check_destination(options.export, self._kind)
        if options.history:
            delimiter_of(options.history)
            check_writable(options.history)

    def check_model(self, model: TrainModel) -> None:
        """Makes the export once in memory, and sees that the disks have room."""
        options, sizes = self._options, {}
        if self.output and suffix_of(self.output) != "safetensors":
            sizes[self.output] = os.path.getsize(options.model)
        if self._kind and self._kind != "safetensors":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The export itself repeats them.
                sizes[options.export] = len(model.export_bytes(format=self._kind))
        _check_room(sizes)

    def write(self, model: TrainModel, history: History) -> None:
        """Tries every file, and then raises the first failure."""
        options, failures = self._options, dict[str, BaseException]()
        if self.is_unasked:  # Another run may have taken the name since.
            self.output = _unused_name("", f"{self._stem}.trained")
        writers: list[tuple[str | None, Callable[[str], None]]] = [
            (self.output, model.save_weights if suffix_of(self.output or "") == "safetensors" else model.save),
            (options.history, history.to_csv),
            (options.export, model.save_weights if self._kind == "safetensors" else model.export),
        ]
        for path, writer in writers:
            try:
                if path:
                    writer(path)
            except (Exception, KeyboardInterrupt) as error:
                failures[path or ""] = error
        if failures:
            if self.output and self.output not in failures:
                common.say("note", f"The trained model is in {self.output}.")
            elif failures.keys() != {options.history}:
                self.rescue(model, "trained")
            raise next(iter(failures.values()))

    def rescue(self, model: TrainModel, state: str) -> None:
        """Saves it under a new name, in the first folder that takes it, and says where."""
        wanted = self.output or self._options.export or ""
        # The folder of a device, or of a link such as /dev/stdout, is no place to keep a file.
        beside = "" if _is_special(wanted) or os.path.islink(wanted) else os.path.dirname(wanted)
        failure: BaseException | None = None
        for folder in dict.fromkeys([beside, "", os.path.dirname(self._options.model), tempfile.gettempdir()]):
            path = _unused_name(folder, f"{self._stem}.{state}")
            try:
                model.save(path)
            except (OSError, Error, MemoryError) as error:
                failure = error
            else:
                common.say("note", f"The {state} model is in {path}, which fit and export take.")
                return
        common.say("note", f"The {state} model could not be saved anywhere: {failure}")


def _is_special(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _check_room(sizes: dict[str, int]) -> None:
    """Files on one disk need room together. A pipe or a device needs none."""
    needed = Counter[int]()
    for path, size in sizes.items():
        if _is_special(path):
            continue
        folder = os.path.dirname(os.path.realpath(path))
        disk = os.stat(folder).st_dev
        needed[disk] += size
        if shutil.disk_usage(folder).free < needed[disk]:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {needed[disk]} bytes", path)


def _unused_name(folder: str, stem: str) -> str:
    names = itertools.chain([f"{stem}.ms"], (f"{stem}-{number}.ms" for number in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := os.path.join(folder, name)))


class Stopper:
    """A callback that ends training after the step in which a signal came, so that the weights are whole."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.has_trained, self.has_stopped = False, False

    def on_batch_end(self, step: int, logs: dict[str, float]) -> bool:
        self.has_trained, self.has_stopped = True, self.signal is not None
        return self.has_stopped

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """The signal has its usual effect at the end. A second Ctrl-C does not wait."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, self._arrived)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.signal is not None:
            signal.raise_signal(self.signal)
            raise SystemExit(128 + self.signal)  # The first process of a container outlives its own signal.

    def _arrived(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number

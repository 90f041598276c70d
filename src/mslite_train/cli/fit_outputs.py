"""The files that `mslite-train fit` writes: the trained model, the export and the history.

They are checked before training starts. If writing fails all the same, the trained model is saved somewhere else, so
that the run is not lost.
"""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable

from mslite_train.api.train_model import TrainModel
from mslite_train.cli.common import check_distinct_paths, print_diagnostic, unused_path
from mslite_train.cli.export_options import format_of
from mslite_train.cli.fit_export import FitExport
from mslite_train.cli.fit_model import is_auto
from mslite_train.cli.fit_start import Start
from mslite_train.errors import Error
from mslite_train.export.destinations import check_destination, paths_of
from mslite_train.system.files import check_ms_name, check_writable, suffix_of
from mslite_train.training.batching.data import Arrays
from mslite_train.training.history import History, delimiter_of

_MAX_STEM_LENGTH = 50  # A file name that is made up here takes this much of the model's.
_WORKING_FOLDER = ""


class FitOutputs:
    """The files of one run. If no option would keep the weights, the model is saved under a new name."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        namesake = os.path.abspath(options.data[0]) if is_auto(options) else options.model
        file_name = os.path.basename(options.output or namesake)
        self._stem = os.path.splitext(file_name)[0][:_MAX_STEM_LENGTH]
        self._uses_default_path = not (options.output or options.export or options.checkpoint)
        self._model_path: str | None = self._default_path() if self._uses_default_path else options.output
        self._model_size = 0
        self._export_format = format_of(options.export) if options.export else None
        self.export = None  # It stays None for a file of weights alone.
        if self._export_format and self._export_format != "safetensors":
            self.export = FitExport(options, self._export_format)

    def adapt_to(self, start: Start) -> None:
        """A model that the command has made exists nowhere else. So it is saved, unless the export has its weights."""
        self._model_size = start.file_size
        is_saved = self._model_path or self._options.checkpoint
        if start.budget and not is_saved and self.export and not self.export.keeps_weights:
            self._uses_default_path = True
            self._model_path = self._default_path()
            self.check_paths()

    def _default_path(self) -> str:
        return unused_path(os.path.join(_WORKING_FOLDER, f"{self._stem}.trained"), ".ms")

    def check_paths(self) -> None:
        """Check that each file has a valid suffix, can be written, and would not replace an input."""
        options = self._options
        export_paths = paths_of(options.export, self._export_format) if self._export_format else []
        data_paths = [*options.data, *(options.validation or ()), *(options.calibration or ())]
        if options.sample_weight and options.sample_weight.endswith(".npy"):
            data_paths.append(options.sample_weight)
        # There are two checks because -o may replace MODEL, and the checkpoint may be the file of --weights.
        check_distinct_paths([*export_paths, options.history, options.checkpoint], [options.model, *data_paths])
        check_distinct_paths(
            [self._model_path, *export_paths, options.history], [*data_paths, options.checkpoint, options.weights]
        )
        if self._model_path:
            if not _is_weights_file(self._model_path):
                check_ms_name(self._model_path)
            check_writable(self._model_path)
        if self._export_format:
            check_destination(options.export, self._export_format)
        if options.history:
            delimiter_of(options.history)  # This raises for an unknown suffix.
            check_writable(options.history)

    def check_export_and_disk_space(self, model: TrainModel, training: Arrays) -> None:
        """Try the export, to see that it works, and check that the disks have room for the models."""
        sizes = {}
        if self._model_path and not _is_weights_file(self._model_path):
            sizes[self._model_path] = self._model_size
        if self.export:
            sizes[self.export.path] = self.export.try_out(model, training)
        _check_disk_space(sizes)

    def write(self, model: TrainModel, history: History) -> None:
        """Try to write every file. If any fails, see that the model is safe, and then raise the first error."""
        options = self._options
        if self._uses_default_path:  # Another run may have taken the name since.
            self._model_path = self._default_path()
        writers: list[tuple[str, Callable[[str], object]]] = []
        if self._model_path:
            writers.append((self._model_path, model.save_weights if _is_weights_file(self._model_path) else model.save))
        if options.history:
            writers.append((options.history, history.to_csv))
        if export := self.export:
            writers.append((export.path, lambda _: export.write(model)))
        elif options.export:
            writers.append((options.export, model.save_weights))
        failures: dict[str, BaseException] = {}
        for path, write in writers:
            try:
                write(path)
            except (Exception, KeyboardInterrupt) as error:
                failures[path] = error
        if failures:
            if self._model_path and self._model_path not in failures:
                print_diagnostic("note", f"The trained model is in {self._model_path}.")
            elif failures.keys() != {options.history}:  # Otherwise the export or the checkpoint has the weights.
                self.rescue(model, "trained")
            raise next(iter(failures.values()))
        if self._uses_default_path:
            print_diagnostic("note", f"The trained model is in {self._model_path}. To choose its name, pass -o.")

    def rescue(self, model: TrainModel, state: str) -> None:
        """Save the model under a new name, in the first folder where that works, and tell the user where.

        `state` is "trained" or "unfinished", and goes into the name.
        """
        intended_path = self._model_path or self._options.export or ""
        folders = [_WORKING_FOLDER, os.path.dirname(self._options.model), tempfile.gettempdir()]
        # The folder of a device, or of a link such as /dev/stdout, is no place to keep a file.
        if not _is_special_file(intended_path) and not os.path.islink(intended_path):
            folders.insert(0, os.path.dirname(intended_path))
        last_error: BaseException | None = None
        for folder in dict.fromkeys(folders):
            path = unused_path(os.path.join(folder, f"{self._stem}.{state}"), ".ms")
            try:
                model.save(path)
            except (OSError, Error, MemoryError) as error:
                last_error = error
            else:
                print_diagnostic("note", f"The {state} model is in {path}, which fit and export take.")
                return
        print_diagnostic("note", f"The {state} model could not be saved anywhere: {last_error}")


def _is_weights_file(path: str) -> bool:
    return suffix_of(path) == "safetensors"


def _is_special_file(path: str) -> bool:
    """Whether the path exists and is not a regular file, but for instance a pipe or a device."""
    return os.path.exists(path) and not os.path.isfile(path)


def _check_disk_space(sizes: dict[str, int]) -> None:
    """Raise OSError unless files of these sizes, by path, fit on their disks together. Pipes and devices pass."""
    bytes_by_disk = Counter[int]()
    for path, size in sizes.items():
        if _is_special_file(path):
            continue
        folder = os.path.dirname(os.path.realpath(path))
        disk = os.stat(folder).st_dev
        bytes_by_disk[disk] += size
        if shutil.disk_usage(folder).free < bytes_by_disk[disk]:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {bytes_by_disk[disk]} bytes", path)

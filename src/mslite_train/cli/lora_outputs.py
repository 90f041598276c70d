"""The files that `mslite-train lora` writes. They are checked before training, and a trained adapter is never lost."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from mslite_train.cli.common import check_distinct_paths, print_diagnostic, unused_path
from mslite_train.errors import Error, InputError
from mslite_train.language import writers
from mslite_train.language.base_model import BaseModel
from mslite_train.language.model import LanguageModel
from mslite_train.system.files import check_writable, folder_on_disk, suffix_of


class LoraOutputs:
    def __init__(self, options: argparse.Namespace, base: BaseModel) -> None:
        self._options = options
        self._base = base

    def check(self) -> None:
        options = self._options
        paths = [*options.adapter, *options.export, options.checkpoint]
        check_distinct_paths(paths, [options.data, options.validation])
        check_distinct_paths(options.export, [options.load_adapter])
        for export, path in itertools.product(options.export, filter(None, paths)):
            # It would be written first, and the folder would then no longer be empty.
            if Path(os.path.realpath(export)) in Path(os.path.realpath(path)).parents:
                raise InputError(f"{path} is inside {export}, which is for the merged model alone. Put it elsewhere.")
        for path in options.adapter:
            writers.check_adapter(self._base, path)
        for path in options.export:
            writers.check_export(self._base, path)
        if options.checkpoint and not os.path.exists(options.checkpoint):
            check_writable(options.checkpoint)

    def write(self, model: LanguageModel, *, is_trained: bool) -> None:
        """Write the adapter first, since it is small and all else follows from it. Raise the first error at the end."""
        adapter_failures = self._write_each(model.save_adapter, self._options.adapter)
        # Only peft's folder can be loaded again.
        folders = [path for path in self._options.adapter if suffix_of(path) != "gguf" and path not in adapter_failures]
        if is_trained and not folders:
            self.save_in_new_folder(model, "adapter")
        failures = adapter_failures | self._write_each(model.export, self._options.export)
        if failures:
            raise next(iter(failures.values()))

    @staticmethod
    def _write_each(write: Callable[[str], object], paths: list[str]) -> dict[str, Exception]:
        failures = {}
        for path in paths:
            try:
                write(path)
            except Exception as error:
                failures[path] = error
        return failures

    def save_in_new_folder(self, model: LanguageModel, name: str) -> None:
        """Save the adapter under a name that is not in use, in the first place where that works, and say where."""
        outputs = [*self._options.adapter, *self._options.export]
        last_error: Exception | None = None
        for parent in dict.fromkeys(["", *(os.path.dirname(path.rstrip("/")) for path in outputs), folder_on_disk()]):
            path = unused_path(os.path.join(parent, name), reserved=outputs)
            try:
                model.save_adapter(path)
            except (OSError, Error, MemoryError) as error:
                last_error = error
            else:
                print_diagnostic("note", f"The adapter is in {path}, which --load-adapter takes.")
                return
        if not outputs and last_error:
            raise last_error
        print_diagnostic("note", f"The adapter's folder could not be saved anywhere: {last_error}")

"""What the datasets of images and of sounds share: their files, and the class that each has by its folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence

from mslite_train.arguments import format_items
from mslite_train.data import splits
from mslite_train.data.binding import Binding
from mslite_train.data.copies import split_files
from mslite_train.data.dataset import Dataset, Samples
from mslite_train.data.folders import ClassFolder, FileKind
from mslite_train.data.labels import sorted_class_names
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.system.files import PathLike, path_of


def paths_of(path: PathLike | Iterable[PathLike]) -> list[str]:
    items = path if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    paths = [path_of(item) for item in items]
    if not paths:
        raise InputError("The list of files is empty. Pass a folder, or at least one file.")
    return paths


class FolderDataset(Dataset):
    """Files of one kind. With labels, `paths` is one folder. Without, it may be any files and folders."""

    def __init__(self, paths: Sequence[str], kind: FileKind) -> None:
        self._paths = paths
        self._kind = kind

    def _open_folder(self, path: str, binding: Binding | None) -> ClassFolder:
        known_classes = {name for names in binding.classes.names.values() for name in names} if binding else set()
        return ClassFolder(path, self._kind, known_classes)

    @property
    def _is_one_folder(self) -> bool:
        return len(self._paths) == 1 and os.path.isdir(self._paths[0])

    @property
    def class_names(self) -> list[str] | None:
        if not self._is_one_folder:
            return None
        return sorted_class_names(self._open_folder(self._paths[0], None).classes()) or None

    def _has_validation_split(self, binding: Binding) -> bool:
        return self._is_one_folder and self._open_folder(self._paths[0], binding).has_split(splits.VAL)

    def _unlabelled_files(self, binding: Binding | None, purpose: splits.Purpose) -> list[str]:
        files: list[str] = []
        for path in self._paths:
            files += self._open_folder(path, binding).files(purpose) if os.path.isdir(path) else [path]
        return files

    def _files_and_labels(self, binding: Binding, purpose: splits.Purpose) -> tuple[list[str], list[Array]]:
        """Return the files for that purpose, and an array of their class numbers for the binding's target, if any."""
        if not binding.targets:
            return self._unlabelled_files(binding, purpose), []
        noun = self._kind.noun
        if not self._is_one_folder:
            raise InputError(
                f"Labelled {noun}s are one folder, with a subfolder for each class. Got {format_items(self._paths)}."
            )
        if len(binding.targets) > 1 or not binding.targets[0].classes:
            raise InputError(
                f"A folder gives one class for each {noun}, and this model takes other labels. Pass arrays."
            )
        files, classes = self._open_folder(self._paths[0], binding).labelled_files(purpose)
        labels = binding.classes.encode(classes, binding.targets[0], lambda index: f"{files[index]}, by its folder")
        return files, [labels]


def samples_of_files(binding: Binding, files: Sequence[str], features: Array, labels: Sequence[Array]) -> Samples:
    """Return samples that are a file each, and are split by class. `features` has its batch axis first."""
    return Samples(
        arrays=binding.input_arrays(features, labels),
        sources={os.path.realpath(file) for file in files},
        extra_columns=[("file", files)],
        split=functools.partial(split_files, files, labels[0]) if labels else None,
    )

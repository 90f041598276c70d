"""Finds the images or the sounds in a folder, with the class and the split of each.

Three layouts are recognized: data/cat/1.png without splits, data/train/cat/1.png, and data/cat/train/1.png. The files
may also lie deeper.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.data.splits import FOR_TRAINING, TRAIN, split_mentioned, split_named
from mslite_train.errors import InputError, Option

_SYSTEM_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")  # The last has a Synology's thumbnails.
_RelativePath = tuple[str, ...]  # The parts of a file's path below the folder.
_NO_SUBFOLDER = ""  # Among the subfolders of a folder, this stands for samples that lie directly in it.


@dataclass(frozen=True)
class FileKind:
    """Which of a folder's files are samples."""

    noun: str  # Such as "image".
    suffixes: tuple[str, ...]  # In lower case, and with the dot.
    unsupported_suffixes: tuple[str, ...]  # These are samples too, so leaving them out would lose data.
    usual_formats: str  # What to convert those to, such as "JPEG or PNG".
    reserved_folder: str | None = None  # A folder of this name is no class, and its files are no samples.

    def matches(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)


class ClassFolder:
    """A folder of samples. A subfolder that has one of the `class_names` is never taken for a top-level split."""

    def __init__(self, path: str, kind: FileKind, class_names: Collection[str] = ()) -> None:
        self._path = path
        self._kind = kind
        self._class_names = class_names
        files = _list_files(path)
        self._files = [parts for parts in files if kind.reserved_folder not in parts[:-1]]
        self._reserved_files = [parts for parts in files if kind.reserved_folder in parts[:-1]]
        samples = [parts for parts in self._files if kind.matches(parts[-1])]
        if not samples:
            raise InputError(f"{path} has no {kind.noun}s. Their names end in {', '.join(kind.suffixes)}.")
        self._subfolders = _subfolders_by_folder(samples)
        # `_splits` has the split of each folder name that stands for one. `_split_level` is where those are in a path.
        self._splits = self._find_top_level_splits()
        self._split_level = 0
        if not self._splits:
            self._splits = self._find_splits_within_classes()
            self._split_level = 1

    def has_split(self, split: str) -> bool:
        return split in self._splits.values()

    def _find_top_level_splits(self) -> dict[str, str]:
        """A name alone does not tell, since a folder called train may also be a class, beside car and plane."""
        splits = {}
        for name in self._subfolders:
            split = split_mentioned(name)
            if split and name not in self._class_names:
                splits[name] = split
        if all(name in splits and split_named(name) for name in self._subfolders):
            return splits
        # If there are other folders, or the names only mention a split, the layout has to confirm it.
        one_has_only_subfolders = any(_NO_SUBFOLDER not in self._subfolders[name] for name in splits)
        has_several_splits = len(set(splits.values())) > 1
        if one_has_only_subfolders and (has_several_splits or len(self._subfolders) == 1):
            return splits
        return {}

    def _find_splits_within_classes(self) -> dict[str, str]:
        """The second level has splits only if every folder there is named for one, and no samples lie beside them."""
        splits = {}
        for name in set[str]().union(*self._subfolders.values()):
            split = split_named(name)
            if not split:
                return {}
            splits[name] = split
        return splits

    def _check_no_class_is_a_split(self) -> None:
        """Refuse a folder that is named like a split and holds only subfolders, if one's name also occurs elsewhere."""
        for name, subfolders in self._subfolders.items():
            if not split_mentioned(name) or name in self._class_names or _NO_SUBFOLDER in subfolders:
                continue
            names_elsewhere: set[str] = set()
            for other_name, other_subfolders in self._subfolders.items():
                if other_name != name:
                    names_elsewhere |= {other_name, *other_subfolders}
            if subfolders & names_elsewhere:
                raise InputError(
                    f"{os.path.join(self._path, name)} may be a split or a class. Call the splits train, val and test, "
                    f"pass one split's folder, or list the classes with {Option.CLASS_NAMES}."
                )

    def _files_of_split(self, split: str) -> list[_RelativePath]:
        level = self._split_level
        names = sorted(name for name, folder_split in self._splits.items() if folder_split == split)
        if len(names) > 1 and level == 0:
            raise InputError(f"{self._path} has the split {split!r} twice, as {format_items(names)}. Pass one of them.")
        return [parts for parts in self._files if len(parts) > level + 1 and parts[level] in names]

    def _files_for(self, wanted_splits: Sequence[str]) -> list[_RelativePath]:
        """Return the files of the first of those splits that the folder has, or all files if it has none of them."""
        available_splits = [split for split in wanted_splits if self.has_split(split)]
        return self._files_of_split(available_splits[0]) if available_splits else self._files

    def _select_samples(self, wanted_splits: Sequence[str]) -> list[_RelativePath]:
        kind = self._kind
        files = self._files_for(wanted_splits)
        others = [self._full_path(parts) for parts in files if not kind.matches(parts[-1])]
        if unsupported := [path for path in others if path.lower().endswith(kind.unsupported_suffixes)]:
            raise InputError(
                f"{len(unsupported)} {kind.noun}(s) are of a format that cannot be read: "
                f"{format_items(unsupported, 3)}. Convert them to {kind.usual_formats}, or move them away."
            )
        if others:
            message = f"{len(others)} file(s) are left out, as they are no {kind.noun}s: {format_items(others, 3)}."
            warnings.warn(message, stacklevel=1)
        return [parts for parts in files if kind.matches(parts[-1])]

    @property
    def _class_level(self) -> int:
        return 1 if self._split_level == 0 else 0

    def classes(self) -> set[str]:
        """Return the classes of the training samples."""
        level = self._class_level
        files = self._files_for(FOR_TRAINING)
        return {parts[level] for parts in files if len(parts) > level + 1 and self._kind.matches(parts[-1])}

    def _full_path(self, parts: _RelativePath) -> str:
        return os.path.join(self._path, *parts)

    def files(self, wanted_splits: Sequence[str]) -> list[str]:
        """Return the sorted paths of the samples, at any depth, for use without labels."""
        return [self._full_path(parts) for parts in self._select_samples(wanted_splits)]

    def reserved_files(self) -> list[str]:
        """Return the paths in the kind's reserved folders, but for those of the validation and test splits."""
        for_training = [parts for parts in self._reserved_files if self._splits.get(parts[0], TRAIN) == TRAIN]
        return [self._full_path(parts) for parts in for_training if self._kind.matches(parts[-1])]

    def labelled_files(self, wanted_splits: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the samples' paths and their classes, in a fixed random order, so that any part has every class."""
        if not self._splits:
            self._check_no_class_is_a_split()
        elif not any(self.has_split(split) for split in wanted_splits):
            needed = TRAIN if wanted_splits == FOR_TRAINING else "val or test"
            raise InputError(
                f"{self._path} has the splits {format_items(sorted(self._splits))}, and no {needed}. "
                "To use another all the same, pass its folder."
            )
        samples = self._select_samples(wanted_splits)
        class_level = self._class_level
        for parts in samples:
            if len(parts) == class_level + 1:  # The file itself stands where its class's folder should.
                path = self._full_path(parts)
                folder = os.path.dirname(path)
                raise InputError(
                    f"{path} has no class. Put each {self._kind.noun} of {folder} in a subfolder named for its class."
                )
        shuffled = [samples[index] for index in np.random.RandomState(0).permutation(len(samples))]
        return [self._full_path(parts) for parts in shuffled], [parts[class_level] for parts in shuffled]


def _subfolders_by_folder(samples: Sequence[_RelativePath]) -> dict[str, set[str]]:
    """Return, for each top-level folder with samples, the names of its subfolders that have any."""
    subfolders: dict[str, set[str]] = {}
    for parts in samples:
        folders = parts[:-1]
        if folders:
            subfolders.setdefault(folders[0], set()).add(folders[1] if len(folders) > 1 else _NO_SUBFOLDER)
    return subfolders


def most_common_kind(paths: Sequence[str], kinds: Sequence[FileKind]) -> FileKind:
    """Return the kind that most of those files, and of the files in those folders, are of. The first one wins a tie."""
    names: list[str] = []
    for path in paths:
        names += [parts[-1] for parts in _list_files(path)] if os.path.isdir(path) else [path]
    return max(kinds, key=lambda kind: sum(map(kind.matches, names)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_CLUTTER


def _list_files(folder: str) -> list[_RelativePath]:
    """Return all visible files below the folder, sorted by path. Links are followed, but no folder is read twice."""

    def raise_error(error: OSError) -> None:  # os.walk would otherwise skip a folder that it cannot read.
        raise error

    files: list[str] = []
    visited: set[str] = set()
    for parent, subfolders, names in os.walk(folder, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            raise InputError(f"{parent} is a link to {real_path}, which was read already. Remove the link.")
        visited.add(real_path)
        subfolders[:] = [name for name in subfolders if _is_visible(name)]
        files += [os.path.join(parent, name) for name in names if _is_visible(name)]
    return [tuple(os.path.relpath(path, folder).split(os.sep)) for path in sorted(files)]

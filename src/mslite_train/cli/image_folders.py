"""Which files of a folder are the images of a split, and their classes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Sequence

import numpy as np

from mslite_train.arguments import listing
from mslite_train.cli.images import FORMATS, is_image
from mslite_train.cli.splits import FOR_TRAINING, TRAIN, split_mentioned, split_named
from mslite_train.errors import InputError
from mslite_train.system.files import suffix_of

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_UNREADABLE = ("avif", "dcm", "heic", "heif", "j2k", "jp2", "jxl", "tga")
# A file's path below the folder, as its parts.
_Parts = tuple[str, ...]


class ImageFolder:
    """The splits are its subfolders, or the subfolders of each class. `classes` are never taken for splits."""

    def __init__(self, path: str, classes: Collection[str] = ()) -> None:
        self._path, self._classes, self._files = path, classes, _files_in(path)
        self._images = [parts for parts in self._files if is_image(parts[-1])]
        if not self._images:
            raise InputError(f"{path} has no images. Their names end in {', '.join(FORMATS)}.")
        self._depth, self._splits = 0, self._outer_splits()
        if not self._splits:
            self._depth, self._splits = 1, self._inner_splits()

    def has(self, split: str) -> bool:
        return split in self._splits.values()

    def _subfolders(self) -> dict[str, set[str]]:
        """The folders in each of its own. An empty name stands for images beside them."""
        found: dict[str, set[str]] = {}
        for first, *rest in self._images:
            if rest:
                found.setdefault(first, set()).add(rest[0] if len(rest) > 1 else "")
        return found

    def _outer_splits(self) -> dict[str, str]:
        """A folder called train may also be a class, beside car and plane."""
        folders = self._subfolders()
        splits = {name: split for name in folders if (split := split_mentioned(name)) and name not in self._classes}
        nested = [name for name in splits if "" not in folders[name]]
        if len(splits) == len(folders) and all(map(split_named, splits)):
            return splits
        if nested and (len(set(splits.values())) > 1 or len(folders) == 1):
            return splits
        return {}

    def _inner_splits(self) -> dict[str, str]:
        names = {name for inside in self._subfolders().values() for name in inside}
        splits = {name: split for name in names if (split := split_named(name))}
        return splits if len(splits) == len(names) else {}

    def _check_no_class_is_a_split(self) -> None:
        folders = self._subfolders()
        for name, inside in folders.items():
            elsewhere = {found for other in folders if other != name for found in (other, *folders[other])}
            if split_mentioned(name) and name not in self._classes and "" not in inside and inside & elsewhere:
                raise InputError(
                    f"{os.path.join(self._path, name)} may be a split or a class. Call the splits train, val and test, "
                    "pass one split's folder, or list the classes with --class-names."
                )

    def _chosen(self, wanted: Sequence[str]) -> list[_Parts]:
        """The images of the first of those splits that it has, or all if it has none of them."""
        split = next(filter(self.has, wanted), None)
        files = self._files
        if split:
            names = sorted(name for name, own in self._splits.items() if own == split)
            if len(names) > 1 and self._depth == 0:
                raise InputError(f"{self._path} has the split {split!r} twice, as {listing(names)}. Pass one of them.")
            files = [parts for parts in files if len(parts) > self._depth + 1 and parts[self._depth] in names]
        others = [self._whole(parts) for parts in files if not is_image(parts[-1])]
        if unreadable := [path for path in others if suffix_of(path) in _UNREADABLE]:
            raise InputError(
                f"{len(unreadable)} image(s) are of a format that cannot be read: {listing(unreadable, 3)}. "
                "Convert them to JPEG or PNG, or move them away."
            )
        if others:
            message = f"{len(others)} file(s) are left out, as they are no images: {listing(others, 3)}."
            warnings.warn(message, stacklevel=1)
        return [parts for parts in files if is_image(parts[-1])]

    def _whole(self, parts: _Parts) -> str:
        return os.path.join(self._path, *parts)

    def images(self, wanted: Sequence[str]) -> list[str]:
        """At any depth, in the order of their paths."""
        return [self._whole(parts) for parts in self._chosen(wanted)]

    def labelled_images(self, wanted: Sequence[str]) -> tuple[list[str], list[str]]:
        """The files and their classes. The order is mixed, so that any part of it has every class."""
        if not self._splits:
            self._check_no_class_is_a_split()
        elif not any(map(self.has, wanted)):
            needed = TRAIN if wanted == FOR_TRAINING else "val or test"
            raise InputError(
                f"{self._path} has the splits {listing(sorted(self._splits))}, and no {needed}. "
                "To use another all the same, pass its folder."
            )
        chosen, depth = self._chosen(wanted), 1 if self._splits and self._depth == 0 else 0
        if loose := [self._whole(parts) for parts in chosen if len(parts) == depth + 1]:
            folder = os.path.dirname(loose[0])
            raise InputError(f"{loose[0]} has no class. Put each image of {folder} in a subfolder named for its class.")
        mixed = [chosen[at] for at in np.random.RandomState(0).permutation(len(chosen))]
        return [self._whole(parts) for parts in mixed], [parts[depth] for parts in mixed]


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _refuse(error: OSError) -> None:
    raise error


def _files_in(folder: str) -> list[_Parts]:
    files, seen = list[str](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            raise InputError(f"{parent} is a link to {real}, which was read already. Remove the link.")
        seen.add(real)
        folders[:] = filter(_is_shown, folders)
        files += [os.path.join(parent, name) for name in names if _is_shown(name)]
    return [tuple(os.path.relpath(path, folder).split(os.sep)) for path in sorted(files)]

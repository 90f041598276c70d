"""From the files that a command is given to an array for each input. What they call things goes into a legend."""

from __future__ import annotations

import argparse
import codecs
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import listing
from mslite_train.cli import array_files, images, splits
from mslite_train.cli.columns import feature_columns, label_columns
from mslite_train.cli.common import given
from mslite_train.cli.image_folders import ImageFolder
from mslite_train.cli.labels import Classes, Target, check_none_is_missing, class_numbers, merged_names
from mslite_train.cli.tables import DELIMITERS, Cells, Dialect, Table, number_in, tidy
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array, Slot
from mslite_train.runtime.base import facts_of
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.model import Model

HELP = "a .csv or .tsv table, a folder of images, one .npz file, or a .npy file for each input"
T = TypeVar("T")
_FOR_TABLES = ("label", "ignore", "delimiter", "decimal", "encoding", "header", "skip_rows")


def add_options(parser: argparse.ArgumentParser, *, labelled: bool, flag: str = "") -> None:
    """With a `flag`, the files follow that."""
    named: dict[str, Any] = {"dest": "data"} if flag else {}
    parser.add_argument(flag or "data", nargs="+", metavar="DATA", help=HELP, **named)
    parser.set_defaults(label=None, sample_weight=None)
    add = parser.add_argument_group("data").add_argument
    if labelled:
        add("--label", action="append", metavar="COLUMN", help="the table's label column. Repeat it for several")
        add("--sample-weight", metavar="NAME", help="a column, an array of the .npz, or a .npy file")
    add(
        "--class-names",
        nargs="+",
        metavar="NAME",
        help="in the order of the data's numbers (default: the model's)",
    )
    add("--ignore", action="append", metavar="COLUMN", help="a column that is no feature, such as an id")
    add("--delimiter", type=_delimiter, metavar="CHARACTER", help="between cells (default: by the suffix)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="default: .")
    add("--encoding", type=_encoding, metavar="NAME", help="default: utf-8")
    add("--header", action=argparse.BooleanOptionalAction, help="without one, the columns are called 1, 2, ...")
    add("--skip-rows", type=int, metavar="N", help="the rows above the header")
    add("--mean", type=float, nargs="+", metavar="X", help="is taken off images, whose values are from 0 to 1")
    add("--std", type=float, nargs="+", metavar="X", help="then divides them")


def _delimiter(text: str) -> str:
    text = "\t" if text in ("\\t", "tab") else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, or 'tab', got {text!r}")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no text encoding {name!r}") from None
    return name


@dataclass
class Samples:
    """`arrays` are in the order of the model's inputs. `notes` has text for each sample, such as its file's name.

    `sources` says where the features are stored: each image, or the table or the arrays together.
    """

    arrays: list[Array]
    sources: set[str]
    weights: Array | None = None
    notes: list[tuple[str, Sequence[str]]] = field(default_factory=list)


def targets_of(model: TrainModel | Model) -> list[Target]:
    """An export has lost its labels, and is taken for a classifier."""
    from mslite_train.training.feeds import BINARY_KERNEL, feeds_of
    from mslite_train.training.metrics import pairs_of

    manifest, outputs = facts_of(model)[0], model.outputs
    if isinstance(model, Model):
        return [Target("labels", outputs[0].name, classes=class_count(manifest, outputs[0]))]
    trainer, targets = trainer_of(model), []
    pairs = {pair.label: pair for pair in pairs_of(trainer)}
    for at, feed in enumerate(feed for feed in feeds_of(trainer) if feed.is_label):
        info, pair = feed.slot.info, pairs.get(at)
        output = outputs[pair.output if pair else 0]
        target = Target(info.name, output.name, info.shape[1:], feed.axis or 0, ignored=feed.slot.ignored)
        if pair and pair.judge and (target.size == 1 or (feed.loss and len(target.shape) == 1)):
            target = replace(target, classes=class_count(manifest, output), fractions=feed.loss == BINARY_KERNEL)
        targets.append(target)
    return targets


class Reader:
    """`metadata` starts as the model's, and gains what the first data names. Later data has to agree with it."""

    def __init__(self, options: argparse.Namespace, model: TrainModel | Model, *, labelled: bool) -> None:
        manifest, interface = facts_of(model)
        self._options, self._positions = options, list(interface.features)
        self._features = [interface.slots[at] for at in interface.features]
        self._targets = targets_of(model) if labelled else []
        self._kinds = set[str]()
        # By output, the model's number for each class number of the data, where --class-names makes them differ.
        self.renumbered: dict[str, list[int]] = {}
        self.metadata, self._guessed = manifest.metadata, tuple[str, ...]()
        mean, std = tuple(options.mean or self.metadata.mean), tuple(options.std or self.metadata.std)
        self.metadata = replace(self.metadata, mean=mean, std=std)
        if options.class_names:
            self._name_classes(model, tuple(options.class_names))

    def _name_classes(self, model: TrainModel | Model, names: tuple[str, ...]) -> None:
        manifest = facts_of(model)[0]
        counts = {y.name: class_count(manifest, y) for y in model.outputs}
        counts = {name: count for name, count in counts.items() if name in manifest.classifiers} or counts
        fitting = [name for name, count in counts.items() if count == len(names)]
        own = {name: Classes(classes) for name, classes in self.metadata.class_names.items()}
        having = [name for name, classes in own.items() if None not in map(classes.find, names)]
        if len(chosen := having or fitting) != 1 or len(set(map(tidy, names))) < len(names):
            raise InputError(
                f"--class-names needs a different name for each class of one output, got {listing(names)}. "
                f"The numbers of classes are {counts}."
            )
        output, known = chosen[0], self.metadata.class_names
        merged = known[output] if having else merged_names(known.get(output, ()), names)
        self.metadata = replace(self.metadata, class_names={**known, output: merged})
        numbers = [number for number in map(Classes(merged).find, names) if number is not None]
        if numbers != list(range(len(numbers))):
            self.renumbered[output] = numbers

    def class_called(self, text: str) -> str | int:
        """A class's name as the model has it, or its number. Text that is neither comes back as it is."""
        for names in self.metadata.class_names.values():
            if (number := Classes(names).find(text)) is not None:
                return names[number]
        if not text.isdecimal() or not all(
            Classes(names).takes_numbers for names in self.metadata.class_names.values()
        ):
            return text
        order = next(iter(self.renumbered.values()), [])
        return order[int(text)] if int(text) < len(order) else int(text)

    def has_validation_folder(self, paths: Sequence[str]) -> bool:
        return len(paths) == 1 and os.path.isdir(paths[0]) and self._folder(paths[0]).has(splits.VAL)

    def _folder(self, path: str) -> ImageFolder:
        return ImageFolder(path, {name for names in self.metadata.class_names.values() for name in names})

    def read(self, paths: Sequence[str], parts: Sequence[str], *, validation: bool = False) -> Samples:
        """`parts` are the splits to look for. Validation data need not have the sample weights."""
        suffix = os.path.splitext(paths[0])[1].lower()
        if all(os.path.isdir(path) or images.is_image(path) for path in paths):
            self._kinds.add("images")
            return self._images(paths, parts, validation)
        if suffix in DELIMITERS or (self._options.delimiter and suffix not in (".npy", ".npz")):
            if len(paths) > 1:
                raise InputError(f"Data is one table, got {listing(paths)}. Join them first.")
            self._kinds.add("table")
            return self._table(paths[0], validation)
        return self._arrays(paths, parts, validation)

    def check_options_were_used(self) -> None:
        for kind, names in (("table", _FOR_TABLES), ("images", ("mean", "std"))):
            for name in (
                name for name in names if kind not in self._kinds and getattr(self._options, name) is not None
            ):
                raise InputError(f"--{name.replace('_', '-')} is for {'a ' * (kind == 'table')}{kind}. Leave it out.")

    def check_keeps_the_order(self) -> None:
        """For a result that has the classes by number, in the model's order."""
        if output := next(iter(self.renumbered), None):
            raise InputError(
                f"--class-names cannot reorder the output {output!r}, whose classes are "
                f"{listing(self.metadata.class_names[output])}. Leave it out, or list them in that order."
            )

    def _in_order(self, features: Sequence[T], labels: Sequence[T]) -> list[T]:
        by_position, rest = dict(zip(self._positions, features, strict=True)), iter(labels)
        return [by_position[at] if at in by_position else next(rest) for at in range(len(features) + len(labels))]

    def _classes(self, cells: Sequence[str], target: Target, place: Callable[[int], str], decimal: str = ".") -> Array:
        known = self.metadata.class_names
        own = known.get(target.output, ())
        labels, names = class_numbers(cells, target, own, place, decimal)
        classes = Classes(names)
        if target.output in self.renumbered and all(classes.find(cell, decimal) is None for cell in set(cells)):
            return self._in_models_order(labels, target)
        if names and names != own:
            self.metadata = replace(self.metadata, class_names={**known, target.output: names})
            are_class_numbers = all(number_in(name, decimal) == at for at, name in enumerate(names))
            self._guessed = () if are_class_numbers else names
        return labels

    def _in_models_order(self, labels: Array, target: Target) -> Array:
        """For labels that are numbers, which count the classes in the order of --class-names."""
        if not (order := self.renumbered.get(target.output)):
            return labels
        is_ignored = labels == target.ignored
        are_classes = (np.isin(labels, range(len(order))) | is_ignored).all()
        if not (target.classes and labels.size == len(labels) and are_classes):
            raise InputError(
                f"--class-names lists the model's classes in another order, so the labels must be names, or one number "
                f"from 0 to {len(order) - 1} for each sample. The model's are "
                f"{listing(self.metadata.class_names[target.output])}."
            )
        return np.where(is_ignored, labels, np.take(order, labels.astype(int), mode="clip"))

    def _named_classes(
        self, cells: Sequence[str], target: Target, place: Callable[[int], str], decimal: str = "."
    ) -> Array:
        """For cells of a file, which unlike a folder's name may stand for a missing label."""
        check_none_is_missing(cells, self.metadata.class_names.get(target.output, ()), place)
        return self._classes(cells, target, place, decimal)

    def _arrays(self, paths: Sequence[str], parts: Sequence[str], validation: bool) -> Samples:
        features = [slot.info.name for slot in self._features]
        names = self._in_order(features, [target.name for target in self._targets])
        name = self._options.sample_weight
        found = array_files.read_data(paths, names, parts, name)
        arrays, weights = found.arrays, found.weights
        if name and weights is None and not validation:
            if not name.endswith(".npy"):
                raise InputError(f"{paths[0]} has no array {name!r} for these samples, which --sample-weight names.")
            weights = array_files.read_array(name)
        for target in self._targets:
            labels = np.atleast_1d(arrays[at := names.index(target.name)])
            if target.classes and labels.dtype.kind in "US":
                texts = np.char.decode(labels, errors="surrogateescape") if labels.dtype.kind == "S" else labels
                arrays[at] = self._named_classes(texts.ravel().tolist(), target, lambda row: f"The labels, row {row}")
            elif target.output in self.renumbered:
                arrays[at] = self._in_models_order(labels, target)
        source = " and ".join(found.sources[names.index(name)] for name in features)
        return Samples(arrays, {source}, weights)

    def _only_input(self, what: str) -> Slot:
        if len(self._features) > 1:
            names = listing([slot.info.name for slot in self._features])
            raise InputError(f"{what} can fill one input, and the model has {names}. Pass arrays instead.")
        slot = self._features[0]
        shape = batch_first(np.broadcast_to(0, np.abs(slot.info.shape)), slot.axis).shape
        if slot.axis is None or -1 in slot.info.shape[1:]:
            raise InputError(
                f"{what} cannot fill {slot.info.name!r}, which has no batch or has open sizes. Pass arrays."
            )
        return replace(slot, info=replace(slot.info, shape=shape))

    def _images(self, paths: Sequence[str], parts: Sequence[str], validation: bool) -> Samples:
        slot, labels = self._only_input("Images"), []
        if not self._targets:
            found = (self._folder(path).images(parts) if os.path.isdir(path) else [path] for path in paths)
            files = [file for group in found for file in group]
        elif len(paths) > 1 or not os.path.isdir(paths[0]):
            raise InputError(f"Labelled images are one folder, with a subfolder for each class. Got {listing(paths)}.")
        elif len(self._targets) > 1 or not self._targets[0].classes:
            raise InputError("A folder gives one class for each image, and this model takes other labels. Pass arrays.")
        elif self._options.sample_weight and not validation:
            raise InputError("A folder of images has no sample weights. Use --class-weight.")
        else:
            files, classes = self._folder(paths[0]).labelled_images(parts)
            labels = [self._classes(classes, self._targets[0], lambda at: f"{files[at]}, by its folder")]
        pixels = images.read_images(files, slot, self.metadata.mean, self.metadata.std)
        arrays = self._in_order([batch_restored(pixels, slot.axis)], labels)
        return Samples(arrays, set(map(os.path.realpath, files)), notes=[("file", files)])

    def _table(self, path: str, validation: bool) -> Samples:
        options, slot = self._options, self._only_input("A table")
        table = Table(path, Dialect(**given(**{item.name: getattr(options, item.name) for item in fields(Dialect)})))
        weighted = options.sample_weight and (not validation or table.find(options.sample_weight))
        weights = table.places([options.sample_weight], "which --sample-weight names") if weighted else []
        if not validation:
            table.places([name for name in options.ignore or () if not table.find(name)], "which --ignore names")
        taken = {*weights, *(at for name in options.ignore or () for at in table.find(name))}
        groups = label_columns(table, options.label, self.metadata, self._targets, taken) if self._targets else []
        labels = [at for group in groups for at in group]
        features = feature_columns(table, math.prod(slot.info.shape[1:]), self.metadata, {*taken, *labels})
        if table.has_header:
            names = [tuple(table.columns[at] for at in places) for places in (features, labels)]
            self.metadata = replace(self.metadata, columns=names[0], label_columns=names[1])
        others = [] if self._targets else sorted(set(range(len(table.columns))) - set(features))
        cells = table.cells([*features, *weights], [*labels, *others])
        arrays = [self._labels(table, cells, *pair) for pair in zip(groups, self._targets, strict=True)]
        values = cells.numbers[:, : len(features)]
        if slot.info.dtype.kind != "f":
            low, high = (0, slot.limit - 1) if slot.limit else slot.bounds or (-(2**31), 2**31 - 1)
            for row, at in np.argwhere((values % 1 != 0) | (values < low) | (values > high))[:1]:
                raise InputError(
                    f"{table.place(cells.rows[row], features[at])}, has {values[row, at]:.15g}, "
                    f"and the model takes whole numbers from {int(low)} to {int(high)}."
                )
        values = values.astype(np.float32 if slot.info.dtype.kind == "f" else np.int64)
        return Samples(
            self._in_order([batch_restored(values.reshape(-1, *slot.info.shape[1:]), slot.axis)], arrays),
            {os.path.realpath(path)},
            cells.numbers[:, -1] if weights else None,
            [(table.columns[at], cells.texts[at]) for at in others],
        )

    def _labels(self, table: Table, cells: Cells, columns: Sequence[int], target: Target) -> Array:
        if target.classes and len(columns) == 1:
            column, decimal = columns[0], table.dialect.decimal
            texts = cells.texts[column]
            return self._named_classes(texts, target, lambda at: table.place(cells.rows[at], column), decimal)
        numbers = [[table.number(cells.texts[at][n], row, at) for at in columns] for n, row in enumerate(cells.rows)]
        return batch_restored(self._in_models_order(np.reshape(numbers, (-1, *target.shape)), target), target.axis)

    def warn_of_a_guessed_order(self) -> None:
        if self._guessed:
            warnings.warn(
                f"The model has no class names, so its classes are taken to be {listing(self._guessed)}, in that "
                "order. For another, pass --class-names.",
                stacklevel=1,
            )

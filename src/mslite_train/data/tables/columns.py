"""Decides which columns of a table are the features, the labels, the times and the sample weights.

It goes by the user's options, by the names that the model was trained with, and failing those by the table's own header
and first rows.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import islice, pairwise

from mslite_train.arguments import format_items
from mslite_train.data.labels import Target, is_missing
from mslite_train.data.tables import times
from mslite_train.data.tables.numbers import TRUTH_VALUES
from mslite_train.data.tables.table import Table, number_in
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Metadata

_USUAL_LABEL_NAMES = ("label", "labels", "class", "target")
_USUAL_INDEX_NAMES = ("id", "index", "idx", "row", "sample", "no", "#")
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")  # pandas calls an index so after it has read its own file again.
_MIN_DISTINCT_IDS = 20  # A column of text that repeats nothing in this many rows or more has ids, and no classes.
_VOTING_CELLS = 5  # A column holds what most of its first cells hold, so that one bad cell does not decide.


@dataclass(frozen=True)
class ColumnOptions:
    label: Sequence[str] = ()
    ignore: Sequence[str] = ()
    sample_weight: str | None = None
    time: str | None = None


class Kind(Enum):
    """What a column holds. In a tie, the earlier kind wins."""

    NUMBERS = auto()
    TRUTH_VALUES = auto()
    TIMES = auto()
    WORDS = auto()
    OTHER_NUMBERS = auto()  # Such as 12 kg or 1 234,5. Taken for labels or ids, they would be lost without a word.
    NOTHING = auto()


def _kind_of_cell(cell: str) -> Kind:
    if number_in(cell) is not None:
        return Kind.NUMBERS
    if cell.strip() in TRUTH_VALUES:
        return Kind.TRUTH_VALUES
    if times.is_time_text(cell):
        return Kind.TIMES
    return Kind.OTHER_NUMBERS if re.match(r"\W*\d", cell) else Kind.WORDS


class Roles:
    """The roles of one table's columns, for a model with that metadata. Ask for the labels before the features.

    A validation table need not have the columns that `sample_weight` and `ignore` name.
    """

    def __init__(
        self, table: Table, options: ColumnOptions, metadata: Metadata, *, has_windows: bool, is_validation: bool
    ) -> None:
        self._has_windows = has_windows
        self._table = table
        self._options = options
        self._metadata = metadata
        self._stored_features = metadata.columns if table.has_header else ()
        self._stored_labels = metadata.label_columns if table.has_header else ()
        self._rebuilds_input = bool(self._stored_labels) and self._stored_labels == self._stored_features
        self._old_labels = []  # The columns that had the labels in training.
        if not self._rebuilds_input:
            self._old_labels = [column for name in self._stored_labels for column in table.find(name)]
        self._kinds: dict[int, Kind] = {}
        self.weights = []  # The column of sample weights, if there is one.
        if options.sample_weight and (not is_validation or table.find(options.sample_weight)):
            self.weights = table.require([options.sample_weight], f"which {Option.SAMPLE_WEIGHT} names")
        self._named_times = []
        if options.time is not None:
            self._named_times = table.require([options.time], f"which {Option.TIME} names")
        self._excluded = {*self.weights, *self._named_times}
        for name in options.ignore:
            ignored = table.find(name)
            if not ignored and not is_validation:
                raise table.missing_column_error(name, f"which {Option.IGNORE} names")
            self._excluded.update(ignored)

    def _free_columns(self, taken: Sequence[int] = ()) -> list[int]:
        unavailable = self._excluded.union(taken)
        return [column for column in range(len(self._table.columns)) if column not in unavailable]

    def _kind(self, column: int) -> Kind:
        if column not in self._kinds:
            filled = (cell for cell in self._table.top_cells(column) if not is_missing(cell))
            votes = Counter(map(_kind_of_cell, islice(filled, _VOTING_CELLS)))
            self._kinds[column] = max(Kind, key=votes.__getitem__) if votes else Kind.NOTHING
        return self._kinds[column]

    @cached_property
    def _columns_of_words(self) -> list[int]:
        columns = [column for column in self._free_columns() if self._kind(column) is Kind.WORDS]
        return [column for column in columns if not self._is_index(column)]

    def _usually_named_labels(self) -> list[int]:
        return sorted({column for name in _USUAL_LABEL_NAMES for column in self._table.find(name)} - self._excluded)

    def labels_for(self, targets: Sequence[Target]) -> list[list[int]]:
        """Return for each target the one column with its class, or a column for each of its numbers."""
        table = self._table
        if self._options.label:
            columns = table.require(self._options.label, f"which {Option.LABEL} names")
        elif self._stored_labels:
            columns = table.require(self._stored_labels, f"which had the labels in training (see {Option.LABEL})")
        else:
            columns = self._usually_named_labels()
            if not columns and (classes := targets[0].classes):
                columns = self._columns_of_words or self._other_columns_of_classes(classes)
            if len(columns) != 1:
                raise self._unknown_label_error()
        return _divide_among_targets(table, columns, targets)

    def _other_columns_of_classes(self, classes: int) -> list[int]:
        """Return the other columns without numbers that have few enough values to be classes."""
        return [
            column
            for column in self._free_columns()
            if self._kind(column) not in (Kind.NUMBERS, Kind.NOTHING)
            and len({cell.strip() for cell in self._table.top_cells(column)}) <= classes
        ]

    def _unknown_label_error(self) -> InputError:
        table = self._table
        return InputError(
            f"Say with {Option.LABEL} which column of {table.path} has the labels. "
            f"Its columns are {format_items(table.columns)}.{table.header_advice}"
        )

    def labels_if_any(self, *, may_be_absent: bool) -> list[int]:
        """Return the label columns where no model asks for labels. They are still no features."""
        table = self._table
        if self._options.label and not (may_be_absent and not any(map(table.find, self._options.label))):
            return table.require(self._options.label, f"which {Option.LABEL} names")
        if self._stored_labels and not self._rebuilds_input:
            columns = self._old_labels
        else:
            columns = self._usually_named_labels() or self._columns_of_words
            columns = columns if len(columns) == 1 else []
        features = set(self._stored_features)
        return [column for column in columns if table.columns[column] not in features and column not in self._excluded]

    def has_features_as_labels(self, count: int) -> bool:
        """Whether a model whose labels are as large as its samples is to learn the `count` features themselves."""
        if self._options.label:
            labels = self._table.require(self._options.label, f"which {Option.LABEL} names")
            return len(labels) == count and self._likely_features(()) == labels
        if self._stored_labels:
            return self._rebuilds_input
        features = self._likely_features(self.labels_if_any(may_be_absent=True))
        return not self._usually_named_labels() and len(features) == count

    def times(self, taken: Sequence[int]) -> list[int]:
        """Return the columns in which to look for gaps, of those that are not `taken`."""
        if self._named_times:
            return self._named_times
        free = self._free_columns(taken)
        stored = self._metadata.windows.time_columns if self._metadata.windows else ()
        named = {column for name in stored for column in self._table.find(name)}
        return [column for column in free if column in named] or [column for column in free if self._is_time(column)]

    def _is_time(self, column: int) -> bool:
        kind = self._kind(column)
        if kind is Kind.NUMBERS:
            return times.is_numeric_clock(self._table, column, has_windows=self._has_windows)
        return kind is Kind.TIMES

    def _is_index(self, column: int) -> bool:
        """Whether the column only numbers or names the rows, or is an empty one between others."""
        name = self._table.columns[column]
        if not name:
            return column == 0 or self._kind(column) is Kind.NOTHING
        if self._kind(column) is Kind.WORDS:
            cells = list(self._table.top_cells(column))
            return len(set(cells)) == len(cells) >= _MIN_DISTINCT_IDS
        if name.casefold() in _USUAL_INDEX_NAMES:
            return self._counts_rows(column)
        return bool(_PANDAS_INDEX.fullmatch(name))

    def _counts_rows(self, column: int) -> bool:
        cells = [cell.strip() for cell in self._table.top_cells(column)]
        are_integers = all(cell.isdecimal() for cell in cells)
        return are_integers and all(float(later) == float(earlier) + 1 for earlier, later in pairwise(cells))

    def _likely_features(self, labels: Sequence[int]) -> list[int]:
        columns = self._free_columns([*labels, *self._old_labels])
        return [column for column in columns if not self._is_time(column) and not self._is_index(column)]

    def all_features(self, labels: Sequence[int]) -> list[int]:
        """Return the features where no model says how many there are."""
        if not labels and len(self._usually_named_labels() or self._columns_of_words) > 1:
            raise self._unknown_label_error()
        columns = self._likely_features(labels)
        self._check_names(columns)
        if not columns:
            raise InputError(f"{self._table.path} has no column of features.{self._table.header_advice}")
        return columns

    def features(self, labels: Sequence[int], shape: tuple[int, ...]) -> list[int]:
        """Return the columns that the model was trained on, wherever they stand, or else those without another role.

        `shape` is what one row has to fill.
        """
        table = self._table
        count = math.prod(shape)
        if len(self._stored_features) == count:
            columns = table.require(self._stored_features, "which the model was trained on")
            if conflicts := self._excluded.union(labels).intersection(columns):
                name = table.columns[conflicts.pop()]
                raise InputError(f"The column {name!r} is one of the features that the model was trained on.")
            return columns
        columns = self._likely_features(labels)
        if (
            len(columns) < count and not self._has_windows
        ):  # A model of single rows may take a time or an id as a feature.
            free = self._free_columns([*labels, *self._old_labels])
            numeric = {column for column in free if table.columns[column] and self._kind(column) is Kind.NUMBERS}
            if len(numeric.union(columns)) == count:
                columns = sorted(numeric.union(columns))
        self._check_names(columns)
        if len(columns) != count:
            raise self._count_error(columns, shape)
        return columns

    def _check_names(self, columns: Sequence[int]) -> None:
        table = self._table
        names = table.names_of(columns)
        if table.dialect.header is None and names and all(number_in(name) is not None for name in names):
            raise InputError(
                f"{table.path}, row {table.header_row}, has numbers where the columns' names should be. "
                f"Pass {Option.NO_HEADER} if it is data, or {Option.HEADER} if those are the names."
            )
        if "" in names:
            raise InputError(f"{table.locate(table.header_row, columns[names.index('')])}, has no name. Give it one.")
        table.require(names, "")  # This refuses two columns of one name, which later tables could not tell apart.

    def _count_error(self, columns: Sequence[int], shape: tuple[int, ...]) -> InputError:
        table = self._table
        count = math.prod(shape)
        advice = table.header_advice
        if len(shape) > 1 and len(columns) in shape:
            advice = f" If a sample is {count // len(columns)} rows of a log, pass that as {Option.WINDOW}."
        elif not advice and len(columns) > count:
            advice = f" Leave the others out with {Option.IGNORE}."
        elif not advice and (others := self._free_columns(columns)):
            advice = f" Labels, times and an index are no features: {format_items(table.names_of(others))}."
        names = format_items(table.names_of(columns))
        available = f"{len(columns)} column(s) for them: {names}" if columns else "no column for them"
        return InputError(f"The model takes {count} feature(s), and {table.path} has {available}.{advice}")


def _divide_among_targets(table: Table, columns: Sequence[int], targets: Sequence[Target]) -> list[list[int]]:
    """Give each target a column for each of its numbers or, if there are too few for that, each classifier just one."""
    widths = [target.size for target in targets]
    if sum(widths) != len(columns):
        widths = [1 if target.classes else target.size for target in targets]
    if sum(widths) != len(columns) or len(set(columns)) != len(columns):
        fewest = sum(1 if target.classes else target.size for target in targets)
        raise InputError(
            f"The model's labels {format_items(target.name for target in targets)} need {fewest} column(s), "
            f"in that order, got {format_items(table.names_of(columns))}. Name each with {Option.LABEL}."
        )
    remaining = iter(columns)
    return [[next(remaining) for _ in range(width)] for width in widths]

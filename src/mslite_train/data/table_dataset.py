"""`table`, the dataset of a table's rows or of windows over a log. The package `tables` has its parts."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mslite_train.arguments import check_flag, check_integer, check_names, check_non_negative
from mslite_train.data import splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Dataset, Samples
from mslite_train.data.labels import Target, check_no_missing_labels, sorted_class_names
from mslite_train.data.tables import text_files, windows, workbooks
from mslite_train.data.tables.blocks import Dialect
from mslite_train.data.tables.columns import ColumnOptions, Roles
from mslite_train.data.tables.contents import Request
from mslite_train.data.tables.reading import Reading, Spans
from mslite_train.data.tables.table import Table, number_in
from mslite_train.data.text import is_text_encoding
from mslite_train.errors import InputError, InputTypeError, ModelError, Option
from mslite_train.formats.msfile.manifest import WINDOWS_VERSION, Metadata, Windows
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import batch_restored

TABLE_SUFFIXES = (*text_files.SUFFIXES, *workbooks.SUFFIXES)
# Without a model, integer labels are classes if they have at most this many values.
_MAX_SCATTERED_CLASSES = 20
# They also are if they count from 0 or 1 without a hole, with this many rows for each on average.
_MIN_ROWS_PER_CLASS = 5


def table(
    path: str | os.PathLike[str],
    *,
    label: str | Sequence[str] | None = None,
    window: int | None = None,
    stride: int | None = None,
    time: str | None = None,
    max_gap: float | None = None,
    ignore: str | Sequence[str] | None = None,
    sample_weight: str | None = None,
    sheet: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
) -> TableDataset:
    """Return the dataset of a CSV file or a workbook. Each row is a sample, or each `window` rows of a log are.

    `label` names the label column, or several. A window starts every `stride` rows, by default where the last one ends.
    None crosses a change of class or a gap in the column `time`: a step back, or one longer than `max_gap`. `ignore`
    names columns that are no features, and `sample_weight` one with each row's weight. The other options say how the
    file is written. What is left out comes from the model, which `fit` has told, or else from the file.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"path must be the path of a table, got {path!r}.")
    dialect = Dialect(delimiter, decimal, encoding, header, check_integer("skip_rows", skip_rows, 0), sheet)
    for name, value in {"time": time, "sample_weight": sample_weight, "sheet": sheet, "encoding": encoding}.items():
        if not isinstance(value, str | None):
            raise InputTypeError(f"{name} must be a name, got {value!r}.")
    _check_dialect(os.fspath(path), dialect)
    columns = ColumnOptions(
        label=() if label is None else check_names("label", label),
        ignore=() if ignore is None else check_names("ignore", ignore),
        sample_weight=sample_weight,
        time=time,
    )
    cutting = _WindowOptions(
        size=None if window is None else check_integer("window", window, 1),
        stride=None if stride is None else check_integer("stride", stride, 1),
        max_gap=None if max_gap is None else check_non_negative("max_gap", max_gap),
    )
    return TableDataset(os.fspath(path), dialect, columns, cutting)


def _check_dialect(path: str, dialect: Dialect) -> None:
    delimiter = dialect.delimiter
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"delimiter must be one character, and no quote or line end, got {delimiter!r}.")
    if dialect.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', got {dialect.decimal!r}.")
    if dialect.header is not None:
        check_flag("header", dialect.header)
    if dialect.encoding is not None and not is_text_encoding(dialect.encoding):
        raise InputError(f"There is no text encoding {dialect.encoding!r}.")
    if dialect.sheet is not None and not workbooks.is_workbook(path):
        raise InputError(f"{Option.SHEET} is for a workbook, and {path} is none. Leave it out.")


@dataclass(frozen=True)
class _WindowOptions:
    size: int | None
    stride: int | None
    max_gap: float | None

    def completed_by(self, stored: Windows | None) -> Windows | None:
        """Return the windows to cut, with what the model has stored in place of the options that were left out."""
        if stored and stored.version > WINDOWS_VERSION:
            raise ModelError("The model's record of its windows has a newer version. Upgrade mslite-train.")
        size = self.size or (stored.size if stored else None)
        if size is None:
            if self.stride or self.max_gap is not None:
                raise InputError(f"{Option.STRIDE} and {Option.MAX_GAP} are for windows. Pass {Option.WINDOW} too.")
            return None
        defaults = stored if stored and stored.size == size else Windows(size, stride=size)
        max_gap = defaults.max_gap if self.max_gap is None else self.max_gap
        return replace(defaults, stride=self.stride or defaults.stride, max_gap=max_gap)


class TableDataset(Dataset):
    """The samples of a table, which `table` returns. Each call of a model reads the file anew."""

    def __init__(self, path: str, dialect: Dialect, columns: ColumnOptions, cutting: _WindowOptions) -> None:
        self._path = path
        self._dialect = dialect
        self._columns = columns
        self._cutting = cutting
        self._latest_spans: Spans | None = None

    def _open_without_model(self) -> tuple[Table, Roles]:
        table = Table(self._path, self._dialect)
        has_windows = self._cutting.size is not None
        return table, Roles(table, self._columns, Metadata(), has_windows=has_windows, is_validation=False)

    @cached_property
    def _labels_alone(self) -> Reading:
        """The labels of all rows, for the questions that come before there is a model."""
        table, roles = self._open_without_model()
        labels = roles.labels_if_any(may_be_absent=False)
        are_numbers = any(_has_fractions(table, column) for column in labels)
        return Reading(table, Request(numbers=labels) if are_numbers else Request(categories=labels), None, ())

    @cached_property
    def label_values(self) -> Array | None:
        """The labels, as rows by columns, if they are all numbers. Otherwise None."""
        contents = self._labels_alone.contents
        columns = list(contents.numbers.values())
        for categories in contents.categories.values():
            values = [number_in(text) for text in categories.texts]
            if None in values:
                return None
            columns.append(np.array(values)[categories.codes])
        return np.stack(columns, axis=1) if columns else None

    @property
    def class_names(self) -> list[str] | None:
        """The classes in sorted order, or None if there are no labels or they are quantities."""
        reading = self._labels_alone
        if len(reading.contents.categories) != 1:
            return None
        ((column, categories),) = reading.contents.categories.items()
        check_no_missing_labels(categories.texts, (), partial(reading.locate_text, column))
        if _are_quantities(categories.texts, reading.spans.count):
            return None
        reading.check_spellings(column)
        return sorted_class_names(categories.texts)

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        """`(columns,)`, or `(window, columns)`."""
        _, roles = self._open_without_model()
        count = len(roles.all_features(roles.labels_if_any(may_be_absent=False)))
        cutting = self._cutting.completed_by(None)
        return (cutting.size, count) if cutting else (count,)

    @cached_property
    def _spans_alone(self) -> Spans:
        cutting = self._cutting.completed_by(None)
        if cutting is None:
            return self._labels_alone.spans
        table, roles = self._open_without_model()
        labels = roles.labels_if_any(may_be_absent=False)
        request = Request(times=roles.times(labels), max_gap=cutting.max_gap)
        request = replace(request, categories=labels) if self.class_names else replace(request, numbers=labels)
        return Reading(table, request, cutting, labels).spans

    def __len__(self) -> int:
        return self._spans_alone.count

    @property
    def rows(self) -> Array:
        """For each sample, the numbers of its first and its last row, as a spreadsheet shows them.

        After a model has read the table, these are the samples that it got, such as those that `predict` answered.
        """
        spans = self._latest_spans or self._spans_alone
        return spans.bounds(np.arange(spans.count))

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        slot = binding.single_input("A table")
        shape = slot.info.shape[1:]
        targets = binding.targets
        is_training = purpose == splits.FOR_TRAINING
        cutting = self._cutting.completed_by(_stored_windows(binding.metadata, shape))
        row_shape = (windows.count_columns(shape, cutting.size),) if cutting else shape
        table = Table(self._path, self._dialect)
        is_validation = purpose == splits.FOR_VALIDATION
        roles = Roles(table, self._columns, binding.metadata, has_windows=bool(cutting), is_validation=is_validation)

        may_rebuild_input = len(targets) == 1 and not targets[0].classes and targets[0].size == math.prod(shape)
        rebuilds_input = may_rebuild_input and roles.has_features_as_labels(math.prod(row_shape))
        columns_by_target = {}
        if targets and not rebuilds_input:
            columns_by_target = dict(zip(targets, roles.labels_for(targets), strict=True))
            labels = [column for columns in columns_by_target.values() for column in columns]
        elif rebuilds_input and self._columns.label:
            labels = []
        else:
            labels = roles.labels_if_any(may_be_absent=not is_training)
        features = roles.features(labels, row_shape)

        request = _label_request(table, labels, columns_by_target, binding.metadata, cutting)
        unused = sorted(set(range(len(table.columns))) - set(features))
        request = replace(
            request,
            features=features,
            feature_type=np.float32 if slot.info.dtype.kind == "f" else np.float64,
            numbers=[*request.numbers, *roles.weights],
            texts=unused if not targets and purpose == splits.FOR_TESTING else (),
        )
        if cutting:
            request = replace(request, times=roles.times([*features, *labels]), max_gap=cutting.max_gap)
        reading = Reading(table, request, cutting, labels)
        self._latest_spans = reading.spans

        label_arrays = [
            reading.labels(binding.classes, columns, target, is_training=is_training)
            for target, columns in columns_by_target.items()
        ]
        if rebuilds_input:
            label_arrays = [batch_restored(reading.features(slot, targets[0].shape), targets[0].axis)]
        if is_training:
            binding.update_metadata(windows=reading.windows)
        if table.has_header:
            binding.update_metadata(columns=table.names_of(features))
        if table.has_header and (targets or labels):
            binding.update_metadata(label_columns=table.names_of(features if rebuilds_input else labels))
        return Samples(
            arrays=binding.input_arrays(reading.features(slot, shape), label_arrays),
            sources={table.source},
            weights=reading.spans.at_last_rows(reading.contents.numbers[roles.weights[0]]) if roles.weights else None,
            extra_columns=reading.extra_columns(),
            split=reading.split if cutting else None,
        )


def _stored_windows(metadata: Metadata, shape: tuple[int, ...]) -> Windows | None:
    """Return the windows that the model was trained on, unless its input has got another size since."""
    stored = metadata.windows
    if stored and metadata.columns and stored.size * len(metadata.columns) != math.prod(shape):
        return None
    return stored


def _label_request(
    table: Table,
    labels: Sequence[int],
    columns_by_target: Mapping[Target, Sequence[int]],
    metadata: Metadata,
    cutting: Windows | None,
) -> Request:
    """Say how to read the label columns. Without targets, they only matter where they end a window."""
    if columns_by_target:
        classes = [columns[0] for target, columns in columns_by_target.items() if target.classes and len(columns) == 1]
        return Request(categories=classes, numbers=[column for column in labels if column not in classes])
    if cutting is None:
        return Request()
    if metadata.windows and metadata.label_columns == table.names_of(labels):
        return Request() if metadata.windows.has_quantities else Request(categories=labels)
    return Request(categories=[column for column in labels if not _has_fractions(table, column)])


def _has_fractions(table: Table, column: int) -> bool:
    """Whether a column begins with mostly numbers, and not only with integers."""
    values = [number_in(cell) for cell in table.top_cells(column)]
    numbers = [value for value in values if value is not None]
    return 2 * len(numbers) > len(values) and any(value % 1 for value in numbers)


def _are_quantities(texts: Sequence[str], row_count: int) -> bool:
    """Whether those distinct labels are numbers to predict, as against the names or numbers of classes."""
    values = [number_in(text) for text in texts]
    numbers = {value for value in values if value is not None}
    if None in values:
        return False
    if any(value % 1 for value in numbers):
        return True
    are_counted = min(numbers) in (0, 1) and max(numbers) - min(numbers) < len(numbers)
    are_common = row_count >= _MIN_ROWS_PER_CLASS * len(numbers)
    return len(numbers) > _MAX_SCATTERED_CLASSES and not (are_counted and are_common)

"""Decides which columns of a table are the features, the labels and the sample weights.

It goes by the command's options, by the column names that the model was trained with, and failing those by the table's
own header. Columns are given by their position, from 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mslite_train.arguments import format_items
from mslite_train.data.labels import Target
from mslite_train.data.tables import Table
from mslite_train.data.text import parse_number
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata

_USUAL_LABEL_NAMES = ("label", "labels", "class", "target")


@dataclass(frozen=True)
class ColumnOptions:
    label: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    sample_weight: str | None = None


@dataclass(frozen=True)
class ColumnRoles:
    features: list[int]
    labels: list[list[int]]  # For each target: one column with its class, or a column for each of its numbers.
    weights: list[int]  # The column of sample weights, if there is one.

    @property
    def all_labels(self) -> list[int]:
        return [column for columns in self.labels for column in columns]


def assign_roles(
    table: Table,
    options: ColumnOptions,
    metadata: Metadata,
    targets: Sequence[Target],
    feature_count: int,
    *,
    is_validation: bool,
) -> ColumnRoles:
    """Find the columns for a model with these targets and that many features.

    A validation table need not have the columns that --sample-weight and --ignore name.
    """
    weights = []
    if options.sample_weight and (not is_validation or table.find(options.sample_weight)):
        weights = table.require([options.sample_weight], "which --sample-weight names")
    excluded = set(weights)
    for name in options.ignore or ():
        ignored = table.find(name)
        if not ignored and not is_validation:
            raise table.missing_column_error(name, "which --ignore names")
        excluded.update(ignored)
    labels = []
    if targets:
        label_columns = _find_label_columns(table, options.label, metadata, targets, excluded)
        labels = _divide_among_targets(table, label_columns, targets)
        excluded.update(label_columns)
    features = _find_feature_columns(table, feature_count, metadata, excluded)
    return ColumnRoles(features, labels, weights)


def _find_label_columns(
    table: Table, label_option: Sequence[str] | None, metadata: Metadata, targets: Sequence[Target], excluded: set[int]
) -> list[int]:
    if label_option:
        return table.require(label_option, "which --label names")
    if metadata.label_columns and table.has_header:
        return table.require(metadata.label_columns, "which had the labels in training (see --label)")
    candidates = {column for name in _USUAL_LABEL_NAMES for column in table.find(name)} - excluded
    if not candidates and targets[0].classes:  # A classifier's labels may be the only column of words.
        candidates = {column for column, cell in enumerate(table.first_cells) if _is_word(cell)} - excluded
    if len(candidates) != 1:
        raise InputError(
            f"Say with --label which column of {table.path} has the labels. "
            f"Its columns are {format_items(table.columns)}.{table.header_advice}"
        )
    return list(candidates)


def _is_word(cell: str) -> bool:
    """Whether the cell is neither empty nor a number with either decimal mark."""
    return bool(cell.strip()) and parse_number(cell) is None and parse_number(cell, ",") is None


def _divide_among_targets(table: Table, columns: Sequence[int], targets: Sequence[Target]) -> list[list[int]]:
    """Give each target a column for each of its numbers or, if there are too few for that, each classifier just one."""
    widths = [target.size for target in targets]
    if sum(widths) != len(columns):
        widths = [1 if target.classes else target.size for target in targets]
    if sum(widths) != len(columns) or len(set(columns)) != len(columns):
        fewest = sum(1 if target.classes else target.size for target in targets)
        raise InputError(
            f"The model's labels {format_items(target.name for target in targets)} need {fewest} column(s), "
            f"in that order, got {format_items(table.names_of(columns))}. Pass --label for each."
        )
    remaining = iter(columns)
    return [[next(remaining) for _ in range(width)] for width in widths]


def _find_feature_columns(table: Table, count: int, metadata: Metadata, excluded: set[int]) -> list[int]:
    """Return the columns that the model was trained on, wherever they stand, or else all that are not `excluded`."""
    if table.has_header and len(metadata.columns) == count:
        columns = table.require(metadata.columns, "which the model was trained on")
        if conflicts := excluded.intersection(columns):
            name = table.columns[conflicts.pop()]
            raise InputError(f"The column {name!r} is one of the features that the model was trained on.")
        return columns
    if table.has_header:
        excluded = excluded | {column for name in metadata.label_columns for column in table.find(name)}
    columns = [column for column in range(len(table.columns)) if column not in excluded]
    names = table.names_of(columns)
    are_numbers = all(parse_number(name, table.dialect.decimal) is not None for name in names)
    if table.dialect.header is None and names and are_numbers:
        raise InputError(
            f"{table.path}, row {table.header_row}, has numbers where the columns' names should be. "
            "Pass --no-header if it is data, or --header if those are the names."
        )
    if len(columns) != count:
        advice = table.header_advice
        if not advice and len(columns) > count:
            advice = " Leave the others out with --ignore."
        available = f"{len(columns)} column(s) for them: {format_items(names)}" if columns else "no column for them"
        raise InputError(f"The model takes {count} feature(s), and {table.path} has {available}.{advice}")
    if "" in names:
        unnamed_column = columns[names.index("")]
        raise InputError(f"{table.locate(table.header_row, unnamed_column)}, has no name. Give it one.")
    return table.require(names, "")  # This refuses two columns of one name, which later tables could not tell apart.

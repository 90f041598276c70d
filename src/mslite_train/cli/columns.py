"""Which columns of a table are the labels, and which the features."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.arguments import listing
from mslite_train.cli.labels import Target
from mslite_train.cli.tables import Table, number_in
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata

_USUAL_LABELS = ("label", "labels", "class", "target")


def label_columns(
    table: Table, given: Sequence[str] | None, metadata: Metadata, targets: Sequence[Target], taken: set[int]
) -> list[list[int]]:
    """For each target: one with its class, or one for each of its numbers."""
    if given:
        places = table.places(given, "which --label names")
    elif metadata.label_columns and table.has_header:
        places = table.places(metadata.label_columns, "which had the labels in training (see --label)")
    else:
        usual = {at for name in _USUAL_LABELS for at in table.find(name)} - taken
        words = {at for at, cell in enumerate(table.first) if targets[0].classes and _is_word(cell)} - taken
        if len(places := sorted(usual or words)) != 1:
            raise InputError(
                f"Say with --label which column of {table.path} has the labels. "
                f"Its columns are {listing(table.columns)}.{table.advice}"
            )
    for widths in ([t.size for t in targets], [1 if t.classes else t.size for t in targets]):
        if sum(widths) == len(places) == len(set(places)):
            rest = iter(places)
            return [[next(rest) for _ in range(width)] for width in widths]
    raise InputError(
        f"The model's labels {listing(t.name for t in targets)} need {sum(widths)} column(s), in that order, "
        f"got {listing(table.columns[at] for at in places)}. Pass --label for each."
    )


def _is_word(cell: str) -> bool:
    return bool(cell.strip()) and number_in(cell) is None and number_in(cell, ",") is None


def feature_columns(table: Table, size: int, metadata: Metadata, taken: set[int]) -> list[int]:
    """Those that the model was trained on, wherever they stand, or else all that are not `taken`."""
    if table.has_header and len(metadata.columns) == size:
        places = table.places(metadata.columns, "which the model was trained on")
        for at in taken.intersection(places):
            raise InputError(f"The column {table.columns[at]!r} is one of the features that the model was trained on.")
        return places
    taken = taken | {at for name in metadata.label_columns if table.has_header for at in table.find(name)}
    places = [at for at in range(len(table.columns)) if at not in taken]
    names, dialect = [table.columns[at] for at in places], table.dialect
    if dialect.header is None and names and all(number_in(name, dialect.decimal) is not None for name in names):
        raise InputError(
            f"{table.path}, row {table.header_row}, has numbers where the columns' names should be. "
            "Pass --no-header if it is data, or --header if those are the names."
        )
    if len(places) != size:
        advice = " Leave the others out with --ignore." * (len(places) > size)
        raise InputError(
            f"The model takes {size} feature(s), and {table.path} has {len(places)} column(s) for them: "
            f"{listing(names)}.{table.advice or advice}"
        )
    if "" in names:
        raise InputError(f"{table.place(table.header_row, places[names.index('')])}, has no name. Give it one.")
    return table.places(names, "")

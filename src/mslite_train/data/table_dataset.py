"""The dataset of a table's rows."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np

from mslite_train.data import columns, splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Dataset, Samples
from mslite_train.data.labels import Target
from mslite_train.data.tables import Cells, Dialect, Table
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.runtime.interface import batch_restored

_INT32_BOUNDS = -(2**31), 2**31 - 1


class TableDataset(Dataset):
    def __init__(self, path: str, dialect: Dialect, options: columns.ColumnOptions) -> None:
        self._path = path
        self._dialect = dialect
        self._options = options

    @property
    def class_names(self) -> list[str] | None:
        raise NotImplementedError

    @property
    def sample_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        slot = binding.single_input("A table")
        sample_shape = slot.info.shape[1:]
        is_validation = purpose == splits.FOR_VALIDATION
        table = Table(self._path, self._dialect)
        roles = columns.assign_roles(
            table,
            self._options,
            binding.metadata,
            binding.targets,
            math.prod(sample_shape),
            is_validation=is_validation,
        )
        if table.has_header:
            binding.update_metadata(
                columns=table.names_of(roles.features), label_columns=table.names_of(roles.all_labels)
            )
        extra_columns = []
        if not binding.targets:
            extra_columns = sorted(set(range(len(table.columns))) - set(roles.features))

        cells = table.read_cells(numeric=[*roles.features, *roles.weights], textual=[*roles.all_labels, *extra_columns])
        labels = [
            _labels_from_table(binding, table, cells, label_columns, target)
            for label_columns, target in zip(roles.labels, binding.targets, strict=True)
        ]
        features = _features_from_table(table, cells, roles.features, slot).reshape(-1, *sample_shape)
        return Samples(
            arrays=binding.input_arrays(features, labels),
            sources={os.path.realpath(self._path)},
            weights=cells.numbers[:, -1] if roles.weights else None,
            extra_columns=[(table.columns[column], cells.texts[column]) for column in extra_columns],
        )


def _labels_from_table(
    binding: Binding, table: Table, cells: Cells, label_columns: Sequence[int], target: Target
) -> Array:
    if target.classes and len(label_columns) == 1:
        (column,) = label_columns
        return binding.classes.encode_cells(
            cells.texts[column],
            target,
            lambda index: table.locate(cells.rows[index], column),
            table.dialect.decimal,
        )
    numbers = [
        [table.parse_cell(cells.texts[column][index], row, column) for column in label_columns]
        for index, row in enumerate(cells.rows)
    ]
    labels = binding.classes.renumber(np.reshape(numbers, (-1, *target.shape)), target)
    return batch_restored(labels, target.axis)


def _features_from_table(table: Table, cells: Cells, feature_columns: Sequence[int], slot: InputSpec) -> Array:
    """Return the features, which are the first numeric columns. For an integer input, their values are checked."""
    values = cells.numbers[:, : len(feature_columns)]
    if slot.info.dtype.kind == "f":
        return values.astype(np.float32)
    low, high = slot.bounds or _INT32_BOUNDS
    if slot.index_limit:  # The input indexes an embedding.
        low, high = 0, slot.index_limit - 1
    is_invalid = (values % 1 != 0) | (values < low) | (values > high)
    if is_invalid.any():
        sample, feature = np.argwhere(is_invalid)[0]
        raise InputError(
            f"{table.locate(cells.rows[sample], feature_columns[feature])}, has {values[sample, feature]:.15g}, "
            f"and the model takes integers from {int(low)} to {int(high)}."
        )
    return values.astype(np.int64)

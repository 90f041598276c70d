"""What `fit` returns."""

from __future__ import annotations

import io
import math
import os
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from mslite_train.errors import InputError, UnsupportedError
from mslite_train.system.files import PathLike, csv_bytes, format_of, path_of, write_atomically


def delimiter_of(path: PathLike) -> str:
    return {"csv": ",", "tsv": "\t"}[format_of(path, ["csv", "tsv"], "a history")]


class Figures:
    """A run's figures while it goes on. They are packed, so that a checkpoint writes them at once however many."""

    def __init__(self) -> None:
        self.columns: dict[str, array[float]] = {"loss": array("d")}

    def __len__(self) -> int:
        return len(self.columns["loss"])

    def adopt(self, columns: Mapping[str, Iterable[float]]) -> None:
        self.columns |= {name: array("d", column) for name, column in columns.items()}

    def append(self, logs: Mapping[str, float]) -> None:
        for column in self.columns.values():
            column.append(math.nan)
        self.amend(logs)

    def amend(self, logs: Mapping[str, float]) -> None:
        """Sets figures of the last epoch."""
        for name, value in logs.items():
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * len(self)
            self.columns[name][-1] = value

    def as_history(self) -> History:
        return History({name: column.tolist() for name, column in self.columns.items()})


class History(dict[str, list[float]]):
    """A list for each figure, with a value for each epoch of the whole run, or NaN where it was not measured."""

    @property
    def history(self) -> History:
        """Itself, for code that was written for Keras."""
        return self

    def to_csv(self, path: PathLike) -> None:
        """Write a header and a line for each epoch. Epochs count from 1. A .tsv file gets tabs."""
        rows = ([epoch, *values] for epoch, values in enumerate(zip(*self.values(), strict=False), 1))
        write_atomically(path, [csv_bytes([["epoch", *self], *rows], delimiter_of(path))])

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib Figure with a panel for each figure. `path`, such as "run.png", also saves it."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UnsupportedError("Plotting needs matplotlib: pip install 'mslite-train[plot]'.") from None
        panels = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), number, xlabel="epoch", title=panel)
            axes.locator_params(axis="x", integer=True)
            for name in (name for name in self if name.removeprefix("val_") == panel):
                axes.plot(range(1, len(self[name]) + 1), self[name], marker=".", label=name)
            axes.legend()
        if path is not None:
            kind, image = os.path.splitext(path_of(path))[1][1:].lower() or "png", io.BytesIO()
            if kind not in (kinds := figure.canvas.get_supported_filetypes()):
                raise InputError(f"A plot cannot be saved as .{kind}. Use one of {', '.join(kinds)}.")
            figure.savefig(image, format=kind)
            write_atomically(path, [image.getvalue()])
        return figure

"""`History`, the losses and metrics of each epoch that `fit` returns, and its export as a table or a plot."""

from __future__ import annotations

import io
import os
from typing import Any

from mslite_train.errors import InputError, UnsupportedError
from mslite_train.system.files import PathLike, csv_bytes, format_of, path_of, write_atomically


def delimiter_of(path: PathLike) -> str:
    """Return the delimiter for a history file of that name, or raise if it is no name of one."""
    return {"csv": ",", "tsv": "\t"}[format_of(path, ["csv", "tsv"], "a history")]


class History(dict[str, list[float]]):
    """A list for each metric, with a value for each epoch of the whole run, or NaN where it was not measured.

    `kept_start` says that early stopping with `include_start` found no better weights than the starting ones.
    """

    kept_start = False

    @property
    def history(self) -> History:
        """Itself, for code that was written for Keras."""
        return self

    def to_csv(self, path: PathLike) -> None:
        """Write a header and a line for each epoch. Epochs count from 1. A .tsv file gets tabs."""
        rows = ([epoch, *values] for epoch, values in enumerate(zip(*self.values(), strict=False), 1))
        write_atomically(path, [csv_bytes([["epoch", *self], *rows], delimiter_of(path))])

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib Figure with a panel for each metric. `path`, such as "run.png", also saves it."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UnsupportedError("Plotting needs matplotlib: pip install 'mslite-train[plot]'.") from None
        # A metric's training and validation curves share a panel.
        curves_by_panel: dict[str, list[str]] = {}
        for name in self:
            curves_by_panel.setdefault(name.removeprefix("val_"), []).append(name)
        figure = Figure(figsize=(4 * len(curves_by_panel), 3), layout="constrained")
        for number, (title, names) in enumerate(curves_by_panel.items(), 1):
            axes = figure.add_subplot(1, len(curves_by_panel), number, xlabel="epoch", title=title)
            axes.locator_params(axis="x", integer=True)
            for name in names:
                axes.plot(range(1, len(self[name]) + 1), self[name], marker=".", label=name)
            axes.legend()
        if path is not None:
            _save_figure(figure, path)
        return figure


def _save_figure(figure: Any, path: PathLike) -> None:
    _, extension = os.path.splitext(path_of(path))
    file_type = extension[1:].lower() or "png"
    supported_types = figure.canvas.get_supported_filetypes()
    if file_type not in supported_types:
        raise InputError(f"A plot cannot be saved as .{file_type}. Use one of {', '.join(supported_types)}.")
    image = io.BytesIO()
    figure.savefig(image, format=file_type)
    write_atomically(path, [image.getvalue()])

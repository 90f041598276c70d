"""What `fit` and `evaluate` show on stderr."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from mslite_train.errors import InputError

Verbosity: TypeAlias = Literal["auto", 0, 1, 2] | bool
_BAR, _LINES = 1, 2


def summary(logs: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items())


def _quietly() -> contextlib.suppress:
    """A terminal that has gone, or a closed pipe, is no reason to lose a run."""
    return contextlib.suppress(OSError, ValueError)


class Display:
    def __init__(self, verbose: Verbosity) -> None:
        if verbose not in ("auto", 0, _BAR, _LINES):
            raise InputError(f"verbose must be 'auto', 0 (nothing), 1 (a bar) or 2 (a line an epoch), got {verbose!r}.")
        self._mode, self._title = 0, ""
        self._bar: Any = None
        with _quietly():
            if sys.stderr is not None:
                self._mode = int(sys.stderr.isatty() if verbose == "auto" else verbose)

    def start(self, title: str, position: int, steps: int | None) -> None:
        self._title = title
        if self._mode == _BAR:
            from tqdm import tqdm

            with _quietly():
                self._bar = tqdm(desc=self._title, total=steps, initial=position, unit="step")

    def step(self, loss: float) -> None:
        if self._bar is not None:
            with _quietly():
                self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                self._bar.update()

    def finish(self, logs: Mapping[str, float]) -> None:
        with _quietly():
            if self._bar is not None:
                self._bar.set_postfix_str(summary(logs), refresh=False)
            elif self._mode == _LINES:
                print(f"{self._title}: {summary(logs)}", file=sys.stderr, flush=True)
        self.close()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            with _quietly():
                bar.close()

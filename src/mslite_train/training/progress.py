"""The progress bar, or the line for each epoch, that `fit` and `evaluate` show on stderr."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from mslite_train.errors import InputError

Verbosity: TypeAlias = Literal["auto", 0, 1, 2] | bool
_SILENT, _BAR, _LINES = 0, 1, 2


def format_logs(logs: Mapping[str, float]) -> str:
    """Return the logs as one line, such as "loss 0.31  accuracy 0.9". A matrix is left out."""
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items() if not getattr(value, "ndim", 0))


def _ignoring_write_errors() -> contextlib.suppress:
    """Suppress what writing to a lost terminal or a closed pipe raises, which is no reason to lose a run."""
    return contextlib.suppress(OSError, ValueError)


class Display:
    """Shows one epoch or evaluation at a time. With `verbose="auto"`, it shows a bar on a terminal and else nothing.

    Given the mean `tokens_per_step` of a language model's batches, it shows the tokens a second too.
    """

    def __init__(self, verbose: Verbosity, tokens_per_step: float | None = None) -> None:
        if verbose not in ("auto", _SILENT, _BAR, _LINES):
            raise InputError(f"verbose must be 'auto', 0 (nothing), 1 (a bar) or 2 (a line an epoch), got {verbose!r}.")
        self.bar: Any = None  # A tqdm while one is shown.
        self._title = ""
        self._tokens_per_step = tokens_per_step
        self._tokens = 0.0  # Those since `_start_time`.
        self._start_time = 0.0
        self._speed_text = ""
        self._mode = _SILENT
        with _ignoring_write_errors():
            if sys.stderr is not None and verbose != "auto":
                self._mode = verbose
            elif sys.stderr is not None and sys.stderr.isatty():
                self._mode = _BAR

    def start(self, title: str, steps_done: int, total_steps: int | None) -> None:
        self._title = title
        self._tokens = 0.0
        self._start_time = time.perf_counter()
        if self._mode == _BAR:
            from tqdm import tqdm

            with _ignoring_write_errors():
                self.bar = tqdm(desc=title, total=total_steps, initial=steps_done, unit="step")

    @property
    def follows_steps(self) -> bool:
        """Whether `step` has anything to do."""
        return self.bar is not None or self._tokens_per_step is not None

    def step(self, mean_loss: float) -> None:
        if self._tokens_per_step is not None:
            self._tokens += self._tokens_per_step
            self._speed_text = f"  {self._tokens / (time.perf_counter() - self._start_time):.0f} tokens/s"
        if self.bar is not None:
            with _ignoring_write_errors():
                self.bar.set_postfix_str(f"loss {mean_loss:.4g}{self._speed_text}", refresh=False)
                self.bar.update()

    def finish(self, logs: Mapping[str, float]) -> None:
        with _ignoring_write_errors():
            if self.bar is not None:
                self.bar.set_postfix_str(format_logs(logs) + self._speed_text, refresh=False)
            elif self._mode == _LINES:
                print(f"{self._title}: {format_logs(logs)}{self._speed_text}", file=sys.stderr, flush=True)
        self.close()

    def close(self) -> None:
        bar = self.bar
        self.bar = None
        if bar is not None:
            with _ignoring_write_errors():
                bar.close()

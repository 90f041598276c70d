"""Lets `mslite-train fit` finish its step and save the model when Ctrl-C, SIGTERM or SIGHUP arrives."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from mslite_train.cli.common import SIGNAL_EXIT_BASE


class SignalStopper:
    """A callback that ends training after the step in which a signal came, so that no weight is half updated."""

    def __init__(self) -> None:
        self._received_signal: int | None = None
        self.has_trained = False  # Whether at least one step has ended, so that there is something to save.
        self.has_stopped = False  # Whether this callback has told `fit` to stop.

    def on_batch_end(self, step: int, logs: dict[str, float]) -> bool:
        """Return True, which stops `fit`, if a signal has come."""
        self.has_trained = True
        self.has_stopped = self._received_signal is not None
        return self.has_stopped

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Hold back the first signal until the block ends, and then raise it again. A second Ctrl-C acts at once."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # Only this thread can set handlers.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # An ignored signal stays ignored. None is a handler from outside Python, which could not be restored.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous_handlers[number] = signal.signal(number, self._handle_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        if self._received_signal is not None:
            signal.raise_signal(self._received_signal)
            # The first process of a container survives a signal that it sends to itself.
            raise SystemExit(SIGNAL_EXIT_BASE + self._received_signal)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._received_signal is None:
            self._received_signal = number
        elif number == self._received_signal == signal.SIGINT:
            raise KeyboardInterrupt

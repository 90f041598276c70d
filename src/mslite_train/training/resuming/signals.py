"""Lets `fit` save its checkpoint before SIGTERM, SIGHUP or Ctrl-C ends the run."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNAL_EXIT_BASE = 128  # A shell reports this plus the number of the signal that ended a process.


class SaveOnSignal:
    """Calls `save` before a signal has its usual effect.

    The caller sets `is_deferring` while its state is unfit to be saved. A signal then waits for `stop_deferring`.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.is_deferring = False
        self._save = save
        self._process_id = os.getpid()
        self._previous_handlers: dict[int, Any] = {}
        self._pending: list[int] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals in this block. Only the main thread gets signals, so elsewhere this does nothing."""
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    previous = signal.getsignal(number)
                    if previous not in (signal.SIG_IGN, None):  # None is a handler that Python did not install.
                        self._previous_handlers[number] = previous
                        signal.signal(number, self._handle)
            yield
        finally:
            for handled, previous in self._previous_handlers.items():
                if signal.getsignal(handled) == self._handle:  # A callback may have installed its own.
                    signal.signal(handled, previous)
            while self._pending:
                self._call_previous_handler(self._pending.pop(), None)

    @property
    def has_pending_signal(self) -> bool:
        return bool(self._pending)

    def stop_deferring(self) -> None:
        while self._pending:
            self._save()
            self._call_previous_handler(self._pending.pop(), None)
        self.is_deferring = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # A loader's forked worker inherits this handler.
            self._call_previous_handler(number, frame)
        elif number not in self._pending:
            self._pending.append(number)
            if not self.is_deferring:
                self.is_deferring = True  # Another signal must not interrupt the save.
                self.stop_deferring()
        elif number == signal.SIGINT:  # A second Ctrl-C does not wait.
            self._pending.remove(number)
            self._call_previous_handler(number, frame)

    def _call_previous_handler(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous_handlers[number]
        if callable(previous):
            previous(number, frame)
            return
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(_SIGNAL_EXIT_BASE + number)  # The first process of a container outlives its own signal.

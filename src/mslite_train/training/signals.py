"""Saving on SIGTERM, SIGHUP and Ctrl-C."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Interrupts:
    """Calls `save` before a signal has its usual effect. While `held`, the signal waits for `release`."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.held = False
        self._save, self._process = save, os.getpid()
        self._previous: dict[int, Any] = {}
        self._waiting: list[int] = []

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Python gives signals to the main thread only, so elsewhere this does nothing."""
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                        self._previous[number] = previous
                        signal.signal(number, self._arrived)
            yield
        finally:
            for caught, previous in self._previous.items():
                if signal.getsignal(caught) == self._arrived:
                    signal.signal(caught, previous)
            while self._waiting:
                self._pass_on(self._waiting.pop(), None)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def release(self) -> None:
        while self._waiting:
            self._save()
            self._pass_on(self._waiting.pop(), None)
        self.held = False

    def _arrived(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A loader's forked worker inherits this handler.
            self._pass_on(number, frame)
        elif number not in self._waiting:
            self._waiting.append(number)
            if not self.held:
                self.held = True
                self.release()
        elif number == signal.SIGINT:  # A second Ctrl-C does not wait.
            self._waiting.remove(number)
            self._pass_on(number, frame)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if callable(previous := self._previous[number]):
            previous(number, frame)
            return
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # The first process of a container outlives its own signal.
